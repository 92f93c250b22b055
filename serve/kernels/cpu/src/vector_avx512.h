// The operations that vector.h lists, for AVX-512 with and without VNNI.
#pragma once

#include <immintrin.h>

#include "vector_types.h"

namespace LOCKSTEP_ISA {

constexpr int kSumRegisters = 24;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
// Unmasked conversions set off a false warning in GCC 12's own header.
inline Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from)); }
inline Vec load(const BFloat* from) {
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, load_as<__m256i>(from))) << 16);
}
inline Shorts load_shorts(const int8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
}
inline Ints load_ints(const int8_t* from) {
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load_as<__m128i>(from)));
}
inline Shorts look_up(const uint8_t* table, Shorts bytes) {
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(table));
  return Shorts(_mm512_shuffle_epi8(entries, __m512i(bytes)));
}

#if defined(__AVX512VNNI__)
using ByteSums = Ints;
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
using ByteSums = Shorts;
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(a), __m512i(b))));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return Shorts(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(a), __m512i(b))));
}
#endif

}  // namespace LOCKSTEP_ISA
