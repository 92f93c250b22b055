// Packing as Python calls it, from several threads. NumPy has no bfloat16, so weights and their
// factors arrive as rows of bytes.
#pragma once

#include "arguments.h"
#include "rounding.h"
#include "runtime.h"

namespace LOCKSTEP_ISA {

using Stretch = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>, nb::c_contig>;

inline int format_named(std::string_view name) {
  const auto found = std::ranges::find(kFormatNames, name);
  require(found != kFormatNames.end(), "there is no such format of weights");
  return int(found - kFormatNames.begin());
}

inline Stretch allocate(Runtime& runtime, size_t bytes) {
  auto* memory = new Memory(runtime.arena.allocate(bytes));
  const nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return Stretch(memory->get(), {bytes}, owner);
}

inline void make_matrix(Matrix* self, const std::string& format, int rows, int inputs, int columns,
                        int block, int block_factors, bool has_gains, bool has_bias, bool reordered,
                        const Activation& activation, bool meets_gate) {
  const Layout layout{format_named(format),
                      rows,
                      inputs,
                      columns,
                      block,
                      block_factors,
                      has_gains,
                      has_bias,
                      reordered,
                      activation,
                      meets_gate};
  require(rows > 0 && inputs > 0 && (reordered ? columns >= inputs : columns == inputs) &&
              (meets_gate ? activation.gated : !activation.gated || rows % 2 == 0),
          "the weight has the wrong shape");
  require(with_run(layout.format,
                   [&]<class Run>() {
                     if (std::is_void_v<typename Run::Factors::BlockScale>)
                       return !block && !block_factors;
                     return block > 0 && block % kRun == 0 && block_factors > 0 &&
                            block_factors <= 1 + Run::Factors::kMins;
                   }),
          "the blocks do not fit the format");
  new (self) Matrix(layout);
}

inline void place_matrix(Matrix& matrix, Array<const uint8_t, 1> memory) {
  require(memory.size() == matrix.bytes() && uintptr_t(memory.data()) % kCacheLine == 0,
          "the memory does not fit the matrix");
  matrix.place(reinterpret_cast<std::byte*>(const_cast<uint8_t*>(memory.data())));
}

inline void write_order(Matrix& matrix, Indices order) {
  require(matrix.placed() && matrix.reordered, "the matrix has no place for an order");
  check_indices(span_of(order, matrix.columns), matrix.inputs, "a column meets no input");
  std::copy_n(order.data(), matrix.columns, matrix.order());
}

template <class Run>
void check_codes(std::span<const uint8_t> codes) {
  if constexpr (requires(Run run) { run.codes.kLowest; }) {
    uint8_t all = 0;
    for (uint8_t code : codes) all |= uint8_t(code - decltype(Run::codes)::kLowest);
    require(all < decltype(Run::codes)::kCount, "a code does not fit its bits");
  }
}

inline void write_rows(Matrix& matrix, int first_row, Bytes elements, std::vector<Bytes> factors,
                       std::vector<Bytes> blocks, std::optional<Floats> gains,
                       std::optional<Floats> bias) {
  const int rows = int(elements.shape(0));
  require(matrix.placed() && first_row >= 0 && first_row <= matrix.rows - rows,
          "the rows are outside the matrix");
  require(gains.has_value() == matrix.has_gains && bias.has_value() == matrix.has_bias &&
              int(blocks.size()) == matrix.block_factors,
          "the factors are not those of the matrix");
  Piece piece{first_row,
              rows,
              elements.data(),
              {},
              {},
              gains ? span_of(*gains, rows).data() : nullptr,
              bias ? span_of(*bias, rows).data() : nullptr};
  for (int i = 0; const Bytes& each : blocks)
    piece.blocks[i++] = rows_of(each, rows, matrix.block_count * matrix.block_scale_bytes).data;
  with_run(matrix.format, [&]<class Run>() {
    using Factors = typename Run::Factors;
    constexpr int kBytes = Factors::kGroups * kBytesOf<typename Factors::Stored>;  // in a run
    rows_of(elements, rows, matrix.columns * sizeof(typename Run::Element));
    require(factors.size() == (kBytes > 0) + Factors::kMins,
            "the factors are not those of the format");
    for (int i = 0; const Bytes& each : factors)
      piece.factors[i++] = rows_of(each, rows, matrix.runs * kBytes).data;
    check_codes<Run>({elements.data(), elements.size()});
  });
  matrix.write(piece);
}

// Calls `body(weights, row)` for each row of `columns` floats of the named type.
template <class Body>
void for_float_rows(const std::string& type, const Bytes& floats, int rows, int columns,
                    Body body) {
  auto each = [&]<class T>(T) {
    const auto bytes = rows_of(floats, rows, columns * sizeof(T));
    for (int row = 0; row < rows; row++) body(reinterpret_cast<const T*>(bytes[row]), row);
  };
  if (type == "bfloat16") return each(BFloat{});
  if (type == "float16") return each(Half{});
  require(type == "float32", "there is no such type of floats");
  each(float{});
}

inline void to_fixed_point(const std::string& type, Bytes floats, Array<int16_t, 2> result,
                           Array<float, 1> gains) {
  const auto codes = rows_of(result, int(gains.size()));
  for_float_rows(type, floats, codes.count, codes.width, [&](const auto* weights, int row) {
    gains.data()[row] = fix_weights(weights, codes.width, codes[row]);
  });
}

inline void quantize(const std::string& type, Bytes floats, int bits, Array<int8_t, 2> result,
                     Array<uint16_t, 2> half_scales) {
  require(bits == 4 || bits == 8, "weights are quantized to 8 or 4 bits");
  const auto codes = rows_of(result);
  const auto scales = rows_of(half_scales, codes.count, ceil_div(codes.width, kRun));
  for_float_rows(type, floats, codes.count, codes.width, [&](const auto* weights, int row) {
    quantize_weights(weights, codes.width, bits, codes[row], reinterpret_cast<Half*>(scales[row]));
  });
}

inline void make_linear(Linear* self, std::vector<std::shared_ptr<Matrix>> matrices) {
  require(!matrices.empty(), "there are no matrices");
  Linear linear{{}, matrices[0]->inputs, 0};
  int gated = 0;
  for (const auto& matrix : matrices) {
    require(matrix->placed() && matrix->inputs == linear.inputs, "the matrices differ in inputs");
    if (matrix->reordered)
      check_indices({matrix->order(), size_t(matrix->columns)}, matrix->inputs,
                    "a column meets no input");
    int& outputs = matrix->meets_gate ? gated : linear.outputs;
    linear.parts.push_back({matrix, outputs});
    outputs += matrix->outputs;
  }
  require(!gated || gated == linear.outputs, "a gate differs from what it multiplies");
  new (self) Linear(std::move(linear));
}

inline void make_experts(Experts* self, std::vector<std::shared_ptr<Linear>> gate_up,
                         std::vector<std::shared_ptr<Linear>> down) {
  require(!down.empty() && gate_up.size() == down.size(), "each expert needs two matrices");
  for (size_t e = 0; e < down.size(); e++)
    require(gate_up[e]->inputs == down[0]->outputs && gate_up[e]->outputs == down[0]->inputs &&
                down[e]->inputs == down[0]->inputs && down[e]->outputs == down[0]->outputs,
            "the experts differ in shape");
  new (self) Experts{std::move(gate_up), std::move(down)};
}

}  // namespace LOCKSTEP_ISA
