// How a run of integer weights is laid out, and the form of the activations that meet it.
//
// Each 32-bit lane holds consecutive inputs of one column, so no sum ever crosses lanes.
#pragma once

#include "fixed_point.h"

namespace LOCKSTEP_ISA {

// One run of one row in 16 bits, and the arithmetic on it.
template <bool ByLength>
struct ShortInputs {
  using Sums = Ints;
  static constexpr int kStep = 2;  // inputs in a lane

  int16_t codes[kRun];
  float scale;

  void measure(const float* x) {
    scale = ByLength ? scale_by_length(x, kRun) : scale_by_peak(x, kRun, INT16_MAX);
  }
  void write(const float* x) { round_scaled(x, kRun, 1 / scale, codes); }
  Sums start(int /* group */) const { return Sums{}; }
  static Sums add(Sums sums, Shorts weights, Shorts x) { return add_dot_shorts(sums, weights, x); }
  static Ints total(Sums sums) { return sums; }
};

constexpr bool kByteSumsAreShort = std::is_same_v<ByteSums, Shorts>;

// The same in 8 bits, for weights that were made unsigned by adding `Bias`. A group's sums start at
// what that will contribute, negated. Sums of 16 bits may wrap on the way, but end within
// 16 * 16 * 127 for weights of up to 5 bits, as they do for 6 bits in groups of 16.
template <int Bias, int Groups = 1>
struct ByteInputs {
  static constexpr bool kWhole = kByteSumsAreShort && Bias == 128;  // too large for short sums
  using Sums = std::conditional_t<kWhole, Ints, ByteSums>;
  using Sum = std::remove_reference_t<decltype(Sums{}[0])>;
  static constexpr int kStep = 4, kSumsInLane = sizeof(int32_t) / sizeof(Sum);

  int8_t codes[kRun];
  float scale;
  Sum starts[Groups][kSumsInLane];
  float negated[Groups];  // each group's sum, which its min is multiplied by

  void measure(const float* x) { scale = scale_by_peak(x, kRun, INT8_MAX); }

  void write(const float* x) {
    constexpr int kSize = kRun / Groups;
    const float inverse = 1 / scale;
    for (int group = 0; group < Groups; group++) {
      int8_t* ours = codes + group * kSize;
      const int16_t sum = int16_t(round_scaled(x + group * kSize, kSize, inverse, ours));
      int first = sum / kSumsInLane;  // any division of the sum will do if there is room
      if (kSumsInLane == 2 && Bias > 8) {
        first = 0;
        for (int k = 0; k < kSize; k++) first += k % 4 < 2 ? ours[k] : 0;
      }
      starts[group][kSumsInLane - 1] = Sum(-Bias * (sum - first));
      starts[group][0] = Sum(-Bias * first);
      negated[group] = float(-sum) * scale;
    }
  }

  Sums start(int group) const { return Sums(splat_word(starts[group])); }

  static Sums add(Sums sums, Shorts weights, Shorts x) {
    if constexpr (kWhole) {
      const auto low = add_dot_bytes(ByteSums{}, weights & 0x0f0f, x);
      const auto high = add_dot_bytes(ByteSums{}, weights >> 4 & 0x0f0f, x);
      return add_dot_shorts(add_dot_shorts(sums, Shorts(low), Shorts{} + 1), Shorts(high),
                            Shorts{} + 16);
    } else {
      return add_dot_bytes(sums, weights, x);
    }
  }

  static Ints total(Sums sums) {
    return kSumsInLane == 1 ? Ints(sums) : add_dot_shorts(Ints{}, Shorts(sums), Shorts{} + 1);
  }
};

// Codes that are multiplied as 16-bit integers, two inputs to a lane.
template <class StoredCode, class RowInputs>
struct PairedCodes {
  using Code = StoredCode;
  using Inputs = RowInputs;

  Code codes[kRun / 2][kPanelWidth][2];

  void write(int half, const Columns<Code>& from) {
    using Pairs = uint16_t __attribute__((vector_size(kLanes * 2)));
    for (int step = 0; step < kRun / 2; step++) {
      Code* to = codes[step][half * kLanes];
      if constexpr (sizeof(Code) == 2)
        merge(to, from.words[step]);
      else
        merge(to, __builtin_convertvector(from.words[step / 2] >> step % 2 * 16, Pairs));
    }
  }
  int read(int column, int k) const { return codes[k / 2][column][k % 2]; }

  void load_step(int step, Shorts& first, Shorts& second) const {
    first = load_shorts(codes[step][0]);
    second = load_shorts(codes[step][kLanes]);
  }

  void store_step(int step, Shorts first, Shorts second) {
    std::memcpy(codes[step][0], &first, sizeof first);
    std::memcpy(codes[step][kLanes], &second, sizeof second);
  }
};

// Weights in fixed point. Their scale is the output's own, which the matrix applies at the end.
using Int16Codes = PairedCodes<int16_t, ShortInputs</*ByLength=*/true>>;

}  // namespace LOCKSTEP_ISA
