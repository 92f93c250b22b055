// Causal attention over the paged cache, for any mix of prompts and single tokens.
//
// A query attends to each chunk on its own, and absorbs the results in order: the chunks of its
// pinned tokens, then of its window. Chunks lie at fixed positions, so the answer is the same
// whether one thread walks through them or, for want of other work, several share them.
#pragma once

#include "chunk_attention.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

struct AttentionCall {
  Rows<const float> queries;  // [tokens, heads * head_size]
  const KVCache* cache;
  Batch batch;
  float scale;
  int window;  // 0 for none
  int pinned;
  Rows<float> out;

  int group() const { return queries.width / (cache->heads * cache->head_size); }
};

// Consecutive queries of one sequence and one KV head, which share each chunk while it is in
// cache. They are counted through a token's query heads, and then through the tokens.
class QuerySet {
 public:
  static constexpr int kMaxRows = 8 * kQueryRows;
  const int rows;

  QuerySet(const AttentionCall& call, int first_token, int head, int first_row, int rows)
      : rows(rows), call_(call), first_token_(first_token), head_(head), first_row_(first_row) {}

  int chunks() const { return pinned_chunks_ + (end_of(rows - 1) - 1) / length_ - skipped_ + 1; }

  Chunk chunk(int index) const {
    const int block_size = call_.cache->block_size;
    const int32_t* table = call_.batch.block_tables[call_.batch.slots[first_token_]];
    const size_t blocks = ceil_div(seen(rows - 1, index).to, block_size);
    return {head_, {table + start_of(index) / block_size, blocks}};
  }

  Interval seen(int row, int index) const {
    auto within = [&](int position) { return std::clamp(position - start_of(index), 0, length_); };
    if (index < pinned_chunks_) return {0, within(pinned_of(row))};
    return {within(window_of(row)), within(end_of(row))};
  }

  // `operands` has room for whole tiles of rows that are `width` long.
  template <class T>
  void read_queries(QueryTile<T>* tiles, typename Arithmetic<T>::Operand* operands,
                    int width) const {
    for (int row = 0; row < rows; row++) {
      QueryTile<T>& tile = tiles[row / kQueryRows];
      const int r = row % kQueryRows;
      tile.operands = operands + (row - r) * width;
      tile.scales[r] =
          Arithmetic<T>::write_query(call_.queries.data + offset_of(row), call_.cache->head_size,
                                     call_.scale / kLn2, tile.operands + r * Arithmetic<T>::kStep);
    }
  }

  void write_outputs(Partial partials) const {
    const int size = call_.cache->head_size;
    for (int row = 0; row < rows; row++) {
      float* out = call_.out.data + offset_of(row);
      const float scale = 1 / partials[row].total();
      for (int d = 0; d < size; d += kLanes)
        store_some(out + d, load(partials[row].data + d) * scale, size - d);
    }
  }

 private:
  int token_of(int row) const { return first_token_ + (first_row_ + row) / group_; }
  int end_of(int row) const { return call_.batch.positions[token_of(row)] + 1; }
  int window_of(int row) const {
    return call_.window ? std::max(0, end_of(row) - call_.window) : 0;
  }
  int pinned_of(int row) const { return std::min(call_.pinned, window_of(row)); }

  int start_of(int index) const {
    return (index < pinned_chunks_ ? index : index - pinned_chunks_ + skipped_) * length_;
  }

  size_t offset_of(int row) const {
    const int query_head = head_ * group_ + (first_row_ + row) % group_;
    return size_t(token_of(row)) * call_.queries.width + query_head * call_.cache->head_size;
  }

  const AttentionCall& call_;
  const int first_token_, head_, first_row_;
  const int group_ = call_.group();
  const int length_ = kChunk / call_.cache->block_size * call_.cache->block_size;  // of a chunk
  const int pinned_chunks_ = ceil_div(pinned_of(rows - 1), length_);
  const int skipped_ = window_of(0) / length_;  // chunks before the window
};

class Attention {
 public:
  explicit Attention(ThreadPool& pool) : pool_(pool) {}

