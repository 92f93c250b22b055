// The model's kernels as Python calls them: each checks its arrays, and launches over preallocated
// outputs. protocol.py says what they compute.
#pragma once

#include "arguments.h"
#include "exchange.h"
#include "runtime.h"

namespace LOCKSTEP_ISA {

inline void embed(Runtime& runtime, Indices token_ids, const Linear& linear, int first_id,
                  float scale, Output result) {
  const Matrix& table = *linear.parts[0].matrix;
  require(linear.parts.size() == 1 && !table.gated, "an embedding is one plain matrix");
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

inline void linear(Runtime& runtime, Input input, const Linear& weight, Output result) {
  const auto x = rows_of(input, kAny, weight.inputs);
  const Product product{&weight, x, nullptr, rows_of(result, x.count, weight.outputs)};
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
