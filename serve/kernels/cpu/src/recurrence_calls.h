// The recurrent kernels as Python calls them. protocol.py says what they compute.
#pragma once

#include "arguments.h"
#include "convolution.h"
#include "runtime.h"
#include "scan.h"

namespace LOCKSTEP_ISA {

// For a kernel that has the part `start` to `start + size` of each page.
inline StatePages state_pages_of(int tokens, const Output& pages, int start, int64_t size,
                                 const Indices& query_starts, const Indices& sources,
                                 const Indices& targets) {
  require(start >= 0 && start + size <= int64_t(pages.shape(1)), "the state does not fit a page");
  return {rows_of(pages), start, span_of(query_starts, int(sources.size()) + 1), span_of(sources),
          span_of(targets, tokens)};
}

inline void check_pages(const StatePages& state) {
  check_runs(state.query_starts, int(state.targets.size()));
  for (auto pages : {state.sources, state.targets})
    for (int32_t page : pages)
      if (page >= state.pages.count) throw std::out_of_range("a page is outside the cache");
}

inline void convolve(Runtime& runtime, Input input, Input taps, Floats bias, bool gated,
                     Output pages, Indices query_starts, Indices sources, Indices targets,
                     Output result) {
  const auto out = rows_of(result);
  const auto weight = rows_of(taps, kAny, out.width);
  require(weight.count > 0, "a convolution needs a tap");
  const Convolution call{
      .x = rows_of(input, out.count, (gated ? 3 : 1) * out.width),
      .weight = weight,
      .bias = span_of(bias, out.width).data(),
      .gated = gated,
      .state = state_pages_of(out.count, pages, 0, int64_t(weight.count - 1) * out.width,
                              query_starts, sources, targets),
      .out = out};
  runtime.launch([=, &runtime] {
    check_pages(call.state);
    call.run(runtime.pool, runtime.recurrence);
  });
}

inline void scan(Runtime& runtime, Input qkv, Input steps, int key_heads, int key_size,
                 bool delta_rule, Floats step_biases, Floats log_rates, Floats skips, int start,
                 Output pages, Indices query_starts, Indices sources, Indices targets,
                 Output result) {
  const auto out = rows_of(result);
  const int heads = int(skips.size());
  require(std::min({heads, key_heads, key_size}) > 0 && heads % key_heads == 0 &&
              out.width % heads == 0,
          "the heads do not divide the values");
  const Scan call{.qkv = rows_of(qkv, out.count, 2 * key_heads * key_size + out.width),
                  .steps = rows_of(steps, out.count, (delta_rule ? 2 : 1) * heads),
                  .heads = heads,
                  .key_heads = key_heads,
                  .key_size = key_size,
                  .value_size = out.width / heads,
                  .delta_rule = delta_rule,
                  .step_biases = span_of(step_biases, heads).data(),
                  .log_rates = span_of(log_rates, heads).data(),
                  .skips = skips.data(),
                  .state = state_pages_of(out.count, pages, start, int64_t(key_size) * out.width,
                                          query_starts, sources, targets),
                  .out = out};
  runtime.launch([=, &runtime] {
    check_pages(call.state);
    call.run(runtime.pool, runtime.recurrence);
  });
}

inline void gated_norm(Runtime& runtime, Input input, Input gate_logits, Floats norm, int span,
                       float epsilon, bool gate_first, Output result) {
  const auto out = rows_of(result);
  const auto x = rows_of(input, out.count, out.width);
  const auto gate = rows_of(gate_logits, out.count, out.width);
  const float* weight = span_of(norm, out.width).data();
  require(span > 0 && out.width % span == 0, "the norm's span does not divide a row");
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(out.count, out.width, [&](int t) {
      if (gate_first) multiply_by_silu(x[t], gate[t], out.width, out[t]);
      const float* from = gate_first ? out[t] : x[t];
      for (int i = 0; i < out.width; i += span)
        rms_norm(from + i, weight + i, epsilon, span, out[t] + i);
      if (!gate_first) multiply_by_silu(out[t], gate[t], out.width, out[t]);
    });
  });
}

}  // namespace LOCKSTEP_ISA
