// A mixture-of-experts layer: group by expert, two grouped products, a weighted sum.
#pragma once

#include <numeric>

#include "matmul.h"
#include "norm.h"
#include "router.h"

namespace LOCKSTEP_ISA {

struct Experts {
  std::vector<std::shared_ptr<Linear>> gate_up, down;
};

class ExpertMixer {
 public:
  ExpertMixer(ThreadPool& pool, Multiplier& multiplier) : pool_(pool), multiplier_(multiplier) {}

  // `chosen` and `weights` are [tokens, top_k]. An expert placed at -1 is another rank's.
  void run(const Experts& experts, std::span<const int32_t> placement, Rows<const float> x,
           Rows<const int32_t> chosen, Rows<const float> weights, bool weigh_inputs,
           Rows<float> out) {
    const int pairs = chosen.count * chosen.width, inner = experts.down[0]->inputs;
    float* floats = workspace_.reserve(size_t(pairs) * (inner + out.width));
    const Rows<float> hidden{floats, pairs, inner}, results{hidden[pairs], pairs, out.width};

    group(chosen, placement, int(experts.down.size()));
    if (weigh_inputs) {  // into `results`, which is free until the second product
      pool_.for_rows(pairs, x.width, [&](int pair) {
        if (int place = places_[pair]; place >= 0)
          scale_row(x[tokens_[place]], weights.data[pair], x.width, results[place]);
      });
    }
    multiply_groups([&](int expert, int first, int rows) {
      const Linear* matrix = experts.gate_up[expert].get();
      const Rows<float> to = hidden.slice(first, rows);
      return weigh_inputs ? Product{matrix, results.slice(first, rows), nullptr, to}
                          : Product{matrix, x, &tokens_[first], to};
    });
    multiply_groups([&](int expert, int first, int rows) {
      return Product{experts.down[expert].get(), hidden.slice(first, rows), nullptr,
                     results.slice(first, rows)};
    });
    pool_.for_rows(out.count, out.width * chosen.width, [&](int token) {
      std::fill_n(out[token], out.width, 0.0f);
      for (int k = 0; k < chosen.width; k++)
        if (int place = places_[token * chosen.width + k]; place >= 0)
          add_scaled(out[token], results[place], weigh_inputs ? 1 : weights[token][k], out.width);
    });
  }

 private:
  // A counting sort of the (token, expert) pairs by expert.
  void group(Rows<const int32_t> chosen, std::span<const int32_t> placement, int experts) {
    const int pairs = chosen.count * chosen.width;
    starts_.assign(experts + 1, 0);
    tokens_.resize(pairs);
    places_.assign(pairs, -1);
    for (int pair = 0; pair < pairs; pair++)
      if (int expert = placement[chosen.data[pair]]; expert >= 0) starts_[expert]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int pair = pairs - 1; pair >= 0; pair--) {
      if (int expert = placement[chosen.data[pair]]; expert >= 0) {
        places_[pair] = --starts_[expert];
        tokens_[places_[pair]] = pair / chosen.width;
      }
    }
  }

  template <class Describe>
  void multiply_groups(const Describe& describe) {
    products_.clear();
    for (int expert = 0; expert + 1 < int(starts_.size()); expert++)
      if (int rows = starts_[expert + 1] - starts_[expert])
        products_.push_back(describe(expert, starts_[expert], rows));
    multiplier_.run(products_);
  }

  ThreadPool& pool_;
  Multiplier& multiplier_;
  Workspace workspace_;
  std::vector<int32_t> starts_;  // [experts + 1], into the sorted pairs
  std::vector<int32_t> tokens_;  // the token of each sorted pair
  std::vector<int32_t> places_;  // where each pair went
  std::vector<Product> products_;
};

}  // namespace LOCKSTEP_ISA
