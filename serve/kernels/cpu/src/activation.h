// The nonlinearities, as activation.py defines them.
#pragma once

#include "elementary.h"

namespace LOCKSTEP_ISA {

enum class Function { kIdentity, kSilu, kGeluTanh, kRelu2, kClampedSilu, kGelu };

// Replaces x by the y whose sigmoid is the normal distribution's share below x. The polynomial is a
// minimax fit, with which GELU is right within 1e-6.
template <int Count>
[[gnu::always_inline]] inline void normal_log_odds(Vec (&x)[Count]) {
  unrolled<Count>([&](int i) {
    const Vec square = min(splat(30.0f), x[i] * x[i]);  // beyond it the share is 0 or 1
    Vec series = splat(-1.17453918e-7f);
#pragma GCC unroll 5
    for (float term : {5.74115134e-6f, -9.6238136e-5f, -1.07156097e-4f, 0.0727136438f, 1.59575669f})
      series = fma(series, square, splat(term));
    x[i] *= series;
  });
}

struct Activation {
  Function function;
  bool gated;
  float alpha, limit;

  // up = f(x) * up, and x is spent. The bounds come first in min and max, which so pass NaN on.
  template <int Count>
  [[gnu::always_inline]] void apply(Vec (&x)[Count], Vec (&up)[Count]) const {
    if (function == Function::kClampedSilu) {
      unrolled<Count>([&](int i) {
        x[i] = min(splat(limit), x[i]);
        up[i] = max(splat(-limit), min(splat(limit), up[i])) + 1.0f;
      });
    }
    unrolled<Count>([&](int i) { up[i] *= x[i]; });
    if (function == Function::kRelu2)
      return unrolled<Count>([&](int i) { up[i] *= max(Vec{}, x[i]); });
    // The others are x times a sigmoid, since 1 + tanh(y) = 2 sigmoid(2y).
    constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;  // 2 sqrt(2 / pi)
    if (function == Function::kGeluTanh)
      unrolled<Count>([&](int i) { x[i] *= fma(x[i] * x[i], splat(kCubic), splat(kLinear)); });
    if (function == Function::kClampedSilu) unrolled<Count>([&](int i) { x[i] *= alpha; });
    if (function == Function::kGelu) normal_log_odds(x);
    sigmoid_each(x);
    unrolled<Count>([&](int i) { up[i] *= x[i]; });
  }

  // x = f(x)
  template <int Count>
  [[gnu::always_inline]] void apply(Vec (&x)[Count]) const {
    Vec result[Count];
    unrolled<Count>([&](int i) { result[i] = splat(1.0f); });
    apply(x, result);
    unrolled<Count>([&](int i) { x[i] = result[i]; });
  }
};

// x = cap * tanh(x / cap)
inline void soft_cap(float* x, float cap, int width) {
  for (int i = 0; i < width; i += kLanes) {
    Vec some[] = {load_some(x + i, width - i) * (2 / cap)};
    sigmoid_each(some);
    store_some(x + i, fma(some[0], splat(2 * cap), splat(-cap)), width - i);
  }
}

}  // namespace LOCKSTEP_ISA
