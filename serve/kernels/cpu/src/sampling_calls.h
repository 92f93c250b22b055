// The sampler's kernels as Python calls them. protocol.py says what they compute.
#pragma once

#include "adjustments.h"
#include "arguments.h"
#include "runtime.h"
#include "sampling.h"

namespace LOCKSTEP_ISA {

inline void add_biases(Runtime& runtime, Output result, Input amount_table, Bytes stop_table,
                       Indices logit_rows, Indices table_rows, Indices too_early) {
  const auto logits = rows_of(result);
  const auto amounts = rows_of(amount_table, kAny, logits.width);
  const auto stops = rows_of(stop_table, amounts.count, logits.width);
  const auto rows = span_of(logit_rows);
  const int count = int(rows.size());
  const auto sources = span_of(table_rows, count), early = span_of(too_early, count);
  runtime.launch([=, &runtime] {
    check_indices(rows, logits.count, "a row is outside the logits");
    check_indices(sources, amounts.count, "a row is outside the table of biases");
    runtime.pool.for_rows(count, logits.width, [&](int i) {
      add_bias({logits[rows[i]], size_t(logits.width)}, amounts[sources[i]],
               early[i] ? stops[sources[i]] : nullptr);
    });
  });
}

inline void penalize(Runtime& runtime, Output result, IndexRows token_table,
                     Array<int32_t, 2> count_table, Indices logit_rows, Indices slot_ids,
                     IndexRows history_marks, Input penalties) {
  const auto logits = rows_of(result);
  const auto tokens = rows_of(token_table);
  const auto counts = rows_of(count_table, tokens.count, logits.width);
  const auto rows = span_of(logit_rows);
  const int count = int(rows.size());
  const auto slots = span_of(slot_ids, count);
  const auto marks = rows_of(history_marks, count, 4);
  const auto amounts = rows_of(penalties, count, 3);
  runtime.launch([=, &runtime] {
    check_indices(rows, logits.count, "a row is outside the logits");
    check_indices(slots, tokens.count, "a slot has no tokens");
    for (int i = 0; i < count; i++) {
      const auto [prompt_length, counted, settled, length] = load_as<Marks>(marks[i]);
      require(0 <= counted && counted <= settled && settled <= length && length <= tokens.width,
              "a history's marks are out of order");
      const int32_t* history = tokens[slots[i]];
      check_indices({history, history + length}, logits.width,
                    "a token id is outside the vocabulary");
      for (int position = counted; position < settled; position++)
        count_token(counts[slots[i]][history[position]], position < prompt_length);
    }
    runtime.pool.for_rows(count, logits.width, [&](int i) {
      apply_penalties(logits[rows[i]], counts[slots[i]], tokens[slots[i]], load_as<Marks>(marks[i]),
                      load_as<Penalties>(amounts[i]));
    });
  });
}

inline void sample(Runtime& runtime, Input input, Floats temperatures, Indices top_ks,
                   Floats top_ps, Floats min_ps, IndexRows noise_keys, Array<int32_t, 1> result) {
  const auto logits = rows_of(input);
  const int count = logits.count;
  const auto temperature = span_of(temperatures, count), top_p = span_of(top_ps, count);
  const auto min_p = span_of(min_ps, count);
  const auto top_k = span_of(top_ks, count);
  const auto keys = rows_of(noise_keys, count, 2);
  const auto tokens = span_of(result, count);
  runtime.launch([=, &runtime] {
    for (int r = 0; r < count; r++)  // a race that nobody can win would be run for ever
      require(
          std::isfinite(temperature[r]) && temperature[r] >= 0 && top_p[r] >= 0 && min_p[r] <= 1,
          "a sampling setting is out of range");
    runtime.pool.for_rows(count, logits.width, [&](int r) {
      const Draw draw{temperature[r],
                      top_k[r],
                      top_p[r],
                      min_p[r],
                      {uint32_t(keys[r][0]), uint32_t(keys[r][1])}};
      tokens[r] = Logits({logits[r], size_t(logits.width)}).sample(draw);
    });
  });
}

inline void logprobs(Runtime& runtime, Input input, Indices token_ids, Array<int32_t, 2> result_ids,
                     Output result_logprobs, Array<int32_t, 1> result_ranks) {
  const auto logits = rows_of(input);
  const auto tokens = span_of(token_ids, logits.count);
  const auto ids = rows_of(result_ids, logits.count);
  const auto values = rows_of(result_logprobs, ids.count, ids.width);
  const auto ranks = span_of(result_ranks, logits.count);
  require(ids.width >= 1 && ids.width - 1 <= logits.width, "more logprobs than tokens");
  runtime.launch([=, &runtime] {
    check_indices(tokens, logits.width, "a token id is outside the vocabulary");
    runtime.pool.for_rows(logits.count, logits.width, [&](int r) {
      const Logits row({logits[r], size_t(logits.width)});
      std::vector<Candidate> wanted = row.top(ids.width - 1);
      wanted.insert(wanted.begin(), {logits[r][tokens[r]], tokens[r]});
      const auto logprob = row.normalizer();
      for (int i = 0; i < ids.width; i++) {
        ids[r][i] = wanted[i].token;
        values[r][i] = logprob(wanted[i].logit);
      }
      ranks[r] = row.rank(wanted[0].logit);
    });
  });
}

}  // namespace LOCKSTEP_ISA
