// What a run's codes are scaled by: a weight is scale * code - min.
//
// A run has one or two groups of inputs, and each column has its own factors for each. They are
// written from one `Stored` number apiece, and loaded as a vector for half of a panel.
#pragma once

#include "tile.h"

namespace LOCKSTEP_ISA {

enum Factor { kScale, kMin };

struct NoFactors {
  using Stored = void;
  using BlockScale = void;
  static constexpr int kGroups = 1;
  static constexpr bool kMins = false;

  Vec load(Factor, int, int, Block) const { return splat(1); }
};

// The run holds its factors themselves.
template <class T, int Groups = 1, bool Mins = false>
struct OwnFactors {
  using Stored = T;
  using BlockScale = void;
  static constexpr int kGroups = Groups;
  static constexpr bool kMins = Mins;

  T values[1 + Mins][Groups][kPanelWidth];

  void write(Factor factor, int group, int column, T value) {
    values[factor][group][column] = value;
  }
  Vec load(Factor factor, int group, int half, Block) const {
    return LOCKSTEP_ISA::load(values[factor][group] + half * kLanes);
  }
};

template <class BlockScale>
Vec load_block(Factor factor, int half, Block block) {
  const std::byte* from = block.scales + factor * block.to_mins;
  return load(reinterpret_cast<const BlockScale*>(from) + half * kLanes);
}

// The run holds small integers, which multiply the factors of its block.
template <int Groups, bool Mins, class T = Half>
struct Steps : OwnFactors<int8_t, Groups, Mins> {
  using BlockScale = T;

  Vec load(Factor factor, int group, int half, Block block) const {
    const Vec steps = OwnFactors<int8_t, Groups, Mins>::load(factor, group, half, block);
    return steps * load_block<T>(factor, half, block);
  }
};

// Steps from 0 to 15, with a scale's and a min's in one byte.
struct NibbleSteps {
  using Stored = int8_t;
  using BlockScale = Half;
  static constexpr int kGroups = 2;
  static constexpr bool kMins = true;

  int8_t pairs[kGroups][kPanelWidth];  // zero until written

  void write(Factor factor, int group, int column, int8_t step) {
    pairs[group][column] |= (step & 15) << 4 * factor;
  }
  Vec load(Factor factor, int group, int half, Block block) const {
    const Ints steps = load_ints(pairs[group] + half * kLanes) >> 4 * int(factor) & 15;
    return __builtin_convertvector(steps, Vec) * load_block<Half>(factor, half, block);
  }
};

}  // namespace LOCKSTEP_ISA
