// The model's kernels as Python calls them: each checks its arrays, and launches over preallocated
// outputs. protocol.py says what they compute.
#pragma once

#include "arguments.h"
#include "exchange.h"
#include "runtime.h"

namespace LOCKSTEP_ISA {

// NumPy has no bfloat16, so weights and their scales arrive as rows of bytes, in `format`.
inline std::shared_ptr<Matrix> pack(Runtime& runtime, Bytes weight, WeightFormat format,
                                    WeightFormat packed, std::optional<Bytes> scales,
                                    std::optional<Floats> bias, const Activation& activation) {
  using enum WeightFormat;
  const auto raw = rows_of(weight);
  const int size = with_run(format, []<class Run>() { return int(sizeof(typename Run::Element)); });
  require(raw.count && raw.width && raw.width % size == 0 && !(activation.gated && raw.count % 2),
          "the weight has the wrong shape");
  require(format != kInt16 && format != kInt12, "weights do not come in fixed point");
  require(scales.has_value() == has_group_scales(format),
          "integer weights, and no others, need scales");
  require(packed == format || (format == kFloat16 && packed == kInt16) ||
              (format == kBFloat16 && packed == kInt12),
          "only 16-bit weights go into fixed point");
  if (format == kInt4) {
    uint8_t biased = 0;
    for (uint8_t code : std::span(weight.data(), weight.size())) biased |= uint8_t(code + 8);
    require(biased < 16, "a code does not fit 4 bits");
  }
  const int inputs = raw.width / size, scale_bytes = ceil_div(inputs, kRun) * sizeof(Half);
  const Source source{.format = format,
                      .elements = raw.data,
                      .rows = raw.count,
                      .inputs = inputs,
                      .scales = scales ? reinterpret_cast<const Half*>(
                                             rows_of(*scales, raw.count, scale_bytes).data)
                                       : nullptr,
                      .bias = bias ? span_of(*bias, raw.count).data() : nullptr,
                      .activation = activation};
  if (packed != format) return pack_fixed_point(source, packed, runtime.arena, runtime.pool);
  return std::make_shared<Matrix>(source, runtime.arena, runtime.pool);
}

inline void make_experts(Experts* self, std::vector<std::shared_ptr<Matrix>> gate_up,
                         std::vector<std::shared_ptr<Matrix>> down) {
  require(!down.empty() && gate_up.size() == down.size(), "each expert needs two matrices");
  for (size_t e = 0; e < down.size(); e++)
    require(gate_up[e]->inputs == down[0]->outputs && gate_up[e]->outputs == down[0]->inputs &&
                down[e]->inputs == down[0]->inputs && down[e]->outputs == down[0]->outputs,
            "the experts differ in shape");
  new (self) Experts{std::move(gate_up), std::move(down)};
}

inline void embed(Runtime& runtime, Indices token_ids, const Matrix& table, int first_id,
                  float scale, Output result) {
  require(!table.gated, "a gated matrix is no embedding");
  const auto ids = span_of(token_ids);
  const auto out = rows_of(result, int(ids.size()), table.inputs);
  runtime.launch([=, &runtime, &table] {
    runtime.pool.for_rows(out.count, out.width, [&](int t) {
      if (int64_t row = int64_t(ids[t]) - first_id; row >= 0 && row < table.outputs)
        table.read_row(int(row), scale, out[t]);
      else
        std::fill_n(out[t], out.width, 0.0f);
    });
  });
}

inline void linear(Runtime& runtime, Input input, const Matrix& matrix, Output result) {
  const auto x = rows_of(input, kAny, matrix.inputs);
  const Product product{&matrix, x, nullptr, rows_of(result, x.count, matrix.outputs)};
  runtime.launch([=, &runtime] { runtime.multiplier.run({&product, 1}); });
}

inline void add_rms_norm(Runtime& runtime, Output stream, std::optional<Input> update, float scale,
                         Floats norm, float epsilon, Output result) {
  const auto residual = rows_of(stream);
  const auto out = rows_of(result, residual.count, residual.width);
  const auto delta = update ? rows_of(*update, out.count, out.width) : Rows<const float>{};
  const float* weight = span_of(norm, out.width).data();
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(out.count, out.width, [&](int t) {
      if (delta.data) add_scaled(residual[t], delta[t], scale, out.width);
      rms_norm(residual[t], weight, epsilon, out.width, out[t]);
    });
  });
}

