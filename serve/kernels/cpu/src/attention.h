// Causal attention over the paged cache, for any mix of prompts and single tokens.
//
// Keys are visited in chunks at fixed positions, with an online softmax between chunks. A score
// is one chain over the head and an output one chain over positions, and a masked position adds
// an exact zero. So a query's result is the same whichever queries share its tile.
#pragma once

#include "kv_cache.h"
#include "matmul.h"

namespace LOCKSTEP_ISA {

constexpr int kChunk = 256;                    // most positions in a chunk, which is whole blocks
constexpr int kScoreStride = kChunk + kLanes;  // a block's last vector may spill past its end
constexpr int kTaskTiles = 8;                  // tiles that share a chunk while it is in cache

// How many vectors wide a tile of `rows` queries is.
constexpr int tile_width(int rows) { return rows * 4 + 2 < kSumRegisters ? 4 : 2; }

struct AttentionCall {
  Rows<const float> queries;  // [tokens, heads * head_size]
  const KVCache* cache;
  Batch batch;
  float scale;
  int window;  // 0 for none
  int sinks;
  Rows<float> out;

  int group() const { return queries.width / (cache->heads * cache->head_size); }
};

// Some consecutive queries of one sequence and one KV head. Row r is token r / group of the
// sequence's chunk, and query head r % group of the KV head.
struct AttentionTask {
  int first_token, head, first_row, rows;
};

// The running state of up to kTileRows queries.
struct QueryTile {
  int rows;
  int first[kTileRows], end[kTileRows];  // the positions that each row sees
  size_t offsets[kTileRows];             // of each row, in the queries and in the output
  float peaks[kTileRows];                // the greatest score so far
  Vec totals[kTileRows];                 // sums of exp(score - peak), by lane
  float* queries;                        // [head_size, kTileRows], scaled
  float* outputs;                        // [rows, padded head_size], not yet normalised
};

template <class T>
class HeadAttention {
 public:
  static size_t workspace_floats(int head_size) {
    return kTileRows * (kScoreStride + size_t(2) * kTaskTiles * round_up(head_size, kLanes));
  }

  HeadAttention(const AttentionCall& call, const AttentionTask& task, float* workspace)
      : call_(call),
        task_(task),
        cache_(*call.cache),
        table_(call.batch.block_tables[call.batch.slots[task.first_token]]),
        scores_(workspace) {}

  void run() {
    QueryTile tiles[kTaskTiles];
    const int count = ceil_div(task_.rows, kTileRows);
    for (int t = 0; t < count; t++) open(tiles[t], t);
    // Which of the two runs holds a position depends on the query alone.
    sweep({tiles, size_t(count)},
          [&](int row) { return std::pair(0, std::min(call_.sinks, first_of(row))); });
    sweep({tiles, size_t(count)}, [&](int row) { return std::pair(first_of(row), end_of(row)); });
    for (int t = 0; t < count; t++) close(tiles[t]);
  }

  template <class Seen>
  void sweep(std::span<QueryTile> tiles, const Seen& seen) const {
    for (int row = 0; row < task_.rows; row++)
      std::tie(tiles[row / kTileRows].first[row % kTileRows],
               tiles[row / kTileRows].end[row % kTileRows]) = seen(row);
    const int chunk = kChunk / block_size_ * block_size_;
    for (int start = seen(0).first / chunk * chunk; start < seen(task_.rows - 1).second;
         start += chunk) {
      for (QueryTile& tile : tiles) {
        int from = std::max(start, tile.first[0]);
        int to = std::min(start + chunk, tile.end[tile.rows - 1]);
        if (from >= to) continue;
        with_constant<kTileRows>(tile.rows,
                                 [&](auto rows) { attend<rows>(tile, start, from, to); });
      }
    }
  }

 private:
  static constexpr int kLookahead = 4;  // strips or blocks between a prefetch and its load

  // A full tile is a prompt's, which finds its chunk in L2. Others are first to read theirs.
  template <int Height>
  static void prefetch(const T* address) {
    Height == kTileRows ? prefetch_near(address) : prefetch_far(address);
  }

  // A vector's worth of one block's keys.
  struct Strip {
    const T* keys;
    int column;  // in the scores
  };

