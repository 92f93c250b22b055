// LoRA: what each row's adapter adds to a product, as two thin products of its own.
//
// Reading the adapters is most of the cost, and the panels of matmul.h would pad a rank of 16 to 32
// inputs and outputs. So these matrices have plain layouts, and small kernels in float32.
#pragma once

#include <span>

#include "groups.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

// Both as in cpu/adapters.py. They are the same in every build, and whole vectors in each.
constexpr int kRankMultiple = 4;
constexpr int kAdapterPanel = 32;

enum class AdapterFormat { kFloat32, kBFloat16, kFloat16 };

// The change `up` times `down` to one matrix, padded with zeros, in someone else's memory.
struct LowRank {
  int rank = 0;                // 0 if there is no change
  const void* down = nullptr;  // [rank, inputs], in whole panels
  const void* up = nullptr;    // [panels of outputs, rank, kAdapterPanel]
};

// What the adapter in each slot does to each of the matrices that are stacked in one weight.
// Recorded steps hold its address, and so see what is stored later.
struct AdapterTable {
  AdapterFormat format;
  int inputs;
  std::vector<int> outputs;                 // [matrices]
  std::vector<std::vector<LowRank>> slots;  // [slots][matrices], or empty for no change at all

  int width() const { return std::accumulate(outputs.begin(), outputs.end(), 0); }
};

// Both methods give a pointer for each row: to its deltas, with a panel of slack after them, or
// null if it has none. They hold until the next call.
class Deltas {
 public:
  explicit Deltas(ThreadPool& pool) : pool_(pool) {}

  const float* const* of_products(const AdapterTable& table, std::span<const int32_t> slots,
                                  Rows<const float> x) {
    return run(table, slots, [&]<class T>(const Tile& tile, const T* down, float* out) {
      with_constant<kRows>(tile.rows, [&](auto rows) {
        for (int r = 0; r < kRankMultiple; r += kSide)
          shrink<rows>(x, &groups_.tokens[tile.first], down + size_t(r) * padded(x.width), out + r);
      });
    });
  }

  // A token is an input that is `scale`, among others that are 0.
  const float* const* of_tokens(const AdapterTable& table, std::span<const int32_t> slots,
                                std::span<const int32_t> ids, int first_id, float scale) {
    return run(table, slots, [&]<class T>(const Tile& tile, const T* down, float* out) {
      for (int row = 0; row < tile.rows; row++) {
        const int64_t id = int64_t(ids[groups_.tokens[tile.first + row]]) - first_id;
        for (int r = 0; r < kRankMultiple; r++) {
          const T* weights = down + size_t(r) * padded(table.inputs);
          out[row * max_rank_ + r] =
              id < 0 || id >= table.inputs
                  ? 0
                  : load(weights + id / kLanes * kLanes)[id % kLanes] * scale;
        }
      }
    });
  }

 private:
  static constexpr int kRows = 4, kSide = kSumRegisters >= 16 ? 4 : 2;  // of a tile of sums
  static constexpr int kTaskPanels = 16;
  static constexpr int kLead = 2048;  // bytes between a prefetch and its load

  // A few consecutive rows of one group, and one of their adapter's changes.
  struct Tile {
    int first, rows;
    const LowRank* change;
    int first_output, outputs;
  };

  struct Task {
    int tile, start;  // at a row of `down`, or at a panel of `up`
  };

  static int padded(int size) { return round_up(size, kAdapterPanel); }

  template <class Shrink>
  const float* const* run(const AdapterTable& table, std::span<const int32_t> slots,
                          const Shrink& shrink_some) {
    groups_.sort({slots.data(), int(slots.size()), 1}, int(table.slots.size()),
                 [&](int slot) { return slot < 0 || table.slots[slot].empty() ? -1 : slot; });
    const int count = groups_.starts.back(), width = padded(table.width()) + kAdapterPanel;
    if (count == 0) return nullptr;
    plan(table);
    const size_t tile_floats = size_t(kRows) * max_rank_;
    float* floats = workspace_.reserve(size_t(count) * width + tiles_.size() * tile_floats);
    const Rows<float> deltas{floats, count, width};
    auto narrow = [&](int tile) { return deltas[count] + tile * tile_floats; };

    auto multiply = [&]<class T>(T) {
      pool_.run(int(shrinks_.size()), [&](int task, int) {
        const auto [index, rank] = shrinks_[task];
        const T* down = static_cast<const T*>(tiles_[index].change->down);
        shrink_some(tiles_[index], down + size_t(rank) * padded(table.inputs),
                    narrow(index) + rank);
      });
      pool_.run(int(expands_.size()), [&](int task, int) {
        const auto [index, panel] = expands_[task];
        const Tile& tile = tiles_[index];
        with_constant<kRows>(tile.rows, [&](auto rows) {
          expand<rows, T>(tile, panel, narrow(index), deltas.slice(tile.first, rows));
        });
      });
    };
    if (table.format == AdapterFormat::kFloat32) multiply(float{});
    if (table.format == AdapterFormat::kBFloat16) multiply(BFloat{});
    if (table.format == AdapterFormat::kFloat16) multiply(Half{});

    rows_.clear();
    for (int place : groups_.places) rows_.push_back(place < 0 ? nullptr : deltas[place]);
    return rows_.data();
  }

