// exp, log and rounding, written here so that results do not vary with the system's libm.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "vector.h"

namespace LOCKSTEP_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLn2 = 0.693147180559945f;

// Within a few ulps for x up to 88. Exactly 1 at 0, and exactly 0 below -69, which keeps slow
// denormal numbers out of the sums that follow. Each step waits for the last, so several vectors
// take them together.
template <int Count>
[[gnu::always_inline]] inline void exp_each(Vec (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
  Vec power[Count], r[Count], series[Count];
  unrolled<Count>([&](int i) {
    const Vec rounded = fma(x[i], splat(1 / kLn2), splat(kRounder)), n = rounded - kRounder;
    power[i] = Vec(Bits(rounded) << 23);
    r[i] =
        in_order(fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x[i])));  // x - n ln 2
    series[i] = splat(1.0f / 720);
  });
#pragma GCC unroll 6
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    unrolled<Count>([&](int i) { series[i] = in_order(fma(series[i], r[i], splat(term))); });
  unrolled<Count>([&](int i) { x[i] = x[i] < -69.0f ? Vec{} : series[i] * power[i]; });
}

inline Vec exp(Vec x) {
  Vec one[] = {x};
  exp_each(one);
  return one[0];
}

inline float exp(float x) { return exp(splat(x))[0]; }

// log((1 + s) / (1 - s)) for |s| up to 0.18.
inline Vec log_ratio(Vec s) {
  Vec series = splat(2.0f / 9);
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, s * s, splat(term));
  return series * s;
}

// For positive, normal x.
inline Vec log(Vec x) {
  constexpr int32_t kSqrtHalf = 0x3f3504f3;
  Ints exponent = (Ints(x) - kSqrtHalf) >> 23;
  Vec mantissa = Vec(Bits(x) - (Bits(exponent) << 23));  // in [sqrt(1/2), sqrt(2))
  return fma(__builtin_convertvector(exponent, Vec), splat(kLn2),
             log_ratio((mantissa - 1.0f) / (mantissa + 1.0f)));
}

template <int Count>
[[gnu::always_inline]] inline void sigmoid_each(Vec (&x)[Count]) {
  unrolled<Count>([&](int i) { x[i] = min(splat(80.0f), -x[i]); });
  exp_each(x);
  unrolled<Count>([&](int i) { x[i] = 1.0f / (1.0f + x[i]); });
}

// Rounds to the nearest value of the storage type. Half saturates instead of overflowing.
inline void narrow(float value, float& out) { out = value; }

inline void narrow(float value, Half& out) {
  value = std::clamp(value, -65504.0f, 65504.0f);
#if defined(__F16C__)
  out = Half(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT));
#else
  uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000;
  uint32_t bits = std::bit_cast<uint32_t>(std::fabs(value));
  if (std::isnan(value))
    bits = 0x7e00;
  else if (std::fabs(value) < 0x1p-14f)  // subnormal: adding one half rounds to its spacing
    bits = std::bit_cast<uint32_t>(std::fabs(value) + 0.5f) & 0x7ff;
  else
    bits = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  out = Half(sign | bits);
#endif
}

// NaN counts as the greatest of all. This loop and the next work on bits, and so they vectorise.
inline float greatest_magnitude(const float* x, int count, float so_far = 0) {
  int32_t greatest = std::bit_cast<int32_t>(so_far);
  for (int i = 0; i < count; i++)
    greatest = std::max(greatest, std::bit_cast<int32_t>(x[i]) & 0x7fffffff);
  return std::bit_cast<float>(greatest);
}

// Returns the sum of the codes.
template <class Code>
[[gnu::always_inline]] inline int round_scaled(const float* __restrict x, int count, float factor,
                                               Code* __restrict codes, int stride = 1) {
  constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the low bits
  uint32_t sum = 0;
  for (int i = 0; i < count; i++) {
    const uint32_t bits = std::bit_cast<uint32_t>(x[i] * factor + kRounder);
    codes[i * stride] = Code(bits);
    sum += bits;
  }
  return int(sum - count * std::bit_cast<uint32_t>(kRounder));
}

// The scale at which the greatest of `x` is `limit`. If any of `x` is not finite, neither is it.
inline float scale_by_peak(const float* x, int count, float limit) {
  return std::max(greatest_magnitude(x, count), 1e-30f) * (1 / limit);
}

inline float widen(float value) { return value; }
inline float widen(BFloat value) { return std::bit_cast<float>(uint32_t(value) << 16); }
inline float widen(Half value) {
#if defined(__F16C__)
  return _cvtsh_ss(uint16_t(value));
#else
  const Half lanes[kLanes] = {value};
  return load(lanes)[0];
#endif
}

}  // namespace LOCKSTEP_ISA
