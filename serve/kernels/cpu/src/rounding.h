// Rounds rows of float weights to integers, as they load.
#pragma once

#include "fixed_point.h"

namespace LOCKSTEP_ISA {

// The run that begins at `start` of a row's `count` weights, filled up with zeros.
template <class T>
[[gnu::always_inline]] inline void widen_run(const T* weights, int start, int count,
                                             float (&run)[kRun]) {
  if (count - start >= kRun)
    return unrolled<kRun / kLanes>(
        [&](int i) { store(run + i * kLanes, load(weights + start + i * kLanes)); });
  for (int k = 0; k < kRun; k++) run[k] = start + k < count ? widen(weights[start + k]) : 0;
}

template <class Code>
[[gnu::always_inline]] inline void store_run(const Code (&run)[kRun], int start, int count,
                                             Code* codes) {
  count - start >= kRun ? std::copy_n(run, kRun, codes + start)
                        : std::copy_n(run, count - start, codes + start);
}

// Into fixed point. One scale serves a whole output, so that it takes no bandwidth. It is a power
// of two, so only weights far smaller than their neighbours lose a bit of bfloat16's eight.
template <class T>
float fix_weights(const T* weights, int count, int16_t* codes) {
  float run[kRun], longest = 1e-30f;
  Ints peaks{};  // as bits, so that NaN is the greatest
  for (int start = 0; start < count; start += kRun) {
    widen_run(weights, start, count, run);
    for (int k = 0; k < kRun; k += kLanes) {
      const Ints sizes = Ints(load(run + k)) & INT32_MAX;
      peaks = sizes > peaks ? sizes : peaks;
    }
    longest = std::max(longest, squared_length(run));
  }
  store(run, Vec(peaks));
  const float peak = greatest_magnitude(run, kLanes);
  const float least = std::max(peak / INT16_MAX, std::sqrt(longest) / kWeightLength);
  if (!std::isfinite(least)) {
    std::fill_n(codes, count, 0);
    return least;
  }
  const float scale = std::ldexp(2.0f, std::ilogb(least));
  for (int start = 0; start < count; start += kRun) {
    int16_t rounded[kRun];
    widen_run(weights, start, count, run);
    round_scaled(run, kRun, 1 / scale, rounded);
    store_run(rounded, start, count, codes);
  }
  return scale;
}

// As `quantize` in quantization.py does, to the same codes and scales.
template <class T>
void quantize_weights(const T* weights, int count, int bits, int8_t* codes, Half* scales) {
  float run[kRun];
  // In one loop, each run would wait for its own scale.
  for (int start = 0; start < count; start += kRun) {
    widen_run(weights, start, count, run);
    // With the sign as the lowest bit, the greatest has the greatest magnitude, and is negative if
    // it can be.
    uint32_t greatest = 0;
    for (float weight : run)
      greatest = std::max(greatest, std::rotl(std::bit_cast<uint32_t>(weight), 1));
    const float peak = std::bit_cast<float>(std::rotr(greatest, 1));
    narrow(bits == 8 ? std::abs(peak) / 127 : peak / -8, scales[start / kRun]);
  }
  const float highest = bits == 8 ? 127 : 7, lowest = bits == 8 ? -127 : -8;
  for (int start = 0; start < count; start += kRun) {
    int8_t rounded[kRun];
    const float scale = widen(scales[start / kRun]), inverse = scale ? 1 / scale : 0;
    widen_run(weights, start, count, run);
    for (int k = 0; k < kRun; k += kLanes)
      store(run + k, min(max(load(run + k) * inverse, splat(lowest)), splat(highest)));
    round_scaled(run, kRun, 1, rounded);
    store_run(rounded, start, count, codes);
  }
}

}  // namespace LOCKSTEP_ISA
