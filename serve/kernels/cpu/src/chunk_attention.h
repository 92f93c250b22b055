// A few queries against one chunk of one head's keys and values: two products and a softmax.
//
// A score is one chain over the head and an output one chain over positions, and a masked position
// adds an exact zero. So a query's result is the same whichever queries share its tile.
#pragma once

#include "kv_cache.h"

namespace LOCKSTEP_ISA {

constexpr int kChunk = 256;                    // most positions in a chunk, which is whole blocks
constexpr int kScoreStride = kChunk + kLanes;  // a block's last vector may spill past its end

// One query's attention over some positions, not yet normalised. It is a view of floats.
struct Partial {
  float* data;
  int width;  // the head's size, in whole vectors

  static int floats(int head_size) { return round_up(head_size, kLanes) + kLanes; }

  float& peak() const { return data[width]; }       // the greatest score
  float& total() const { return data[width + 1]; }  // the sum of exp(score - peak)
  Partial operator[](size_t index) const { return {data + index * (width + kLanes), width}; }

  void clear() const {
    std::fill_n(data, width + kLanes, 0.0f);
    peak() = std::numeric_limits<float>::lowest();
  }

  // Exact if either side is empty.
  void absorb(Partial other) const {
    const bool rises = other.peak() > peak();
    const float shrink = exp(-std::fabs(other.peak() - peak()));
    const float mine = rises ? shrink : 1, theirs = rises ? 1 : shrink;
    for (int d = 0; d < width; d += kLanes)
      store(data + d, fma(load(other.data + d), splat(theirs), load(data + d) * mine));
    total() = total() * mine + other.total() * theirs;
    if (rises) peak() = other.peak();
  }
};

// Positions counted from the start of a chunk.
struct Interval {
  int from, to;
};

// Where one head's chunk lies in the cache.
struct Chunk {
  int head;
  std::span<const int32_t> blocks;
};

template <class T>
class ChunkAttention {
 public:
  static size_t workspace_floats(int head_size) {
    return (kTileRows + 1) * kScoreStride + size_t(kTileRows) * Partial::floats(head_size);
  }

  // `next` is the chunk that this thread is likely to read afterwards.
  ChunkAttention(const KVCache& cache, Chunk chunk, Chunk next, float* workspace)
      : cache_(cache),
        chunk_(chunk),
        next_(next),
        scores_(workspace),
        results_{workspace + (kTileRows + 1) * kScoreStride, round_up(cache.head_size, kLanes)} {}

  // `queries` is [head_size, kTileRows], scaled. Row r sees seen[r], whose bounds never fall from
  // one row to the next, and adds what it finds there to partials[r].
  template <int Height>
  void attend(const float* queries, const Interval* seen, Partial partials) const {
    constexpr int kWidth = 4 * Height <= kSumRegisters ? 4 : 2;  // in vectors
    const Interval all{seen[0].from, seen[Height - 1].to};
    Strip strips[kChunk];
    const int count = list_strips<Height>(all, strips);

    int s = 0, d = 0;
    for (; s + kWidth <= count; s += kWidth) score<Height, kWidth>(queries, strips + s);
    for (; s + 2 <= count; s += 2) score<Height, 2>(queries, strips + s);
    if (s < count) score<Height, 1>(queries, strips + s);
    apply_scales(0, Height, all);
    for (int r = 0; r < Height; r++) weigh(r, seen[r], all);
    apply_scales(1, Height, all);
    for (; d + kWidth * kLanes <= results_.width; d += kWidth * kLanes)
      gather<Height, kWidth>(d, all);
    for (; d < results_.width; d += kLanes) gather<Height, 1>(d, all);
    for (int r = 0; r < Height; r++) partials[r].absorb(results_[r]);
  }

 private:
  // A vector's worth of one block's keys.
  struct Strip {
    const T *keys, *ahead;
    int column;  // in the scores
  };

  // A full tile is a prompt's, which finds its chunk in L2 and looks a few blocks ahead. Any other
  // waits on main memory: it fetches the values while it reads the keys, and then the next keys.
  static constexpr bool in_cache(int height) { return height == kTileRows; }
  static constexpr int kLookahead = kLanes / 4;  // in blocks

  template <int Height>
  static void prefetch(const T* address) {
    in_cache(Height) ? prefetch_near(address) : prefetch_far(address);
  }

  const T* keys_of(Chunk chunk, size_t block) const {
    return cache_.keys<T>(chunk.head, chunk.blocks[std::min(block, chunk.blocks.size() - 1)]);
  }

  const T* values_of(Chunk chunk, size_t block) const {
    return keys_of(chunk, block) + cache_.half_page;
  }

  template <int Height>
  int list_strips(Interval all, Strip* strips) const {
    int count = 0;
    for (int block = all.from / block_size_; block * block_size_ < all.to; block++) {
      const T* keys = keys_of(chunk_, block);
      const T* ahead =
          in_cache(Height) ? keys_of(chunk_, block + kLookahead) : values_of(chunk_, block);
      if constexpr (std::is_same_v<T, int8_t>)
        prefetch_far(cache_.scales(chunk_.head, chunk_.blocks[block]), 2 * kCacheLine);
      for (int i = 0; i < block_size_ && block * block_size_ + i < all.to; i += kLanes)
        strips[count++] = {keys + i, ahead + i, block * block_size_ + i};
    }
    return count;
  }

