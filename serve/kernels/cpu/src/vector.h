// The vector type that every kernel is written over, and the few operations on it that differ
// between instruction sets. The build compiles the whole extension once for each set, in a
// namespace of its own, and forbids the compiler to fuse a multiply and an add by itself: results
// must not depend on how a template happened to be inlined.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace LOCKSTEP_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(LOCKSTEP_ZEN5)
constexpr bool kZen5 = true;
#else
constexpr bool kZen5 = false;
#endif

// How many vectors of running sums a tile may hold, leaving registers for its operands.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSumRegisters = 24;
#else
constexpr int kSumRegisters = 12;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

template <class Int>
constexpr Int ceil_div(Int a, std::type_identity_t<Int> b) {
  return (a + b - 1) / b;
}

template <class Int>
constexpr Int round_up(Int a, std::type_identity_t<Int> b) {
  return ceil_div(a, b) * b;
}

// Calls `body` with `n`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
void with_constant(int n, Body&& body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body(std::integral_constant<int, Most>{});
}

// Calls `body(i)` for each i below Count, unrolled.
template <int Count, class Body>
[[gnu::always_inline]] inline void unrolled(Body body) {
#pragma GCC unroll 24
  for (int i = 0; i < Count; i++) body(i);
}

inline Vec splat(float value) { return value - Vec{}; }

template <class T>
T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Vec load(const float* from) { return load_as<Vec>(from); }

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// Loads at most `count` lanes, for the ragged end of a row.
inline Vec load_some(const float* from, int count, float rest = 0) {
  if (count >= kLanes) return load(from);
  Vec v = splat(rest);
  for (int i = 0; i < count; i++) v[i] = from[i];
  return v;
}

[[gnu::cold, gnu::noinline]] inline void store_few(float* to, Vec v, int count) {
  for (int i = 0; i < count; i++) to[i] = v[i];
}

inline void store_some(float* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  store_few(to, v, count);
}

constexpr size_t kCacheLine = 64;

// Into L2, for what is in main memory; and into L1, for what is in L2.
[[gnu::always_inline]] inline void prefetch_far(const void* address, size_t bytes = 1) {
#pragma GCC unroll 32
  for (size_t line = 0; line < bytes; line += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(address) + line, 0, 2);
}
inline void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }

// For what is read once. On Zen 5 it then passes through without evicting the interpreter's memory.
// The same hint slows Zen 4 by a tenth.
[[gnu::always_inline]] inline void prefetch_once(const void* address) {
  __builtin_prefetch(address, 0, kZen5 ? 0 : 2);
}

inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }

// Pins a step to its place. The compiler would otherwise regroup long sums and spill their terms,
// separate chains that were interleaved, and gather prefetches into bursts.
template <class V>
V in_order(V sum) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(sum));
#endif
  return sum;
}

// add_dot_shorts and add_dot_bytes multiply element by element, and add each product to the sum
// that lies over it. Bytes are unsigned in `a` and signed in `b`. Without VNNI their sums have 16
// bits, and `a` must be below 128.

#if defined(__AVX512VNNI__)
using ByteSums = Ints;
#else
using ByteSums = Shorts;
#endif

#if defined(__AVX512F__)

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline bool any_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
// The unmasked conversion sets off a false warning in GCC 12's own header.
inline Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from)); }
inline Shorts load_shorts(const int8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load_as<__m256i>(from)));
}
#if defined(__AVX512VNNI__)
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
#else
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm512_add_epi32(__m512i(sums), _mm512_madd_epi16(__m512i(a), __m512i(b))));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return sums + Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
#endif

#elif defined(__AVX2__)

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a > b)); }
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
inline Shorts load_shorts(const int8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}
inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  return Ints(_mm256_add_epi32(__m256i(sums), _mm256_madd_epi16(__m256i(a), __m256i(b))));
}
inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return sums + Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}

#else

inline bool any_greater(Vec a, Vec b) {
  Ints greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

inline Shorts load_shorts(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(load_as<Bytes>(from), Shorts);
}

inline Ints add_dot_shorts(Ints sums, Shorts a, Shorts b) {
  const Ints even = (Ints(a) << 16 >> 16) * (Ints(b) << 16 >> 16);
  return Ints(Bits(sums) + Bits(even) + Bits((Ints(a) >> 16) * (Ints(b) >> 16)));
}

inline ByteSums add_dot_bytes(ByteSums sums, Shorts a, Shorts b) {
  return sums + ((a & 0xff) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
}

#if defined(__aarch64__)
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load(const Half* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from))));
}
#else
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec load(const Half* from) {
  using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
  Ints bits = __builtin_convertvector(load_as<Halves>(from), Ints), size = bits & 0x7fff;
  Vec normal = Vec((size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23));
  Vec subnormal = __builtin_convertvector(size, Vec) * 0x1p-24f;
  return Vec(Bits(size < 0x400 ? subnormal : normal) | Bits(bits & 0x8000) << 16);
}
#endif

#endif

inline Shorts load_shorts(const int16_t* from) { return load_as<Shorts>(from); }

// Four bytes of codes, in every lane.
inline Shorts splat_word(const void* word) { return Shorts(load_as<int32_t>(word) - Ints{}); }

// Folds the lanes into one value, always in the same order.
template <class V, class Combine>
float reduce(V v, Combine combine) {
  if constexpr (sizeof v == 4 * sizeof(float)) {
    v = combine(v, V{v[2], v[3], v[0], v[1]});
    return combine(v, V{v[1], v[0], v[3], v[2]})[0];
  } else {
    typedef float Part __attribute__((vector_size(sizeof(V) / 2)));
    Part parts[2];
    std::memcpy(parts, &v, sizeof v);
    return reduce(combine(parts[0], parts[1]), combine);
  }
}

inline float sum_lanes(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

inline float max_lane(Vec v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

inline Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; i++) numbers[i] = i;
  return numbers;
}

}  // namespace LOCKSTEP_ISA
