// A weight matrix, kept at the checkpoint's precision in the order that products read it.
#pragma once

#include <vector>

#include "elementary.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

enum class Format { kFloat32, kFloat16, kBFloat16 };

// Calls `body` with a value of the format's element type.
template <class Body>
auto with_format(Format format, Body&& body) {
  if (format == Format::kBFloat16) return body(BFloat{});
  if (format == Format::kFloat16) return body(Half{});
  return body(float{});
}

inline size_t element_bytes(Format format) {
  return with_format(format, [](auto element) { return sizeof element; });
}

// A panel is two vectors of output columns for every input. In a gated matrix the first vector
// holds gate columns and the second their up columns, so the activation needs no pass of its own.
constexpr int kPanelWidth = 2 * kLanes;
constexpr int kRun = 16;  // inputs are padded with zeros to whole runs

// Where a column lies in its panel. bfloat16 pairs the two vectors within 32-bit words, so that
// one load, a shift and a mask widen both.
template <class T>
constexpr int place(int column) {
  return std::is_same_v<T, BFloat> ? column % kLanes * 2 + column / kLanes : column;
}

template <class T>
void load_panel_row(const T* from, Vec& first, Vec& second) {
  if constexpr (std::is_same_v<T, BFloat>) {
    Bits pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    first = Vec(pairs << 16);
    second = Vec(pairs & 0xffff0000);
  } else {
    first = load(from);
    second = load(from + kLanes);
  }
}

class Matrix {
 public:
  const Format format;
  const bool gated;
  const int inputs, outputs;
  const int depth = round_up(inputs, kRun);
  const int panel_outputs = gated ? kLanes : kPanelWidth;
  const int panels = ceil_div(outputs, panel_outputs);

  // `source` is [rows, inputs]; if gated, all gate rows and then all up rows. `bias` may be null.
  template <class T>
  Matrix(Rows<const T> source, const float* bias, Format format, bool gated, Arena& arena,
         ThreadPool& pool)
      : format(format),
        gated(gated),
        inputs(source.width),
        outputs(gated ? source.count / 2 : source.count),
        memory_(arena.allocate(size_t(panels) * depth * kPanelWidth * sizeof(T))),
        bias_(bias ? size_t(panels) * kPanelWidth : 0) {
    pool.run(panels, [&](int index, int) { pack_panel(source, bias, index); });
  }

  template <class T>
  T* panel(int index) const {  // [depth, kPanelWidth]
    return reinterpret_cast<T*>(memory_.get()) + size_t(index) * depth * kPanelWidth;
  }

  const float* bias(int panel) const {
    return bias_.empty() ? nullptr : &bias_[size_t(panel) * kPanelWidth];
  }

  // One row of the source, which lets a tied embedding share the output head's memory.
  void read_row(int row, float scale, float* out) const {
    with_format(format, [&]<class T>(T) {
      const T* column = panel<T>(row / kPanelWidth) + place<T>(row % kPanelWidth);
      for (int k = 0; k < inputs; k++) out[k] = widen(column[size_t(k) * kPanelWidth]) * scale;
    });
  }

 private:
  template <class T>
  void pack_panel(Rows<const T> source, const float* bias, int index) {
    constexpr int kStretch = 256;  // inputs transposed at a time, to stay in L1
    for (int start = 0; start < inputs; start += kStretch) {
      for (int column = 0; column < kPanelWidth; column++) {
        int output = index * panel_outputs + column % panel_outputs;
        if (output >= outputs) continue;
        int row = output + column / panel_outputs * outputs;
        if (bias) bias_[size_t(index) * kPanelWidth + column] = bias[row];
        const T* from = source[row];
        T* to = panel<T>(index) + place<T>(column);
        for (int k = start, end = std::min(inputs, start + kStretch); k < end; k++)
          to[size_t(k) * kPanelWidth] = from[k];
      }
    }
  }

  Memory memory_;
  std::vector<float> bias_;  // [panels, kPanelWidth], or empty
};

}  // namespace LOCKSTEP_ISA