  // sums[r][c] += scalar(r) * vector(c), holding whichever side takes fewer registers.
  template <int Height, int Width, class Scalar, class Vector>
  [[gnu::always_inline]] static void add_outer_product(Vec (&sums)[Height][Width], Scalar scalar,
                                                       Vector vector) {
#pragma GCC unroll 24
    for (int i = 0; i < Height * Width; i++) {
      const int r = Height < Width ? i % Height : i / Width;
      const int c = Height < Width ? i / Height : i % Width;
      sums[r][c] = fma(splat(scalar(r)), vector(c), sums[r][c]);
    }
  }

  // Strips are stored left to right, so each overwrites the lanes that spilled from the last.
  template <int Height, int Width>
  [[gnu::noinline]] void score(const float* queries, const Strip* strips) const {
    Vec sums[Height][Width] = {};
    for (size_t at = 0; at < cache_.half_page; at += block_size_, queries += kTileRows) {
#pragma GCC unroll 4
      for (int c = 0; c < Width; c += kLanes == 16 ? 1 : 2)  // neighbours share a line
        prefetch<Height>(strips[c].ahead + at);
      add_outer_product(
          sums, [&](int r) { return queries[r]; },
          [&](int c) { return load(strips[c].keys + at); });
    }
    float* scores = scores_;
#pragma GCC unroll 4
    for (int c = 0; c < Width; c++) {
      const int column = strips[c].column;
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++) store(scores + r * kScoreStride + column, sums[r][c]);
    }
  }

  // An int8 cache's scales multiply the scores (side 0, the keys') and the weights (side 1).
  void apply_scales(int side, int rows, Interval all) const {
    if constexpr (std::is_same_v<T, int8_t>) {
      float* scales = scores_ + kTileRows * kScoreStride;
      for (int block = all.from / block_size_; block * block_size_ < all.to; block++)
        std::copy_n(cache_.scales(chunk_.head, chunk_.blocks[block]) + side * block_size_,
                    block_size_, scales + block * block_size_);
      for (float* row = scores_; row < scores_ + rows * kScoreStride; row += kScoreStride)
        for (int j = all.from / kLanes * kLanes; j < all.to; j += kLanes)
          store(row + j, load(row + j) * load(scales + j));
    }
  }

  // Turns one row's scores into weights, which are zero outside what it sees.
  void weigh(int r, Interval seen, Interval all) const {
    float* scores = scores_ + r * kScoreStride;
    const int begin = all.from / kLanes * kLanes, end = round_up(all.to, kLanes);
    std::fill(scores + begin, scores + seen.from, -kInfinity);
    std::fill(scores + seen.to, scores + end, -kInfinity);

    Vec peaks = splat(std::numeric_limits<float>::lowest()), totals{};
#pragma GCC unroll 4
    for (int j = begin; j < end; j += kLanes) peaks = max(load(scores + j), peaks);
    const float peak = max_lane(peaks);
    for (int j = begin; j < end; j += kLanes) {
      const Vec weights = exp(load(scores + j) - peak);
      store(scores + j, weights);
      totals += weights;
    }
    results_[r].peak() = peak;
    results_[r].total() = sum_lanes(totals);
  }

  // Sums the weighted values into the results, from element `d` on.
  template <int Height, int Width>
  [[gnu::noinline]] void gather(int d, Interval all) const {
    Vec sums[Height][Width] = {};
    const int head_size = cache_.head_size;
    const float* weights = scores_ + all.from;
    for (int block = all.from / block_size_, position = all.from; position < all.to; block++) {
      const T* page = values_of(chunk_, block);
      const T* values = page + (position - block * block_size_) * head_size + d;
      const ptrdiff_t lead =
          (in_cache(Height) ? values_of(chunk_, block + kLookahead) : keys_of(next_, block)) - page;
      const int stop = std::min(all.to, (block + 1) * block_size_);
      for (; position < stop; position++, values += head_size, weights++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < Width * kLanes; i += kCacheLine / sizeof(T))
          prefetch<Height>(values + lead + i);
        add_outer_product(
            sums, [&](int r) { return weights[r * kScoreStride]; },
            [&](int c) { return load(values + c * kLanes); });
      }
    }
    const Partial results = results_;
#pragma GCC unroll 24
    for (int i = 0; i < Height * Width; i++)
      store(results[i / Width].data + d + i % Width * kLanes, sums[i / Width][i % Width]);
  }

  const KVCache& cache_;
  const Chunk chunk_, next_;
  float* const scores_;    // [kTileRows, kScoreStride], and a row for scales
  const Partial results_;  // [kTileRows], of this chunk alone
  const int block_size_ = cache_.block_size;
};

}  // namespace LOCKSTEP_ISA
