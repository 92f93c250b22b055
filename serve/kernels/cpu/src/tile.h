// The unit of a product: a few rows of activations against a few panels of weights.
//
// A panel is two vectors of output columns. It is stored as runs, each of kRun inputs, and every
// weight format is a type of run that provides:
//
//   Element, write, read   what a column is packed from, and reading it back as floats
//   Inputs                 one row's activations for one run, in the form that it multiplies
//   multiply<Height>       the inner loop
#pragma once

#include "elementary.h"
#include "memory.h"

namespace LOCKSTEP_ISA {

constexpr int kRun = 32;  // GROUP_SIZE in quantization.py. Inputs are padded to whole runs.
constexpr int kPanelWidth = 2 * kLanes;
constexpr int kTileRows = kSumRegisters / 2;

// Panels read side by side: several streams draw more from memory than one, and give a short tile
// enough independent sums. Sixteen registers leave room for the operands of only eight.
constexpr int streams_for(int rows) {
  return std::clamp((kSumRegisters == 12 ? 8 : kSumRegisters) / (2 * rows), 1, 4);
}

template <class Run>
struct Tile {
  const typename Run::Inputs* x;  // [runs, rows]
  const Run* weights;             // [panels, runs]
  int runs;
  int panels = 1;
  size_t panel_stride = 0;  // in runs
  float* sums;              // [panels, rows, kPanelWidth]
  bool resume = false;      // start from `sums` instead of zero
  const char* ahead;        // weights that will be wanted soon
  size_t ahead_step;        // how far it moves with each run, in bytes
};

}  // namespace LOCKSTEP_ISA
