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
  Sums start() const { return Sums{}; }
  static Sums add(Sums sums, Shorts weights, Shorts x) { return add_dot_shorts(sums, weights, x); }
  static Ints total(Sums sums) { return sums; }
};

// The same in 8 bits, for weights that were made unsigned by adding `Offset`. The sums start at
// what that will contribute, negated. So with 4-bit weights, the two 16-bit sums that a lane may
// hold never pass 16 * (11 + 4) * 127 = 30,480.
template <int Offset>
struct ByteInputs {
  using Sums = ByteSums;
  using Sum = std::remove_reference_t<decltype(Sums{}[0])>;
  static constexpr int kStep = 4, kSumsInLane = sizeof(int32_t) / sizeof(Sum);

  int8_t codes[kRun];
  float scale;
  Sum starts[kSumsInLane];

  void measure(const float* x) { scale = scale_by_peak(x, kRun, INT8_MAX); }
  void write(const float* x) {
    const int16_t sum = int16_t(round_scaled(x, kRun, 1 / scale, codes));
    std::fill_n(starts, kSumsInLane, Sum(-Offset / kSumsInLane * sum));
  }
  Sums start() const { return Sums(splat_word(starts)); }
  static Sums add(Sums sums, Shorts weights, Shorts x) { return add_dot_bytes(sums, weights, x); }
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

  void write(int column, const Code (&from)[kRun]) {
    for (int k = 0; k < kRun; k += 2) std::memcpy(codes[k / 2][column], from + k, sizeof(Code[2]));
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

#if defined(__AVX512VNNI__)

// A byte holds code + 128.
struct Int8Codes {
  using Code = int8_t;
  using Inputs = ByteInputs<128>;

  uint8_t bytes[kRun / 4][kPanelWidth][4];

  void write(int column, const Code (&from)[kRun]) {
    for (int k = 0; k < kRun; k++) bytes[k / 4][column][k % 4] = from[k] + 128;
  }
  int read(int column, int k) const { return bytes[k / 4][column][k % 4] - 128; }

  void load_step(int step, Shorts& first, Shorts& second) const {
    first = load_as<Shorts>(bytes[step][0]);
    second = load_as<Shorts>(bytes[step][kLanes]);
  }
};

#else

// With 8 bits on both sides a pair of products could overflow, and avoiding that costs more
// instructions than the narrower operands save. So the codes are widened.
using Int8Codes = PairedCodes<int8_t, ShortInputs</*ByLength=*/false>>;

#endif

// A byte holds code + 8 for a column of each vector.
struct Int4Codes {
  using Code = int8_t;
  using Inputs = ByteInputs<8>;

  uint8_t nibbles[kRun / 4][kLanes][4];  // zero until written

  void write(int column, const Code (&from)[kRun]) {
    for (int k = 0; k < kRun; k++)
      nibbles[k / 4][column % kLanes][k % 4] |= (from[k] + 8) << column / kLanes * 4;
  }
  int read(int column, int k) const {
    return (nibbles[k / 4][column % kLanes][k % 4] >> column / kLanes * 4 & 15) - 8;
  }

  void load_step(int step, Shorts& first, Shorts& second) const {
    const Shorts both = load_as<Shorts>(nibbles[step]);
    first = both & 0x0f0f;
    second = both >> 4 & 0x0f0f;
  }
};

}  // namespace LOCKSTEP_ISA
