// The runs of a batch, and the pages that their recurrent state comes from and goes to.
#pragma once

#include <span>

#include "memory.h"

namespace LOCKSTEP_ISA {

struct StatePages {
  Rows<float> pages;
  int start;  // where in a page this kernel's part begins
  std::span<const int32_t> query_starts, sources, targets;

  int runs() const { return int(sources.size()); }
  bool empty(int run) const { return query_starts[run] == query_starts[run + 1]; }
  int run_of(int token) const {
    return int(std::ranges::upper_bound(query_starts, token) - query_starts.begin()) - 1;
  }

  // Copies `count` floats of the state before a run, from `offset` on.
  void read(int run, size_t offset, size_t count, float* to) const {
    if (sources[run] < 0)
      std::fill_n(to, count, 0.0f);
    else
      std::copy_n(pages[sources[run]] + start + offset, count, to);
  }

  // Where the state after a token is kept, or null.
  float* target(int token) const {
    return targets[token] < 0 ? nullptr : pages[targets[token]] + start;
  }
};

}  // namespace LOCKSTEP_ISA
