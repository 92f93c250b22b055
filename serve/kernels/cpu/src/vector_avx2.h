// The operations that vector.h lists, for AVX2.
#pragma once

#include <immintrin.h>

#include "vector_types.h"

namespace LOCKSTEP_ISA {

constexpr int kSumRegisters = 12;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a > b)); }
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
inline Shorts load_shorts(const int8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}

using ByteSums = Shorts;
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return sums + Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

}  // namespace LOCKSTEP_ISA