inline void add_rows(Runtime& runtime, Output total, Input input, float scale, float gain) {
  const auto out = rows_of(total);
  const auto x = rows_of(input, out.count, out.width);
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(out.count, out.width, [&](int t) {
      add_scaled(out[t], x[t], scale, out.width);
      if (gain != 1) scale_row(out[t], gain, out.width, out[t]);
    });
  });
}

inline void multiply_rows(Runtime& runtime, Output values, Input factors) {
  const auto x = rows_of(values);
  const auto by = rows_of(factors, x.count, x.width);
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(x.count, x.width, [&](int t) { multiply_row(x[t], by[t], x.width); });
  });
}

inline void soft_cap_rows(Runtime& runtime, Output values, float cap) {
  const auto x = rows_of(values);
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(x.count, x.width, [&](int t) { soft_cap(x[t], cap, x.width); });
  });
}

inline void add_gated(Runtime& runtime, Output total, Input input, Input gate_logits) {
  const auto out = rows_of(total);
  const auto x = rows_of(input, out.count, out.width), gate = rows_of(gate_logits, out.count, 1);
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(out.count, out.width, [&](int t) {
      Vec weight[] = {splat(gate[t][0])};
      sigmoid_each(weight);
      add_scaled(out[t], x[t], weight[0][0], out.width);
    });
  });
}

inline void route_tokens(Runtime& runtime, Input router_logits, bool renormalize, bool sigmoid,
                         std::optional<Floats> correction, int groups, int top_groups,
                         std::optional<Floats> gains, Array<int32_t, 2> expert_ids,
                         Output expert_weights) {
  const auto logits = rows_of(router_logits);
  const auto chosen = rows_of(expert_ids, logits.count);
  const auto weights = rows_of(expert_weights, chosen.count, chosen.width);
  require(chosen.width > 0 && chosen.width <= logits.width, "top_k does not fit the experts");
  require(top_groups > 0 && top_groups <= groups && logits.width % groups == 0 &&
              (groups == 1 || logits.width >= 2 * groups),
          "the groups do not fit the experts");
  const Router router{
      .renormalize = renormalize,
      .sigmoid = sigmoid,
      .correction = correction ? span_of(*correction, logits.width).data() : nullptr,
      .groups = groups,
      .top_groups = top_groups,
      .gains = gains ? span_of(*gains, logits.width).data() : nullptr};
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(logits.count, logits.width * chosen.width, [&](int t) {
      router.route({logits[t], size_t(logits.width)}, {chosen[t], size_t(chosen.width)},
                   weights[t]);
    });
  });
}

inline void mix_experts(Runtime& runtime, Input input, const Experts& experts, IndexRows expert_ids,
                        Input expert_weights, Indices placement, bool weigh_inputs, Output result) {
  const auto x = rows_of(input, kAny, experts.down[0]->outputs);
  const auto chosen = rows_of(expert_ids, x.count);
  const auto weights = rows_of(expert_weights, chosen.count, chosen.width);
  const auto out = rows_of(result, x.count, x.width);
  const auto places = span_of(placement);
  runtime.launch([=, &runtime, &experts] {
    check_indices({chosen.data, chosen[chosen.count]}, int(places.size()), "no such expert");
    for (int place : places) require(place < int(experts.down.size()), "an expert is misplaced");
    runtime.mixer.run(experts, places, x, chosen, weights, weigh_inputs, out);
  });
}

inline void tally(Runtime& runtime, IndexRows expert_ids, Array<int32_t, 1> totals) {
  const std::span chosen(expert_ids.data(), expert_ids.size());
  const auto counts = span_of(totals);
  runtime.launch([=] {
    check_indices(chosen, int(counts.size()), "no such expert");
    for (int expert : chosen) counts[expert] = int32_t(uint32_t(counts[expert]) + 1);  // may wrap
  });
}

inline void all_reduce(Runtime& runtime, Exchange& exchange, Output values) {
  const auto x = rows_of(values);
  runtime.launch([=, &runtime, &exchange] { exchange.all_reduce(x, runtime.pool); });
}

inline void all_gather(Runtime& runtime, Exchange& exchange, Input part, std::vector<int> widths,
                       Output result) {
  require(int(widths.size()) == exchange.size && std::ranges::min(widths) >= 0,
          "each rank needs a width");
  const auto x = rows_of(part, kAny, widths[exchange.rank]);
  const auto out = rows_of(result, x.count, std::accumulate(widths.begin(), widths.end(), 0));
  runtime.launch([=, &runtime, &exchange] { exchange.all_gather(x, widths, out, runtime.pool); });
}

}  // namespace LOCKSTEP_ISA
