// A weight matrix, kept in the order that products read it.
#pragma once

#include <vector>

#include "activation.h"
#include "float_run.h"
#include "int12_codes.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

// Int16 and Int12 are the fixed-point forms of float16 and bfloat16. No weight arrives in them.
enum class WeightFormat { kFloat32, kFloat16, kBFloat16, kInt16, kInt12, kInt8, kInt4 };

inline bool has_group_scales(WeightFormat format) {
  return format == WeightFormat::kInt8 || format == WeightFormat::kInt4;
}

// Calls `body<Run>()` with the format's type of run.
template <class Body>
auto with_run(WeightFormat format, Body&& body) {
  if (format == WeightFormat::kBFloat16) return body.template operator()<FloatRun<BFloat>>();
  if (format == WeightFormat::kFloat16) return body.template operator()<FloatRun<Half>>();
  if (format == WeightFormat::kInt16) return body.template operator()<Int16Run>();
  if (format == WeightFormat::kInt12) return body.template operator()<Int12Run>();
  if (format == WeightFormat::kInt8) return body.template operator()<IntegerRun<Int8Codes>>();
  if (format == WeightFormat::kInt4) return body.template operator()<IntegerRun<Int4Codes>>();
  return body.template operator()<FloatRun<float>>();
}

// What a matrix is packed from. If gated, it has all the gate rows and then all the up rows.
struct Source {
  WeightFormat format;
  const void* elements;  // [rows, inputs]
  int rows, inputs;
  const Half* scales;            // [rows, runs], if the format has group scales
  const float* gains = nullptr;  // [rows], or null: multiplies each row
  const float* bias;             // [rows], or null
  Activation activation;
};

// In a gated matrix a panel's first vector holds gate columns and its second their up columns,
// so the activation needs no pass of its own.
class Matrix {
 public:
  const WeightFormat format;
  const Activation activation;
  const bool gated = activation.gated;
  const int inputs, outputs;
  const int runs = ceil_div(inputs, kRun);
  const int panel_outputs = gated ? kLanes : kPanelWidth;
  const int panels = ceil_div(outputs, panel_outputs);

  Matrix(const Source& source, Arena& arena, ThreadPool& pool)
      : format(source.format),
        activation(source.activation),
        inputs(source.inputs),
        outputs(gated ? source.rows / 2 : source.rows),
        gains_(source.gains ? size_t(panels) * kPanelWidth : 0),
        bias_(source.bias ? size_t(panels) * kPanelWidth : 0) {
    with_run(format, [&]<class Run>() {
      memory_ = arena.allocate(size_t(panels) * runs * sizeof(Run));
      pool.run(panels, [&](int index, int) { pack_panel<Run>(source, index); });
    });
  }

  template <class Run>
  Run* panel(int index) const {  // [runs]
    return reinterpret_cast<Run*>(memory_.get()) + size_t(index) * runs;
  }

  const float* gains(int panel) const {
    return gains_.empty() ? nullptr : &gains_[size_t(panel) * kPanelWidth];
  }

  const float* bias(int panel) const {
    return bias_.empty() ? nullptr : &bias_[size_t(panel) * kPanelWidth];
  }

  void prefetch_columns(int panel) const {
    for (const float* some : {gains(panel), bias(panel)})
      if (some) prefetch_far(some, sizeof(float[kPanelWidth]) + kCacheLine);
  }

  // One row of the source, which lets a tied embedding share the output head's memory.
  void read_row(int row, float scale, float* out) const {
    if (!gains_.empty()) scale *= gains_[row];
    with_run(format, [&]<class Run>() {
      const Run* from = panel<Run>(row / kPanelWidth);
      for (int k = 0; k < inputs; k++)
        out[k] = from[k / kRun].read(row % kPanelWidth, k % kRun) * scale;
    });
  }

 private:
  template <class Run>
  void pack_panel(const Source& source, int index) {
    constexpr int kStretch = 8;  // runs transposed at a time, to stay in L1
    const auto* elements = static_cast<const typename Run::Element*>(source.elements);
    for (int start = 0; start < runs; start += kStretch) {
      for (int column = 0; column < kPanelWidth; column++) {
        const int output = index * panel_outputs + column % panel_outputs;
        if (output >= outputs) continue;
        const size_t row = output + column / panel_outputs * outputs;
        if (source.gains) gains_[size_t(index) * kPanelWidth + column] = source.gains[row];
        if (source.bias) bias_[size_t(index) * kPanelWidth + column] = source.bias[row];
        for (int run = start; run < std::min(runs, start + kStretch); run++)
          panel<Run>(index)[run].write(column, elements + row * inputs + run * kRun,
                                       std::min(kRun, inputs - run * kRun),
                                       source.scales ? source.scales[row * runs + run] : Half{});
      }
    }
  }

  Memory memory_;
  std::vector<float> gains_, bias_;  // [panels, kPanelWidth], or empty
};

// From a source of float16 or bfloat16.
inline std::shared_ptr<Matrix> pack_fixed_point(Source source, WeightFormat format, Arena& arena,
                                                ThreadPool& pool) {
  const auto codes = std::make_unique_for_overwrite<int16_t[]>(size_t(source.rows) * source.inputs);
  std::vector<float> gains(source.rows);
  pool.for_rows(source.rows, source.inputs, [&](int row) {
    const size_t start = size_t(row) * source.inputs;
    auto fix = [&]<class T>(T) {
      return fix_weights(static_cast<const T*>(source.elements) + start, source.inputs,
                         &codes[start]);
    };
    gains[row] = source.format == WeightFormat::kFloat16 ? fix(Half{}) : fix(BFloat{});
  });
  source.format = format;
  source.elements = codes.get();
  source.gains = gains.data();
  return std::make_shared<Matrix>(source, arena, pool);
}

}  // namespace LOCKSTEP_ISA