  int token_of(int row) const { return task_.first_token + (task_.first_row + row) / group_; }
  int end_of(int row) const { return call_.batch.positions[token_of(row)] + 1; }
  int first_of(int row) const { return call_.window ? std::max(0, end_of(row) - call_.window) : 0; }

  void open(QueryTile& tile, int index) const {
    tile.rows = std::min(kTileRows, task_.rows - index * kTileRows);
    tile.queries = scores_ + kTileRows * (kScoreStride + size_t(2) * index * padded_);
    tile.outputs = tile.queries + kTileRows * padded_;
    std::fill_n(tile.outputs, tile.rows * padded_, 0.0f);
    for (int r = 0; r < tile.rows; r++) {
      const int row = index * kTileRows + r;
      const int query_head = task_.head * group_ + (task_.first_row + row) % group_;
      tile.offsets[r] = size_t(token_of(row)) * call_.queries.width + query_head * head_size_;
      tile.peaks[r] = std::numeric_limits<float>::lowest();
      tile.totals[r] = Vec{};
      const float* query = call_.queries.data + tile.offsets[r];
      for (int d = 0; d < head_size_; d++) tile.queries[d * kTileRows + r] = query[d] * call_.scale;
    }
  }

  void close(const QueryTile& tile) const {
    for (int r = 0; r < tile.rows; r++) {
      const float scale = 1 / sum_lanes(tile.totals[r]);
      for (int d = 0; d < head_size_; d += kLanes)
        store_some(call_.out.data + tile.offsets[r] + d,
                   load(tile.outputs + r * padded_ + d) * scale, head_size_ - d);
    }
  }

  // Folds positions [from, to) of the chunk at `start` into the tile.
  template <int Height>
  void attend(QueryTile& tile, int start, int from, int to) const {
    constexpr int kWidth = tile_width(Height);
    Strip strips[kChunk + kLookahead];
    int count = 0;
    for (int block = from / block_size_; block * block_size_ < to; block++)
      for (int i = 0; i < block_size_ && block * block_size_ + i < to; i += kLanes)
        strips[count++] = {cache_.keys<T>(task_.head, table_[block]) + i,
                           block * block_size_ + i - start};
    for (int i = 0; i < kLookahead; i++)  // after the last keys come the first values
      strips[count + i].keys = strips[std::min(i, count - 1)].keys + cache_.page_size() / 2;

    int s = 0, d = 0;
    for (; s + kWidth <= count; s += kWidth) score<Height, kWidth>(tile, strips + s);
    for (; s < count; s++) score<Height, 1>(tile, strips + s);
    for (int r = 0; r < Height; r++) weigh(tile, r, start, from - start, to - start);
    for (; d + kWidth * kLanes <= padded_; d += kWidth * kLanes)
      gather<Height, kWidth>(tile, d, start, from, to);
    for (; d < padded_; d += kLanes) gather<Height, 1>(tile, d, start, from, to);
  }

