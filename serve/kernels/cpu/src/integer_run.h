// Weights multiplied as integers. Each row's activations for a run are rounded on their own, and
// their dot product with the codes is exact. An output is one chain of multiply-adds over those dot
// products, first to last.
#pragma once

#include "integer_codes.h"

namespace LOCKSTEP_ISA {

struct GroupScales {
  Half values[kPanelWidth];

  void write(int column, Half scale) { values[column] = scale; }
  float read(int column) const { return widen(values[column]); }
  Vec vector(int half) const { return load(values + half * kLanes); }
};

struct NoScales {
  void write(int, Half) {}
  float read(int) const { return 1; }
  Vec vector(int) const { return splat(1); }
};

template <class Codes, class Scales = GroupScales>
struct IntegerRun {
  using Element = typename Codes::Code;
  using Inputs = typename Codes::Inputs;

  Codes codes;
  [[no_unique_address]] Scales scales;

  void write(int column, const Element* from, int count, Half scale) {
    scales.write(column, scale);
    Element padded[kRun] = {};
    count == kRun ? std::copy_n(from, kRun, padded) : std::copy_n(from, count, padded);
    codes.write(column, padded);
  }

  float read(int column, int k) const { return float(codes.read(column, k)) * scales.read(column); }

  // If there is a `copy`, the weights are left there unpacked, for the tiles that follow.
  template <int Height, int Panels, bool Sparse>
  [[gnu::noinline]] static void multiply(const Tile<IntegerRun, Sparse> tile, auto*... copy) {
    Vec sums[Panels * Height * 2];
#pragma GCC unroll 24
    for (int i = 0; i < Panels * Height * 2; i++)
      sums[i] = tile.resume ? load(tile.sums + i * kLanes) : Vec{};
    for (int run = 0; run < tile.runs; run++)
      add_run<Height, Panels>(tile, run, sums, copy[run]...);
#pragma GCC unroll 24
    for (int i = 0; i < Panels * Height * 2; i++) store(tile.sums + i * kLanes, sums[i]);
  }

 private:
  static constexpr int kSteps = kRun / Inputs::kStep;

  template <int Height, int Panels>
  [[gnu::always_inline]] static void add_run(const auto& tile, int run, Vec* sums, auto&... copy) {
    constexpr int kLines = ceil_div(sizeof(IntegerRun), kCacheLine);
    const Inputs* x = tile.x + run * Height;
    typename Inputs::Sums dots[Panels * Height][2];
#pragma GCC unroll 12
    for (int i = 0; i < Panels * Height; i++) dots[i][0] = dots[i][1] = x[i % Height].start();
#pragma GCC unroll 64
    for (int i = 0; i < kSteps * Panels; i++) {
      const int step = i / Panels, p = i % Panels;
      for (int line = kLines * step / kSteps; line < kLines * (step + 1) / kSteps; line++)
        tile.ahead.template fetch<Panels>(run, p, line);
      Shorts first, second;
      tile.run_of(p, run).codes.load_step(step, first, second);
      (copy.codes.store_step(step, first, second), ...);
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++) {
        const Shorts inputs = splat_word(x[r].codes + step * Inputs::kStep);
        auto& pair = dots[p * Height + r];
        pair[0] = in_order(Inputs::add(pair[0], first, inputs));
        pair[1] = in_order(Inputs::add(pair[1], second, inputs));
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Panels * Height * 2; i++) {
      const int p = i / 2 / Height, r = i / 2 % Height;
      const Vec dot = __builtin_convertvector(Inputs::total(dots[i / 2][i % 2]), Vec);
      const Vec scale = tile.run_of(p, run).scales.vector(i % 2) * x[r].scale;
      sums[i] = fma(dot, scale, sums[i]);
    }
  }
};

using Int16Run = IntegerRun<Int16Codes, NoScales>;

}  // namespace LOCKSTEP_ISA
