// The fixed-point codes of bfloat16 weights, which have 8 significant bits and so fit 12 exactly.
// A single stream spends its time reading weights, and this spares it a quarter of that.
#pragma once

#include "integer_run.h"

namespace LOCKSTEP_ISA {

// From the top, a word has a signed mantissa of 9 bits, 4 spare bits, and 3 that say how far to
// shift it right. The last quarter of a run lives in the spare bits of the other three.
struct Int12Codes {
  using Code = int16_t;
  using Inputs = Int16Codes::Inputs;
  static constexpr int kQuarter = kRun / 4, kQuarterSteps = kQuarter / 2;

  int16_t words[3 * kQuarterSteps][kPanelWidth][2];

  void write(int half, const Columns<Code>& from) {
    auto own = [&](int step) {
      const Bits pairs = from.words[step];
      const Bits both = to_word(Ints(pairs << 16) >> 16) | to_word(Ints(pairs) >> 16) << 16;
      return Words(both & from.present);
    };
    for (int step = 0; step < kQuarterSteps; step++) {
      const Words last = own(step + 3 * kQuarterSteps);
      const Words spares[] = {last >> 9 & 0x78, last >> 5 & 0x78,
                              (last >> 1 & 0x40) | (last & 7) << 3};
      unrolled<3>([&](int quarter) {
        const int at = step + quarter * kQuarterSteps;
        merge(words[at][half * kLanes], own(at) | spares[quarter]);
      });
    }
  }

  int read(int column, int k) const {
    return load_half(k / 2, column / kLanes)[column % kLanes * 2 + k % 2];
  }

  [[gnu::always_inline]] void load_step(int step, Shorts& first, Shorts& second) const {
    first = load_half(step, 0);
    second = load_half(step, 1);
  }

 private:
  static Bits to_word(Ints codes) {
    // Leading zeros, by way of a float's exponent.
    const Vec sizes = __builtin_convertvector((codes < 0 ? -codes : codes) | 0xff, Vec);
    const Bits shifts = 141 - (Bits(sizes) >> 23);
    return (Bits(codes) << shifts | shifts) & 0xffff;
  }

  [[gnu::always_inline]] Shorts load_half(int step, int half) const {
    const auto* from = words;
    if (step >= 3 * kQuarterSteps) asm("" : "+r"(from));  // load again, instead of spilling
    auto before = [&](int quarters) {
      return load_shorts(from[step - quarters * kQuarterSteps][half * kLanes]);
    };
    if (step < 3 * kQuarterSteps) return shift_mantissas(before(0), before(0) & 7);
    const Shorts high = select_bits(0xf000, before(3) << 9, before(2) << 5);
    return shift_mantissas(select_bits(0xff00, high, before(1) << 1), before(1) >> 3 & 7);
  }

  static Shorts select_bits(uint16_t mask, Shorts where_set, Shorts elsewhere) {
    return ((where_set ^ elsewhere) & int16_t(mask)) ^ elsewhere;
  }

  static Shorts shift_mantissas(Shorts words, Shorts shifts) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // which cannot shift each word by its own count
    const __m256i factors = _mm256_set1_epi64x(0x01'02'04'08'10'20'40'80);
    return (words >> 7) * Shorts(_mm256_shuffle_epi8(factors, __m256i(shifts | INT16_MIN)));
#else
    return (words & -0x80) >> shifts;
#endif
  }
};

using Int12Run = IntegerRun<Int12Codes, NoFactors>;

}  // namespace LOCKSTEP_ISA
