// A mixture-of-experts layer: group by expert, two grouped products, a weighted sum.
#pragma once

#include "groups.h"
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

    groups_.sort(chosen, int(experts.down.size()), [&](int expert) { return placement[expert]; });
    if (weigh_inputs) {  // into `results`, which is free until the second product
      pool_.for_rows(pairs, x.width, [&](int pair) {
        if (int place = groups_.places[pair]; place >= 0)
          scale_row(x[groups_.tokens[place]], weights.data[pair], x.width, results[place]);
      });
    }
    multiply_groups([&](int expert, int first, int rows) {
      const Linear* matrix = experts.gate_up[expert].get();
      const Rows<float> to = hidden.slice(first, rows);
      return weigh_inputs ? Product{matrix, results.slice(first, rows), nullptr, to}
                          : Product{matrix, x, &groups_.tokens[first], to};
    });
    multiply_groups([&](int expert, int first, int rows) {
      return Product{experts.down[expert].get(), hidden.slice(first, rows), nullptr,
                     results.slice(first, rows)};
    });
    pool_.for_rows(out.count, out.width * chosen.width, [&](int token) {
      std::fill_n(out[token], out.width, 0.0f);
      for (int k = 0; k < chosen.width; k++)
        if (int place = groups_.places[token * chosen.width + k]; place >= 0)
          add_scaled(out[token], results[place], weigh_inputs ? 1 : weights[token][k], out.width);
    });
  }

 private:
  template <class Describe>
  void multiply_groups(const Describe& describe) {
    products_.clear();
    for (int expert = 0; expert < groups_.count(); expert++)
      if (int rows = groups_.size(expert))
        products_.push_back(describe(expert, groups_.starts[expert], rows));
    multiplier_.run(products_);
  }

  ThreadPool& pool_;
  Multiplier& multiplier_;
  Workspace workspace_;
  Groups groups_;
  std::vector<Product> products_;
};

}  // namespace LOCKSTEP_ISA
