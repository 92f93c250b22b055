// Sorts tokens into groups, each of which meets one matrix: an expert's, or an adapter's.
#pragma once

#include <numeric>
#include <vector>

#include "memory.h"

namespace LOCKSTEP_ISA {

struct Groups {
  std::vector<int32_t> starts;  // [groups + 1], into the sorted pairs
  std::vector<int32_t> tokens;  // the token of each sorted pair
  std::vector<int32_t> places;  // where each pair went, or -1

  int count() const { return int(starts.size()) - 1; }
  int size(int group) const { return starts[group + 1] - starts[group]; }

  // A counting sort of the (token, choice) pairs. `group_of` gives a choice's group, or -1.
  template <class GroupOf>
  void sort(Rows<const int32_t> chosen, int groups, const GroupOf& group_of) {
    const int pairs = chosen.count * chosen.width;
    starts.assign(groups + 1, 0);
    tokens.resize(pairs);
    places.assign(pairs, -1);
    for (int pair = 0; pair < pairs; pair++)
      if (int group = group_of(chosen.data[pair]); group >= 0) starts[group]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int pair = pairs - 1; pair >= 0; pair--) {
      if (int group = group_of(chosen.data[pair]); group >= 0) {
        places[pair] = --starts[group];
        tokens[places[pair]] = pair / chosen.width;
      }
    }
  }
};

}  // namespace LOCKSTEP_ISA
