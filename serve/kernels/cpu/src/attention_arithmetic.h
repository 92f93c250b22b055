// How attention multiplies with each kind of cache: floats one by one, and integers in pairs.
//
// An operand is an element of a query, or a position's weight. A tile of queries is laid out as
// [head_size / kStep, kQueryRows, kStep] operands.
#pragma once

#include "kv_cache.h"

namespace LOCKSTEP_ISA {

constexpr int kQueryRows = kSumRegisters / 2;  // in a tile

template <class T>
struct Arithmetic {
  using Operand = float;
  using Sums = Vec;
  static constexpr int kStep = 1;  // elements in a lane

  static Sums add(Sums sums, const Operand* operand, const T* elements) {
    return fma(splat(*operand), load(elements), sums);
  }

  // Returns the factor that the query's scores still lack.
  static float write_query(const float* query, int size, float scale, Operand* column) {
    for (int d = 0; d < size; d++) column[d * kQueryRows] = query[d] * scale;
    return 1;
  }
};

template <std::integral T>
struct Arithmetic<T> {
  using Operand = int16_t;
  using Sums = Ints;
  static constexpr int kStep = 2;

  static Sums add(Sums sums, const Operand* operands, const T* elements) {
    return in_order(add_dot_shorts(sums, load_shorts(elements), splat_word(operands)));
  }

  static float write_query(const float* query, int size, float scale, Operand* column) {
    const float own = scale_by_length(query, size);
    round_pairs(query, size, own, column, kQueryRows);
    return own * scale;
  }
};

template <class T>
struct QueryTile {
  typename Arithmetic<T>::Operand* operands;
  float scales[kQueryRows];
};

// A tile of query heads, and if values are latents, a tile of their tails.
template <class T>
struct Queries {
  QueryTile<T> of_keys, of_latents;
};

}  // namespace LOCKSTEP_ISA
