// Codes that are multiplied as bytes, four inputs to a lane, and stored in 2 to 8 bits.
#pragma once

#include "integer_codes.h"

namespace LOCKSTEP_ISA {

// `Width` bits of each code, from bit `From` up. A run is 16 vectors of bytes, one for each step
// and each half of the panel, and 8 / Width of them share a stored vector.
template <int Width, int From = 0>
struct BitPlane {
  static constexpr int kSharing = 8 / Width;
  static constexpr uint32_t kMask = 0x01010101u * ((1 << Width) - 1);

  uint32_t words[2 * Width][kLanes];

  void write(int step, int half, Bits bytes) {
    const int vector = 2 * step + half;
    merge(words[vector / kSharing], (bytes >> From & kMask) << vector % kSharing * Width);
  }

  [[gnu::always_inline]] Shorts load(int step, int half) const {
    const int vector = 2 * step + half, shift = vector % kSharing * Width - From;
    const Words all = load_as<Words>(words[vector / kSharing]);
    return Shorts((shift >= 0 ? all >> shift : all << -shift) & uint16_t(kMask << From));
  }
};

template <int Low, int High>
struct TwoPlanes {
  BitPlane<Low> low;
  BitPlane<High, Low> high;

  void write(int step, int half, Bits bytes) {
    low.write(step, half, bytes), high.write(step, half, bytes);
  }
  [[gnu::always_inline]] Shorts load(int step, int half) const {
    return low.load(step, half) | high.load(step, half);
  }
};

// Stores code + Offset in `Width` bits. What is multiplied is that number, or its entry in a
// `Codebook`, and either stands for itself minus `Bias`.
template <int Width, int Offset, int Bias, int Groups, class Codebook = void>
struct ByteCodes {
  using Code = int8_t;
  using Inputs = ByteInputs<Bias, Groups>;
  using Unpacked = ByteCodes<8, Bias, Bias, Groups>;
  static constexpr int kLowest = -Offset, kCount = 1 << Width;
  static constexpr int kShortfall =
      std::is_void_v<Codebook> ? Bias - Offset : 0;  // of what is multiplied
  static constexpr int kLow = std::bit_floor(unsigned(Width));

  std::conditional_t<kLow == Width, BitPlane<kLow>, TwoPlanes<kLow, Width - kLow>> planes;

  void write(int half, const Columns<Code>& from) {
    // An offset is half the range, so adding it flips the highest bit that is kept.
    const Bits flips = from.present & 0x01010101u * Offset;
    for (int step = 0; step < kRun / 4; step++) planes.write(step, half, from.words[step] ^ flips);
  }

  int read(int column, int k) const {
    const uint32_t word = Ints(load_half(k / 4, column / kLanes))[column % kLanes];
    return int(word >> k % 4 * 8 & 255) - Bias + kShortfall;
  }

  [[gnu::always_inline]] void load_step(int step, Shorts& first, Shorts& second) const {
    first = load_half(step, 0);
    second = load_half(step, 1);
  }

  void store_step(int step, Shorts first, Shorts second) {
    std::memcpy(planes.words[2 * step], &first, sizeof first);
    std::memcpy(planes.words[2 * step + 1], &second, sizeof second);
  }

 private:
  [[gnu::always_inline]] Shorts load_half(int step, int half) const {
    const Shorts stored = planes.load(step, half);
    if constexpr (!std::is_void_v<Codebook>) return look_up(Codebook::kEntries, stored);
    return stored;
  }
};

template <int Width, int Groups = 1>
using Signed = ByteCodes<Width, 1 << (Width - 1), 1 << (Width - 1), Groups>;

// Five bits fit short sums only if they are centred, which their min then makes up for.
template <int Width, int Groups = 1>
using Unsigned = ByteCodes<Width, 0, (Width == 5 && kByteSumsAreShort ? 16 : 0), Groups>;

// CODEBOOKS in quantization.py: the first plus 128, and twice the second plus 12.
struct Iq4Book {
  static constexpr uint8_t kEntries[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                         129, 141, 153, 166, 181, 197, 217, 241};
};
struct E2m1Book {
  static constexpr uint8_t kEntries[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
};

using Iq4 = ByteCodes<4, 0, 128, 1, Iq4Book>;

template <int Groups>
using E2m1 = ByteCodes<4, 0, 12, Groups, E2m1Book>;

// With short sums, 8 bits on both sides cost more instructions than the narrower operands save.
using Int8Codes =
    std::conditional_t<kByteSumsAreShort, PairedCodes<int8_t, ShortInputs</*ByLength=*/false>>,
                       Signed<8>>;

}  // namespace LOCKSTEP_ISA
