// The operations that vector.h lists, for AVX2.
#pragma once

#include <immintrin.h>

#include "vector_types.h"

namespace LOCKSTEP_ISA {

constexpr int kSumRegisters = 12;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a > b)); }
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
inline Vec load(const BFloat* from) {
  return Vec(Bits(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
}
inline Shorts load_shorts(const int8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}
inline Ints load_ints(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
}
inline Shorts look_up(const uint8_t* table, Shorts bytes) {
  const __m256i entries = _mm256_broadcastsi128_si256(load_as<__m128i>(table));
  return Shorts(_mm256_shuffle_epi8(entries, __m256i(bytes)));
}

using ByteSums = Shorts;
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return Shorts(_mm256_add_epi16(__m256i(sums), _mm256_maddubs_epi16(__m256i(a), __m256i(b))));
}

}  // namespace LOCKSTEP_ISA
