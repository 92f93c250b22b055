// NumPy arrays as kernel arguments, checked so that a mistake in Python raises an error there.
// Shapes are checked when a kernel is called; indices each time it runs, replays included.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "kv_cache.h"

namespace LOCKSTEP_ISA {

namespace nb = nanobind;

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

using Input = Array<const float, 2>;
using Output = Array<float, 2>;
using Bytes = Array<const uint8_t, 2>;
using Floats = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;
using IndexRows = Array<const int32_t, 2>;

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

// kAny accepts a dimension of any size.
constexpr int kAny = -1;

template <class T>
Rows<T> rows_of(const Array<T, 2>& array, int count = kAny, int width = kAny) {
  Rows<T> rows{array.data(), int(array.shape(0)), int(array.shape(1))};
  require((count == kAny || rows.count == count) && (width == kAny || rows.width == width),
          "a matrix has the wrong shape");
  return rows;
}

template <class T>
std::span<T> span_of(const Array<T, 1>& array, int size = kAny) {
  require(size == kAny || int(array.size()) == size, "a vector has the wrong length");
  return {array.data(), array.size()};
}

inline void check_indices(std::span<const int32_t> indices, int limit, const char* what) {
  for (int32_t index : indices)
    if (index < 0 || index >= limit) throw std::out_of_range(what);
}

inline Batch batch_of(int tokens, const Indices& positions, const Indices& slots,
                      const Indices& query_starts, const IndexRows& block_tables) {
  return {span_of(positions, tokens), span_of(slots, tokens), span_of(query_starts),
          rows_of(block_tables)};
}

inline void check_runs(std::span<const int32_t> starts, int tokens) {
  require(!starts.empty() && starts.front() == 0 && starts.back() == tokens &&
              std::is_sorted(starts.begin(), starts.end()),
          "query_starts does not divide the tokens");
}

inline void check_batch(const Batch& batch, const KVCache& cache) {
  std::span<const int32_t> starts = batch.query_starts;
  check_runs(starts, int(batch.slots.size()));
  check_indices(batch.slots, batch.block_tables.count, "a slot has no block table");
  check_indices(batch.positions, batch.block_tables.width * cache.block_size,
                "a position is beyond its block table");
  for (size_t s = 0; s + 1 < starts.size(); s++) {
    if (starts[s] == starts[s + 1]) continue;
    const int first = starts[s], last = starts[s + 1] - 1;
    for (int t = first; t < last; t++)
      require(
          batch.slots[t + 1] == batch.slots[t] && batch.positions[t + 1] == batch.positions[t] + 1,
          "a sequence's tokens are not consecutive");
    const size_t used = batch.positions[last] / cache.block_size + 1;
    check_indices({batch.block_tables[batch.slots[first]], used}, cache.blocks,
                  "a block is outside the cache");
  }
}

}  // namespace LOCKSTEP_ISA