  // Strips are stored left to right, so each overwrites the lanes that spilled from the last.
  template <int Height, int Width>
  [[gnu::noinline]] void score(const QueryTile& tile, const Strip* strips) const {
    Vec sums[Height][Width] = {};
    const float* queries = tile.queries;
    const size_t size = cache_.page_size() / 2;
    for (size_t at = 0; at < size; at += block_size_, queries += kTileRows) {
      Vec keys[Width];
#pragma GCC unroll 4
      for (int c = 0; c < Width; c++) {
        keys[c] = load(strips[c].keys + at);
        prefetch<Height>(strips[c + kLookahead].keys + at);
      }
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++)
#pragma GCC unroll 4
        for (int c = 0; c < Width; c++) sums[r][c] = fma(splat(queries[r]), keys[c], sums[r][c]);
    }
#pragma GCC unroll 4
    for (int c = 0; c < Width; c++)
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++)
        store(scores_ + r * kScoreStride + strips[c].column, sums[r][c]);
  }

  // Turns one row's scores in columns [from, to) into weights, and rescales what it has so far.
  void weigh(QueryTile& tile, int r, int start, int from, int to) const {
    float* scores = scores_ + r * kScoreStride;
    const int begin = from / kLanes * kLanes, end = round_up(to, kLanes);
    std::fill(scores + begin, scores + std::clamp(tile.first[r] - start, from, to), -kInfinity);
    std::fill(scores + std::clamp(tile.end[r] - start, from, to), scores + end, -kInfinity);

    Vec peaks = splat(tile.peaks[r]);
    for (int j = begin; j < end; j += kLanes) peaks = max(load(scores + j), peaks);
    if (any_greater(peaks, splat(tile.peaks[r]))) {
      const float peak = max_lane(peaks), shrink = exp(tile.peaks[r] - peak);
      float* outputs = tile.outputs + r * padded_;
      for (int d = 0; d < padded_; d += kLanes) store(outputs + d, load(outputs + d) * shrink);
      tile.totals[r] *= shrink;
      tile.peaks[r] = peak;
    }
    const Vec peak = splat(tile.peaks[r]);
    Vec total = tile.totals[r];
    for (int j = begin; j < end; j += kLanes) {
      Vec weights = exp(load(scores + j) - peak);
      store(scores + j, weights);
      total += weights;
    }
    tile.totals[r] = total;
  }

  // What will be read soon after this block's values: more values, or the next chunk's keys.
  const T* read_after(int block, int to) const {
    const int later = std::min(block + kLookahead, last_block_);
    return later * block_size_ < to ? cache_.values<T>(task_.head, table_[later])
                                    : cache_.keys<T>(task_.head, table_[later]);
  }

  // Adds the weighted values of positions [from, to) to the outputs from element `d` on.
  template <int Height, int Width>
  [[gnu::noinline]] void gather(QueryTile& tile, int d, int start, int from, int to) const {
    Vec sums[Height][Width];
    float* outputs = tile.outputs + d;
#pragma GCC unroll 24
    for (int i = 0; i < Height * Width; i++)
      sums[i / Width][i % Width] = load(outputs + i / Width * padded_ + i % Width * kLanes);
    const float* weights = scores_ + (from - start);
    for (int block = from / block_size_, position = from; position < to; block++) {
      const T* page = cache_.values<T>(task_.head, table_[block]);
      const T* values = page + (position - block * block_size_) * head_size_ + d;
      const ptrdiff_t lead = read_after(block, to) - page;
      for (int stop = std::min(to, (block + 1) * block_size_); position < stop; position++) {
        Vec row[Width];
#pragma GCC unroll 4
        for (int c = 0; c < Width; c++) {
          row[c] = load(values + c * kLanes);
          if (c * kLanes * sizeof(T) % kCacheLine == 0)
            prefetch<Height>(values + c * kLanes + lead);
        }
#pragma GCC unroll 12
        for (int r = 0; r < Height; r++)
#pragma GCC unroll 4
          for (int c = 0; c < Width; c++)
            sums[r][c] = fma(splat(weights[r * kScoreStride]), row[c], sums[r][c]);
        values += head_size_;
        weights++;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Height * Width; i++)
      store(outputs + i / Width * padded_ + i % Width * kLanes, sums[i / Width][i % Width]);
  }

  const AttentionCall& call_;
  const AttentionTask& task_;
  const KVCache& cache_;
  const int32_t* const table_;
  float* const scores_;  // [kTileRows, kScoreStride]
  const int block_size_ = cache_.block_size, head_size_ = cache_.head_size;
  const int padded_ = round_up(head_size_, kLanes), group_ = call_.group();
  const int last_block_ = (end_of(task_.rows - 1) - 1) / block_size_;
};

inline void attend(const AttentionCall& call, ThreadPool& pool, Workspace& workspace) {
  constexpr int kTaskRows = kTaskTiles * kTileRows;
  std::vector<AttentionTask> tasks;
  std::span<const int32_t> starts = call.batch.query_starts;
  for (size_t s = 0; s + 1 < starts.size(); s++) {
    const int rows = (starts[s + 1] - starts[s]) * call.group();
    for (int head = 0; head < call.cache->heads; head++)
      for (int row = 0; row < rows; row += kTaskRows)
        tasks.push_back({starts[s], head, row, std::min(kTaskRows, rows - row)});
  }
  call.cache->with_element([&]<class T>(T) {
    const size_t each = HeadAttention<T>::workspace_floats(call.cache->head_size);
    float* floats = workspace.reserve(each * pool.size());
    pool.run(int(tasks.size()), [&](int task, int thread) {
      HeadAttention<T>(call, tasks[task], floats + thread * each).run();
    });
  });
}

}  // namespace LOCKSTEP_ISA
