// Kernels that treat each row on its own: scaled sums, products and norms.
#pragma once

#include "elementary.h"

namespace LOCKSTEP_ISA {

// to += scale * x
inline void add_scaled(float* to, const float* x, float scale, int width) {
  for (int i = 0; i < width; i += kLanes) {
    int left = width - i;
    store_some(to + i, fma(load_some(x + i, left), splat(scale), load_some(to + i, left)), left);
  }
}

// out = scale * x. `out` may be `x`.
inline void scale_row(const float* x, float scale, int width, float* out) {
  for (int i = 0; i < width; i += kLanes)
    store_some(out + i, load_some(x + i, width - i) * scale, width - i);
}

// x *= by
inline void multiply_row(float* x, const float* by, int width) {
  for (int i = 0; i < width; i += kLanes)
    store_some(x + i, load_some(x + i, width - i) * load_some(by + i, width - i), width - i);
}

// `out` may be `x`.
inline void multiply_by_silu(const float* x, const float* gate, int width, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    int left = width - i;
    store_some(out + i, load_some(x + i, left) * silu(load_some(gate + i, left)), left);
  }
}

inline float sum_squares(const float* x, int width) {
  Vec squares{};
  for (int i = 0; i < width; i += kLanes) {
    Vec v = load_some(x + i, width - i);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares);
}

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, float epsilon, int width, float* out) {
  const float scale = 1 / std::sqrt(sum_squares(x, width) / float(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    int left = width - i;
    store_some(out + i, load_some(x + i, left) * scale * load_some(weight + i, left), left);
  }
}

inline void layer_norm_of_sum(const float* x, const float* update, const float* weight,
                              const float* bias, float epsilon, int width, float* out) {
  Vec sums{}, squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load_some(x + i, width - i) + load_some(update + i, width - i);
    store_some(out + i, v, width - i);
    sums += v;
  }
  const float mean = sum_lanes(sums) / float(width);
  for (int i = 0; i < width; i += kLanes) {
    const Vec v = load_some(out + i, width - i, mean) - mean;
    squares = fma(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / float(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int left = width - i;
    const Vec v = (load_some(out + i, left) - mean) * scale;
    store_some(out + i, fma(v, load_some(weight + i, left), load_some(bias + i, left)), left);
  }
}

}  // namespace LOCKSTEP_ISA
