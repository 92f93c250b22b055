// The kernels of encoders and of pooling, as Python calls them.
#pragma once

#include "arguments.h"
#include "runtime.h"

namespace LOCKSTEP_ISA {

inline void add_layer_norm(Runtime& runtime, Input input, Input update, Floats gains, Floats biases,
                           float epsilon, Output result) {
  const auto x = rows_of(input), delta = rows_of(update, x.count, x.width);
  const auto out = rows_of(result, x.count, x.width);
  const float *weight = span_of(gains, x.width).data(), *bias = span_of(biases, x.width).data();
  runtime.launch([=, &runtime] {
    runtime.pool.for_rows(x.count, x.width, [&](int t) {
      layer_norm_of_sum(x[t], delta[t], weight, bias, epsilon, x.width, out[t]);
    });
  });
}

inline void encoder_attention(Runtime& runtime, Input input, Indices query_starts, int heads,
                              float scale, Output result) {
  const auto out = rows_of(result);
  const auto qkv = rows_of(input, out.count, 3 * out.width);
  const auto starts = span_of(query_starts);
  require(heads > 0 && out.width % heads == 0, "the heads do not divide a row");
  runtime.launch([=, &runtime] {
    check_runs(starts, qkv.count);
    runtime.encoder_attention.run(qkv, starts, heads, scale, out);
  });
}

inline void mean_rows(Runtime& runtime, Input input, Indices first_rows, Indices row_counts,
                      Output result) {
  const auto x = rows_of(input);
  const auto out = rows_of(result, kAny, x.width);
  const auto firsts = span_of(first_rows, out.count), counts = span_of(row_counts, out.count);
  runtime.launch([=, &runtime] {
    for (int s = 0; s < out.count; s++)
      require(firsts[s] >= 0 && counts[s] > 0 && counts[s] <= x.count - firsts[s],
              "a span is empty or outside the rows");
    runtime.pool.run(out.count, [&](int s, int) {
      std::copy_n(x[firsts[s]], x.width, out[s]);
      for (int t = 1; t < counts[s]; t++) add_scaled(out[s], x[firsts[s] + t], 1, x.width);
      scale_row(out[s], 1 / float(counts[s]), x.width, out[s]);
    });
  });
}

}  // namespace LOCKSTEP_ISA
