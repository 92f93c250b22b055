// Quantized weights, multiplied as integers. A run is one group: each row's activations for it are
// rounded on their own, and their dot product with the codes is exact. An output is one chain of
// multiply-adds over those dot products, first to last.
//
// Each 32-bit lane holds consecutive inputs of one column, so no sum ever crosses lanes.
#pragma once

#include <numeric>

#include "tile.h"

namespace LOCKSTEP_ISA {

// A word of packed activations, in every lane.
inline Shorts splat_word(const void* word) { return Shorts(load_as<int32_t>(word) - Ints{}); }

// 8-bit weights meet 16-bit activations. With 8 bits on both sides a pair of products could
// overflow, and avoiding that costs more instructions than the narrower operands save.
struct Int8Codes {
  using Sum = Ints;
  static constexpr int kStep = 2;  // inputs in a lane

  struct Inputs {
    int16_t codes[kRun];
    float scale;

    void write(const float* x) { scale = round_to_codes(x, kRun, codes); }
    Sum initial() const { return Sum{}; }
  };

  int8_t codes[kRun / kStep][kPanelWidth][kStep];

  void write(int column, int k, int8_t code) { codes[k / kStep][column][k % kStep] = code; }
  int read(int column, int k) const { return codes[k / kStep][column][k % kStep]; }

  void load_step(int step, Shorts& first, Shorts& second) const {
    first = load_shorts(codes[step][0]);
    second = load_shorts(codes[step][kLanes]);
  }

  static Sum dot(Shorts weights, Shorts inputs) { return dot_shorts(weights, inputs); }
  static Ints total(Sum sum) { return sum; }
};

// 4-bit weights meet 8-bit activations. A byte holds code + 8 for a column of each vector.
// A lane sums in two 16-bit halves, and each starts at half of what the added eights will
// contribute, negated. So neither passes 16 * (11 + 4) * 127 = 30,480.
struct Int4Codes {
  using Sum = Shorts;
  static constexpr int kStep = 4;

  struct Inputs {
    int8_t codes[kRun];
    float scale;
    int16_t offsets[2];

    void write(const float* x) {
      scale = round_to_codes(x, kRun, codes);
      offsets[0] = offsets[1] = int16_t(-4 * std::accumulate(codes, codes + kRun, 0));
    }
    Sum initial() const { return splat_word(offsets); }
  };

  uint8_t nibbles[kRun / kStep][kLanes][kStep];  // zero until written

  void write(int column, int k, int8_t code) {
    nibbles[k / kStep][column % kLanes][k % kStep] |= (code + 8) << column / kLanes * 4;
  }
  int read(int column, int k) const {
    return (nibbles[k / kStep][column % kLanes][k % kStep] >> column / kLanes * 4 & 15) - 8;
  }

  void load_step(int step, Shorts& first, Shorts& second) const {
    const Shorts both = load_as<Shorts>(nibbles[step]);
    first = both & 0x0f0f;
    second = both >> 4 & 0x0f0f;
  }

  static Sum dot(Shorts weights, Shorts inputs) { return dot_bytes(weights, inputs); }
  static Ints total(Sum sum) { return dot_shorts(sum, Shorts{} + 1); }
};

template <class Codes>
struct IntegerRun {
  using Element = int8_t;
  using Inputs = typename Codes::Inputs;

  Codes codes;
  Half scales[kPanelWidth];

  void write(int column, const int8_t* from, int count, Half scale) {
    scales[column] = scale;
    for (int k = 0; k < count; k++) codes.write(column, k, from[k]);
  }

  float read(int column, int k) const {
    return float(codes.read(column, k)) * widen(scales[column]);
  }

  // The integer sums take all the registers, so the float sums stay in memory.
  template <int Height>
  [[gnu::noinline]] static void multiply(const Tile<IntegerRun> tile) {
    constexpr int kSums = Height * kPanelWidth;
    const int panels = streams_for(Height) > 1 ? tile.panels : 1;
    for (int i = 0; !tile.resume && i < panels * kSums; i += kLanes) store(tile.sums + i, Vec{});
    for (int run = 0; run < tile.runs; run++) {
      for (int p = 0; p < panels; p++) {
        const size_t offset = p * tile.panel_stride;
        prefetch_far(tile.ahead + run * tile.ahead_step + offset * sizeof(IntegerRun),
                     sizeof(IntegerRun));
        tile.weights[offset + run].template add_to<Height>(tile.sums + p * kSums,
                                                           tile.x + run * Height);
      }
    }
  }

 private:
  template <int Height>
  [[gnu::always_inline]] void add_to(float* sums, const Inputs* x) const {
    typename Codes::Sum dots[Height][2];
#pragma GCC unroll 12
    for (int r = 0; r < Height; r++) dots[r][0] = dots[r][1] = x[r].initial();
#pragma GCC unroll 16
    for (int step = 0; step < kRun / Codes::kStep; step++) {
      Shorts first, second;
      codes.load_step(step, first, second);
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++) {
        const Shorts inputs = splat_word(x[r].codes + step * Codes::kStep);
        dots[r][0] = in_order(dots[r][0] + Codes::dot(first, inputs));
        dots[r][1] = in_order(dots[r][1] + Codes::dot(second, inputs));
      }
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
      const Vec weight_scales = load(scales + half * kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Height; r++) {
        float* sum = sums + r * kPanelWidth + half * kLanes;
        const Vec dot = __builtin_convertvector(Codes::total(dots[r][half]), Vec);
        store(sum, fma(dot, weight_scales * x[r].scale, load(sum)));
      }
    }
  }
};

}  // namespace LOCKSTEP_ISA
