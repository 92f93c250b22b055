// Attention in both directions within each text, read straight from the products with no cache.
//
// Lanes are queries. So keys and values are broadcast as they lie, a softmax needs no sum across
// lanes, and a query's result does not depend on the others in its tile.
#pragma once

#include <span>
#include <vector>

#include "elementary.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

class EncoderAttention {
 public:
  explicit EncoderAttention(ThreadPool& pool) : pool_(pool) {}

  // A row of `qkv` is [queries; keys; values], each as wide as a row of `out`.
  void run(Rows<const float> qkv, std::span<const int32_t> starts, int heads, float scale,
           Rows<float> out) {
    int longest = 0;
    pieces_.clear();
    for (size_t s = 0; s + 1 < starts.size(); s++) {
      const int length = starts[s + 1] - starts[s];
      longest = std::max(longest, length);
      for (int from = 0; from < length; from += kPieceQueries)
        pieces_.push_back({starts[s], length, from});
    }
    const int size = out.width / heads;
    const size_t lines = round_up(longest, kLines) + round_up(size, kLines);
    const size_t each = round_up(lines * kQueries + 2 * size_t(longest) * size, kQueries);
    float* scratch = workspace_.reserve(each * pool_.size());
    pool_.run(int(pieces_.size()) * heads, [&](int task, int thread) {
      attend(qkv, pieces_[task / heads], task % heads * size, size, scale / kLn2,
             scratch + thread * each, out);
    });
  }

 private:
  static constexpr int kQueries = 2 * kLanes;       // in a tile. A line has one number for each.
  static constexpr int kLines = kSumRegisters / 3;  // that are summed together
  static constexpr int kPieceQueries = 256;

  // The queries that one task takes of a text, for one head.
  struct Piece {
    int first_row, length;  // of the text
    int from;
  };

  struct Line {
    Vec halves[2];
  };

  static void attend(Rows<const float> qkv, Piece piece, int column, int size, float scale,
                     float* scratch, Rows<float> out) {
    const auto [first_row, length, from] = piece;
    Line* scores = reinterpret_cast<Line*>(scratch);  // [keys]
    Line* tile = scores + round_up(length, kLines);   // [size]: the queries, and then their results
    float* cells = reinterpret_cast<float*>(tile);
    // Rows of `qkv` are so far apart that they would evict each other from the cache.
    float* keys = cells + round_up(size, kLines) * kQueries;
    float* values = keys + size_t(length) * size;
    for (int t = 0; t < length; t++) {
      const float* key = qkv[first_row + t] + out.width + column;
      for (int i = 0; i < size; i += kLanes) {
        store_some(keys + t * size + i, load_some(key + i, size - i), size - i);
        store_some(values + t * size + i, load_some(key + out.width + i, size - i), size - i);
      }
    }
    for (int at = from; at < std::min(length, from + kPieceQueries); at += kQueries) {
      const int count = std::min(kQueries, length - at), row = first_row + at;
      if (count < kQueries) std::fill_n(tile, size, Line{});
      for (int q = 0; q < count; q++)
        for (int i = 0; i < size; i++) cells[i * kQueries + q] = qkv[row + q][column + i];
      multiply(tile, size, keys, 1, size, length, {splat(scale), splat(scale)}, scores);
      multiply(scores, length, values, size, 1, size, exponentiate(scores, length), tile);
      for (int q = 0; q < count; q++)
        for (int i = 0; i < size; i++) out[row + q][column + i] = cells[i * kQueries + q];
    }
  }

  // out[j] = gain * sum over k < depth of lines[k] * factors[k * step + j * stride], for j < count.
  // Lines up to a multiple of kLines repeat the last.
  [[gnu::noinline]] static void multiply(const Line* lines, int depth, const float* factors,
                                         size_t step, size_t stride, int count, Line gain,
                                         Line* out) {
    for (int first = 0; first < count; first += kLines) {
      Vec sums[kLines][2] = {};
      const float* starts[kLines];
      unrolled<kLines>(
          [&](int j) { starts[j] = factors + std::min(first + j, count - 1) * stride; });
      for (int k = 0; k < depth; k++) {
        unrolled<kLines>([&](int j) {
          const Vec factor = splat(starts[j][k * step]);
          unrolled<2>([&](int h) { sums[j][h] = fma(lines[k].halves[h], factor, sums[j][h]); });
        });
      }
      unrolled<2 * kLines>([&](int i) {
        out[first + i / 2].halves[i % 2] = sums[i / 2][i % 2] * gain.halves[i % 2];
      });
    }
  }

  // Replaces each score by 2^(score - greatest), and returns the inverse of their sum.
  static Line exponentiate(Line* scores, int length) {
    Line peak = scores[0], total{};
    for (int t = 1; t < length; t++)
      unrolled<2>([&](int h) { peak.halves[h] = max(scores[t].halves[h], peak.halves[h]); });
    for (int t = 0; t < length; t++) {
      Vec shares[] = {scores[t].halves[0] - peak.halves[0], scores[t].halves[1] - peak.halves[1]};
      exp2_each(shares);
      unrolled<2>([&](int h) { total.halves[h] += scores[t].halves[h] = shares[h]; });
    }
    return {1.0f / total.halves[0], 1.0f / total.halves[1]};
  }

  ThreadPool& pool_;
  Workspace workspace_;
  std::vector<Piece> pieces_;
};

}  // namespace LOCKSTEP_ISA