  // Tasks follow the order of memory, so a thread's share of them is one long stream.
  void plan(const AdapterTable& table) {
    tiles_.clear(), shrinks_.clear(), expands_.clear();
    max_rank_ = 0;
    for (int slot = 0; slot < groups_.count(); slot++) {
      for (int first = groups_.starts[slot], end = groups_.starts[slot + 1]; first < end;
           first += kRows) {
        for (int matrix = 0, column = 0; const LowRank& change : table.slots[slot]) {
          const int tile = int(tiles_.size()), outputs = table.outputs[matrix++];
          tiles_.push_back({first, std::min(kRows, end - first), &change, column, outputs});
          for (int r = 0; r < change.rank; r += kRankMultiple) shrinks_.push_back({tile, r});
          for (int p = 0; p * kAdapterPanel < outputs; p += kTaskPanels)
            expands_.push_back({tile, p});
          column += outputs, max_rank_ = std::max(max_rank_, change.rank);
        }
      }
    }
  }

  // The products of some tokens' rows with kSide rows of `down`, which the next kSide follow.
  template <int Height, class T>
  [[gnu::noinline]] void shrink(Rows<const float> x, const int32_t* tokens, const T* down,
                                float* out) const {
    const size_t stride = padded(x.width);
    const float* rows[Height];
    unrolled<Height>([&](int r) { rows[r] = x[tokens[r]]; });
    Vec sums[Height * kSide] = {};
    auto add = [&](int at, int left) __attribute__((always_inline)) {
      Vec weights[kSide];
      prefetch_far(down + kSide * (stride + at), kSide * kLanes * sizeof(T));
      unrolled<kSide>([&](int s) { weights[s] = load(down + s * stride + at); });
      unrolled<Height * kSide>([&](int i) {
        sums[i] = fma(load_some(rows[i / kSide] + at, left), weights[i % kSide], sums[i]);
      });
    };
    int at = 0;
    for (; at + kLanes <= x.width; at += kLanes) add(at, kLanes);
    if (at < x.width) add(at, x.width - at);
    unrolled<Height * kSide>(
        [&](int i) { out[i / kSide * max_rank_ + i % kSide] = sum_lanes(sums[i]); });
  }

  // A matrix that the adapter leaves alone has no rank, and so gets zeros.
  template <int Height, class T>
  [[gnu::noinline]] void expand(const Tile& tile, int first_panel, const float* narrow,
                                Rows<float> out) const {
    const int rank = tile.change->rank, stride = max_rank_;
    const int end = std::min(tile.outputs, (first_panel + kTaskPanels) * kAdapterPanel);
    for (int column = first_panel * kAdapterPanel; column < end; column += 2 * kLanes) {
      const int within = column % kAdapterPanel;
      const T* up = static_cast<const T*>(tile.change->up) + size_t(column - within) * rank;
      Vec sums[2 * Height] = {};
      for (int k = 0; k < rank; k++, up += kAdapterPanel) {
        prefetch_far(up + within + kLead / sizeof(T), 2 * kLanes * sizeof(T));
        const Vec halves[] = {load(up + within), load(up + within + kLanes)};
        unrolled<2 * Height>([&](int i) {
          sums[i] = fma(splat(narrow[i / 2 * stride + k]), halves[i % 2], sums[i]);
        });
      }
      unrolled<2 * Height>([&](int i) {
        const int at = column + i % 2 * kLanes;
        store_some(out[i / 2] + tile.first_output + at, sums[i], end - at);
      });
    }
  }

  ThreadPool& pool_;
  Workspace workspace_;
  Groups groups_;
  std::vector<Tile> tiles_;
  std::vector<Task> shrinks_, expands_;
  std::vector<const float*> rows_;
  int max_rank_ = 0;  // the width of a tile's narrow rows
};

}  // namespace LOCKSTEP_ISA
