// Weights at the checkpoint's precision, widened in registers. An output is one chain of
// multiply-adds over its inputs, first to last.
#pragma once

#include "tile.h"

namespace LOCKSTEP_ISA {

template <class T>
struct FloatRun {
  using Element = T;

  struct Inputs {
    float values[kRun];

    void measure(const float*) {}
    void write(const float* x) { std::memcpy(values, x, sizeof values); }
  };

  T weights[kRun][kPanelWidth];

  void write(int column, const T* from, int count, Half /* no scale */) {
    for (int k = 0; k < count; k++) weights[k][place(column)] = from[k];
  }

  float read(int column, int k) const { return widen(weights[k][place(column)]); }

  template <int Height, int Panels, bool Sparse>
  [[gnu::noinline]] static void multiply(const Tile<FloatRun, Sparse>& tile) {
    Vec sums[Panels][Height][2];
#pragma GCC unroll 24
    for (int i = 0; i < Panels * Height * 2; i++)
      sums[i / 2 / Height][i / 2 % Height][i % 2] =
          tile.resume ? load(tile.sums + i * kLanes) : Vec{};

    for (int run = 0; run < tile.runs; run++) {
      const Inputs* x = tile.x + run * Height;
#pragma GCC unroll 1
      for (int k = 0; k < kRun; k += kSpan) {
#pragma GCC unroll 64
        for (int i = 0; i < kSpan * Panels; i++) {
          const int step = i / Panels, p = i % Panels;
          const T* row = tile.run_of(p, run).weights[k + step];
          for (int line = kStreams * step / kSpan; line < kStreams * (step + 1) / kSpan; line++)
            tile.ahead.template fetch<Panels>(run, p, line, k / kSpan * kStreams);
          Vec first, second;
          load_row(row, first, second);
#pragma GCC unroll 12
          for (int r = 0; r < Height; r++) {
            const Vec input = splat(x[r].values[k + step]);
            sums[p][r][0] = fma(input, first, sums[p][r][0]);
            sums[p][r][1] = fma(input, second, sums[p][r][1]);
          }
        }
      }
    }

#pragma GCC unroll 24
    for (int i = 0; i < Panels * Height * 2; i++)
      store(tile.sums + i * kLanes, sums[i / 2 / Height][i / 2 % Height][i % 2]);
  }

 private:
  static constexpr int kSpan = kStreams * kCacheLine / sizeof(T[kPanelWidth]);  // in inputs

  // bfloat16 pairs the two vectors within 32-bit words, so one load, a shift and a mask widen both.
  static constexpr int place(int column) {
    return std::is_same_v<T, BFloat> ? column % kLanes * 2 + column / kLanes : column;
  }

  static void load_row(const T* from, Vec& first, Vec& second) {
    if constexpr (std::is_same_v<T, BFloat>) {
      const Bits pairs = load_as<Bits>(from);
      first = Vec(pairs << 16);
      second = Vec(pairs & 0xffff0000);
    } else {
      first = load(from);
      second = load(from + kLanes);
    }
  }
};

}  // namespace LOCKSTEP_ISA
