// The gated delta rule and Mamba-2, token by token, so that sums have one order however a sequence
// is cut. The columns of a head's state never meet, so a task takes a tile of them that fits L1
// through a whole run. A page holds the tiles one after another, each as [key_size, its columns].
#pragma once

#include "norm.h"
#include "state_pages.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

struct Scan {
  Rows<const float> qkv, steps;
  int heads, key_heads, key_size, value_size;
  bool delta_rule;
  const float *step_biases, *log_rates, *skips;
  StatePages state;
  Rows<float> out;

  void run(ThreadPool& pool, Workspace& workspace) const {
    const int tile_size = key_size * kColumns, width = 2 * (key_size + group());
    const int records = key_heads * out.count, tiles = ceil_div(value_size, kColumns);
    float* const memory =
        workspace.reserve(size_t(pool.size()) * tile_size + size_t(records) * width);
    const Rows<float> held{memory, pool.size(), tile_size};
    // A record is what a token brings to one key head: [query; key; decays; strengths]. They lie
    // by key head, so that a task reads them in one stream.
    const Rows<float> prepared{held[held.count], records, width};
    pool.for_rows(records, 4 * width, [&](int index) {
      const auto [token, key_head] = std::div(index, key_heads);
      prepare(token, key_head, prepared[key_head * out.count + token]);
    });
    pool.run(state.runs() * heads * tiles, [&](int task, int thread) {
      const int run = task / (heads * tiles), head = task / tiles % heads;
      if (state.empty(run)) return;
      const auto ours = prepared.slice(head / group() * out.count, out.count);
      const auto carry = delta_rule ? &Scan::carry<true> : &Scan::carry<false>;
      (this->*carry)(run, head, task % tiles * kColumns, ours, held[thread]);
    });
  }

 private:
  static constexpr int kColumns = 32, kVectors = kColumns / kLanes;  // of a tile
  static constexpr int kAhead = 4;                                   // tokens to prefetch

  int group() const { return heads / key_heads; }

  void prepare(int token, int key_head, float* record) const {
    const float* query = qkv[token] + key_head * key_size;
    for (int part : {0, 1}) {
      const float* x = query + part * key_heads * key_size;
      float length = 1;
      if (delta_rule)
        length = std::sqrt((sum_squares(x, key_size) + 1e-6f) * (part ? 1 : key_size));
      for (int i = 0; i < key_size; i++) record[part * key_size + i] = x[i] * (1 / length);
    }
    float *decays = record + 2 * key_size, *strengths = decays + group();
    for (int i = 0; i < group(); i += kLanes) {
      const int head = key_head * group() + i, left = group() - i;
      const auto of = [&](const float* each_head) { return load_some(each_head + head, left); };
      const Vec dt = softplus(of(steps[token]) + of(step_biases));
      store_some(decays + i, exp(-dt * exp(of(log_rates))), left);
      store_some(strengths + i, delta_rule ? sigmoid(of(steps[token] + heads)) : dt, left);
    }
  }

  // Takes the tile that starts at `column` through a run. `tile` has room for it.
  template <bool DeltaRule>
  void carry(int run, int head, int column, Rows<const float> records, float* tile) const {
    const int first = state.query_starts[run], last = state.query_starts[run + 1] - 1;
    const int size = key_size, columns = std::min(kColumns, value_size - column);
    const int place = head * value_size + column, value_place = 2 * key_heads * size + place;
    const size_t offset = size_t(place) * size;
    // A full tile is copied in one piece, and a narrow one by rows, with zeros in its spare lanes.
    const int piece = columns == kColumns ? size * kColumns : columns;
    if (columns < kColumns) std::fill_n(tile, size * kColumns, 0.0f);
    for (int i = 0; i * piece < size * columns; i++)
      state.read(run, offset + i * piece, piece, tile + i * kColumns);

    // k S, for the token that comes next: it is summed while the token before updates S.
    Vec recalled[kVectors] = {};
    for (int i = 0; DeltaRule && i < size; i++)
      unrolled<kVectors>([&](int j) {
        const Vec cell = load(tile + i * kColumns + j * kLanes);
        recalled[j] = fma(splat(records[first][size + i]), cell, recalled[j]);
      });
    for (int t = first; t <= last; t++) {
      const int ahead = std::min(t + kAhead, last);  // rows are too far apart for the hardware
      prefetch_far(qkv[ahead] + value_place, sizeof(float) * kColumns);
      prefetch_far(out[ahead] + place, sizeof(float) * kColumns);
      const float *query = records[t], *key = query + size;
      const float* next_key = records[std::min(t + 1, last)] + size;
      const Vec decay = splat(key[size + head % group()]);
      const Vec strength = splat(key[size + group() + head % group()]);
      Vec news[kVectors], result[kVectors];
      unrolled<kVectors>([&](int j) {
        const Vec value = load_some(qkv[t] + value_place + j * kLanes, columns - j * kLanes);
        news[j] = strength * (DeltaRule ? value - decay * recalled[j] : value);
        result[j] = skips[head] * value, recalled[j] = Vec{};
      });
      for (int i = 0; i < size; i++) {
        const Vec q = splat(query[i]), k = splat(key[i]), next = splat(next_key[i]);
        unrolled<kVectors>([&](int j) {
          float* const at = tile + i * kColumns + j * kLanes;
          const Vec cell = fma(k, news[j], decay * load(at));
          store(at, cell);
          result[j] = fma(q, cell, result[j]);
          if constexpr (DeltaRule) recalled[j] = fma(next, cell, recalled[j]);
        });
      }
      unrolled<kVectors>(
          [&](int j) { store_some(out[t] + place + j * kLanes, result[j], columns - j * kLanes); });
      if (float* const target = state.target(t))
        for (int i = 0; i * piece < size * columns; i++)
          std::copy_n(tile + i * kColumns, piece, target + offset + i * piece);
    }
  }
};

}  // namespace LOCKSTEP_ISA
