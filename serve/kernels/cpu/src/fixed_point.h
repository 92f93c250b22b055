// Floats as 16-bit integers, which most x86 processors multiply twice as fast.
//
// Each side is scaled by its length over a run rather than by its largest element. By the
// Cauchy-Schwarz inequality a run's dot product then fits 32 bits, and typical elements keep about
// 13 significant bits, where float16 has 11.
#pragma once

#include "tile.h"

namespace LOCKSTEP_ISA {

// Rounding adds less than 3 to a length, and the product of the two stays below 2^31.
constexpr float kInputLength = 32760, kWeightLength = 65520;

inline float squared_length(const float* x, int count = kRun) {
  Vec squares{};
  for (int k = 0; k < count; k += kLanes) {
    const Vec some = load_some(x + k, count - k);
    squares = fma(some, some, squares);
  }
  return sum_lanes(squares);
}

// If any of `x` is not finite, neither is its scale.
inline float scale_by_length(const float* x, int count) {
  return std::max(std::sqrt(squared_length(x, count)), 1e-15f) * (1 / kInputLength);
}

// Rounds a key or a query into pairs of codes that lie `stride` pairs apart.
template <class Code>
void round_pairs(const float* x, int count, float scale, Code* codes, int stride) {
  for (int start = 0; start < count; start += kRun) {
    Code some[kRun] = {};
    const int length = std::min(kRun, count - start);
    round_scaled(x + start, length, 1 / scale, some);
    for (int k = 0; k < length; k += 2)
      std::memcpy(codes + (start + k) * stride, some + k, sizeof(Code[2]));
  }
}

}  // namespace LOCKSTEP_ISA