  void run(const AttentionCall& call) {
    const size_t shared_rows = plan(call);
    const int size = call.cache->head_size;
    const size_t row_floats = Partial::floats(size);
    const size_t each =
        2 * QuerySet::kMaxRows * row_floats + ChunkAttention<float>::workspace_floats(size);
    float* floats = workspace_.reserve(each * pool_.size() + shared_rows * row_floats);
    const Partial shared{floats + each * pool_.size(), round_up(size, kLanes)};

    call.cache->with_element([&]<class T>(T) {
      pool_.run(int(tasks_.size()), [&](int index, int thread) {
        const Task& task = tasks_[index];
        const Partial own{floats + thread * each, shared.width};
        attend<T>(*call.cache, task, task.whole() ? own : shared[task.shared_row],
                  own[QuerySet::kMaxRows].data);
        if (task.whole()) task.set->write_outputs(own);
      });
    });
    if (shared_rows) join(shared);
  }

 private:
  // With fewer sets than this for each thread, some threads would idle, so each chunk is a task.
  static constexpr size_t kSetsPerThread = 4;

  // All the chunks of a set, or one.
  struct Task {
    const QuerySet* set;
    int first_chunk, chunks;
    size_t shared_row;  // where one chunk's results go

    bool whole() const { return chunks == set->chunks(); }
  };

  // Returns how many results will wait to be joined.
  size_t plan(const AttentionCall& call) {
    sets_.clear();
    tasks_.clear();
    std::span<const int32_t> starts = call.batch.query_starts;
    for (size_t s = 0; s + 1 < starts.size(); s++) {
      const int rows = (starts[s + 1] - starts[s]) * call.group();
      for (int head = 0; head < call.cache->heads; head++)
        for (int row = 0; row < rows; row += QuerySet::kMaxRows)
          sets_.emplace_back(call, starts[s], head, row, std::min(QuerySet::kMaxRows, rows - row));
    }
    const bool scarce = pool_.size() > 1 && sets_.size() < kSetsPerThread * pool_.size();
    size_t shared_rows = 0;
    for (const QuerySet& set : sets_) {
      if (const int chunks = set.chunks(); scarce && chunks > 1 && set.rows <= 2 * kQueryRows)
        for (int chunk = 0; chunk < chunks; chunk++, shared_rows += set.rows)
          tasks_.push_back({&set, chunk, 1, shared_rows});
      else
        tasks_.push_back({&set, 0, chunks, 0});
    }
    return shared_rows;
  }

  template <class T>
  void attend(const KVCache& cache, const Task& task, Partial partials, float* workspace) const {
    const QuerySet& set = *task.set;
    QueryTile<T> queries[QuerySet::kMaxRows / kQueryRows];
    set.read_queries(queries, reinterpret_cast<typename Arithmetic<T>::Operand*>(workspace),
                     partials.width);
    workspace += QuerySet::kMaxRows * partials.width;
    for (int row = 0; row < set.rows; row++) partials[row].clear();

    for (int index = task.first_chunk; index < task.first_chunk + task.chunks; index++) {
      ChunkAttention<T> chunk(cache, set.chunk(index), chunk_after(set, index), workspace);
      for (int row = 0; row < set.rows; row += kQueryRows) {
        const int height = std::min(kQueryRows, set.rows - row);
        Interval seen[kQueryRows] = {};
        for (int r = 0; r < height; r++) seen[r] = set.seen(row + r, index);
        if (seen[0].from == seen[height - 1].to) continue;
        with_constant<kQueryRows>(height, [&](auto rows) {
          chunk.template attend<rows>(queries[row / kQueryRows], seen, partials[row]);
        });
      }
    }
  }

  Chunk chunk_after(const QuerySet& set, int index) const {
    if (index + 1 < set.chunks()) return set.chunk(index + 1);
    return &set == &sets_.back() ? set.chunk(index) : (&set + 1)->chunk(0);
  }

  // Absorbs the later chunks of each divided set into its first.
  void join(Partial shared) {
    pool_.for_rows(int(tasks_.size()), shared.width, [&](int index) {
      const Task& task = tasks_[index];
      if (task.whole() || task.first_chunk > 0) return;
      const Partial partials = shared[task.shared_row];
      const int rows = task.set->rows, count = rows * task.set->chunks();
      for (int i = rows; i < count; i++) partials[i % rows].absorb(partials[i]);
      task.set->write_outputs(partials);
    });
  }

  ThreadPool& pool_;
  Workspace workspace_;
  std::vector<QuerySet> sets_;
  std::vector<Task> tasks_;
};

}  // namespace LOCKSTEP_ISA
