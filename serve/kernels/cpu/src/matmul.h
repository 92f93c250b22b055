// Products of float32 activations with packed weights.
//
// Every output is one chain of multiply-adds over its inputs, first to last. Tiles, bands and
// threads only choose which outputs are computed together, so a row's result never depends on
// the rows around it.
#pragma once

#include <unistd.h>

#include <span>

#include "matrix.h"

namespace LOCKSTEP_ISA {

constexpr int kTileRows = kSumRegisters / 2;
constexpr int kMaxStreams = 4;  // panels read side by side, when a tile has registers to spare
constexpr int kSlab = 2048;     // inputs taken at a time, so that wide rows still fit the cache
constexpr int kSlabPanels = 8;  // panels that share one trip through a slab

constexpr int streams_for(int rows) { return std::min(kMaxStreams, kTileRows / rows); }

// out = x[rows] times the matrix. `rows` may be null, for all of x in order.
struct Product {
  const Matrix* matrix;
  Rows<const float> x;
  const int32_t* rows;
  Rows<float> out;
};

template <class T>
struct Tile {
  const float* x;     // [runs, rows, kRun]
  const T* weights;   // [panels, depth, kPanelWidth]
  size_t panel_size;  // in elements
  int runs;
  float* sums;        // [panels, rows, kPanelWidth]
  bool resume;        // start from `sums` instead of zero
  const char* ahead;  // weights that will be wanted soon
  size_t ahead_step;  // bytes of them to prefetch for each input
};

template <class T, int Height, int Panels>
[[gnu::noinline]] void multiply_tile(const Tile<T>& tile) {
  // Narrower vectors have no instruction slots to spare for prefetching, and need it less.
  constexpr bool kComputeBound = kLanes == 16 && Height > kTileRows / 2;
  Vec sums[Panels][Height][2];
#pragma GCC unroll 24
  for (int i = 0; i < Panels * Height * 2; i++)
    sums[i / 2 / Height][i / 2 % Height][i % 2] =
        tile.resume ? load(tile.sums + i * kLanes) : Vec{};

  const float* x = tile.x;
  const T* weights = tile.weights;
  const char* ahead = tile.ahead;
  for (int run = 0; run < tile.runs; run++, x += (Height - 1) * kRun) {
    const float* next_run = x + Height * kRun;
#pragma GCC unroll 2
    for (int k = 0; k < kRun; k++, x++, weights += kPanelWidth, ahead += tile.ahead_step) {
      if constexpr (kComputeBound) {
        prefetch_near(next_run + k * Height);
        prefetch_near(weights + 8 * kPanelWidth);
      }
#pragma GCC unroll 4
      for (int p = 0; p < Panels; p++) {
        for (size_t line = 0; line < kPanelWidth * sizeof(T); line += kCacheLine)
          prefetch_far(ahead + p * tile.panel_size * sizeof(T) + line);
        Vec first, second;
        load_panel_row(weights + p * tile.panel_size, first, second);
#pragma GCC unroll 12
        for (int r = 0; r < Height; r++) {
          Vec input = splat(x[r * kRun]);
          sums[p][r][0] = fma(input, first, sums[p][r][0]);
          sums[p][r][1] = fma(input, second, sums[p][r][1]);
        }
      }
    }
  }

#pragma GCC unroll 24
  for (int i = 0; i < Panels * Height * 2; i++)
    store(tile.sums + i * kLanes, sums[i / 2 / Height][i / 2 % Height][i % 2]);
}

// Some rows of one product: few enough that they stay in L2 while the weights stream past.
struct Band {
  const Product* product;
  int first_row, rows;
  size_t packed_offset;        // of its rows, in the workspace
  int first_tile, first_task;  // counted over all bands
  int tasks;

  const Matrix& matrix() const { return *product->matrix; }
  int tiles() const { return ceil_div(rows, kTileRows); }
  int tile_start(int tile) const { return rows * tile / tiles(); }  // tiles of even height
};

class Multiplier {
 public:
  explicit Multiplier(ThreadPool& pool) : pool_(pool) {}

  // Computes all the products in one sweep over the cores.
  void run(std::span<const Product> products) {
    auto [packed_floats, tiles, tasks] = plan(products);
    packed_ = workspace_.reserve(packed_floats + pool_.size() * kThreadSums);
    sums_ = packed_ + packed_floats;
    pool_.run(tiles, [&](int tile, int) {
      const Band& band = band_at(tile, &Band::first_tile);
      pack_tile(band, tile - band.first_tile);
    });
    pool_.run(tasks, [&](int task, int thread) {
      const Band& band = band_at(task, &Band::first_task);
      with_format(band.matrix().format, [&]<class T>(T) {
        multiply_panels<T>(band, task - band.first_task, sums_ + thread * kThreadSums);
      });
    });
  }

 private:
  static constexpr int kMaxBandRows = 256;
  static constexpr size_t kThreadSums = kMaxBandRows * kSlabPanels * kPanelWidth;

  struct Totals {
    size_t packed_floats = 0;
    int tiles = 0, tasks = 0;
  };

  static int level2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return int(bytes);
#endif
    return 1 << 20;
  }

  Totals plan(std::span<const Product> products) {
    Totals totals;
    bands_.clear();
    for (const Product& product : products) {
      const Matrix& matrix = *product.matrix;
      const int rows = product.out.count;
      int fitting = band_bytes_ / (std::min(matrix.depth, kSlab) * int(sizeof(float)));
      int count = ceil_div(rows, std::clamp(fitting, 4 * kTileRows, kMaxBandRows));
      for (int i = 0; i < count; i++) {
        int first = int64_t(rows) * i / count, height = int64_t(rows) * (i + 1) / count - first;
        Band& band =
            bands_.emplace_back(Band{&product, first, height, totals.packed_floats, totals.tiles,
                                     totals.tasks, task_count(matrix, height)});
        totals.packed_floats += size_t(height) * matrix.depth;
        totals.tiles += band.tiles();
        totals.tasks += band.tasks;
      }
    }
    return totals;
  }

  int task_count(const Matrix& matrix, int rows) const {
    int panels = rows <= kTileRows ? streams_for(rows) : matrix.depth > kSlab ? kSlabPanels : 1;
    return std::min(matrix.panels, round_up(ceil_div(matrix.panels, panels), pool_.size()));
  }

  const Band& band_at(int index, int Band::* first) const {
    auto begun = [&](const Band& band) { return band.*first <= index; };
    return *std::prev(std::partition_point(bands_.begin(), bands_.end(), begun));
  }

  // Interleaves a tile's rows run by run, so that the inner loop needs one pointer for them all.
  void pack_tile(const Band& band, int tile) const {
    const Product& product = *band.product;
    const int start = band.tile_start(tile), height = band.tile_start(tile + 1) - start;
    const int depth = band.matrix().depth;
    float* packed = packed_ + band.packed_offset + size_t(start) * depth;
    for (int r = 0; r < height; r++) {
      int row = band.first_row + start + r;
      const float* x = product.x[product.rows ? product.rows[row] : row];
      for (int k = 0; k < depth; k += kLanes)
        store(packed + (k / kRun * height + r) * kRun + k % kRun,
              load_some(x + k, product.x.width - k));
    }
  }

  template <class T>
  void multiply_panels(const Band& band, int task, float* sums) const {
    const Matrix& matrix = band.matrix();
    const int first = int64_t(matrix.panels) * task / band.tasks;
    const int count = int64_t(matrix.panels) * (task + 1) / band.tasks - first;
    if (band.tiles() == 1) return stream_panels<T>(band, first, count, sums);
    for (int start = 0; start < matrix.depth; start += kSlab) {
      for (int p = 0; p < count; p++) {
        bool wraps = p + 1 == count && start + kSlab < matrix.depth;
        const T* next = wraps ? matrix.panel<T>(first) + size_t(start + kSlab) * kPanelWidth
                              : matrix.panel<T>(first + p + 1) +
                                    size_t(p + 1 < count ? start : 0) * kPanelWidth;
        sweep_slab(band, first + p, start, next, sums + p * band.rows * kPanelWidth);
      }
    }
  }

  // Few rows: memory is the limit, and several streams at once draw more from it than one.
  template <class T>
  void stream_panels(const Band& band, int first, int count, float* sums) const {
    constexpr int kLead = 2048;  // bytes between the prefetch and the load
    const Matrix& matrix = band.matrix();
    const Tile<T> tile{.x = packed_ + band.packed_offset,
                       .weights = matrix.panel<T>(first),
                       .panel_size = size_t(matrix.depth) * kPanelWidth,
                       .runs = matrix.depth / kRun,
                       .sums = sums,
                       .resume = false,
                       .ahead = reinterpret_cast<const char*>(matrix.panel<T>(first)) + kLead,
                       .ahead_step = kPanelWidth * sizeof(T)};
    with_constant<kTileRows>(band.rows, [&](auto height) {
      constexpr int kHeight = height;
      with_constant<streams_for(kHeight)>(
          count, [&](auto panels) { multiply_tile<T, kHeight, panels>(tile); });
    });
    for (int p = 0; p < count; p++)
      finish(band, first + p, 0, band.rows, sums + p * band.rows * kPanelWidth);
  }

  // Many rows: every tile passes over one slab of one panel, and prefetches its share of the next.
  template <class T>
  void sweep_slab(const Band& band, int panel, int start, const T* next, float* sums) const {
    const Matrix& matrix = band.matrix();
    const int length = std::min(kSlab, matrix.depth - start);
    const size_t ahead_step = ceil_div(kPanelWidth * sizeof(T), band.tiles());
    for (int t = 0; t < band.tiles(); t++) {
      const int row = band.tile_start(t), height = band.tile_start(t + 1) - row;
      const Tile<T> tile{
          .x = packed_ + band.packed_offset + size_t(row) * matrix.depth + start * height,
          .weights = matrix.panel<T>(panel) + size_t(start) * kPanelWidth,
          .panel_size = 0,
          .runs = length / kRun,
          .sums = sums + (matrix.depth > kSlab ? row * kPanelWidth : 0),
          .resume = start > 0,
          .ahead = reinterpret_cast<const char*>(next) + t * length * ahead_step,
          .ahead_step = ahead_step};
      for (int r = 0; r < height; r++) {
        const float* out =
            band.product->out[band.first_row + row + r] + panel * matrix.panel_outputs;
        for (int c = 0; c < matrix.panel_outputs; c += kLanes) prefetch_far(out + c);
      }
      with_constant<kTileRows>(height, [&](auto rows) { multiply_tile<T, rows, 1>(tile); });
      if (start + length == matrix.depth) finish(band, panel, row, height, tile.sums);
    }
  }

  // Adds the bias, applies the gate, and writes a tile's sums to their place in the output.
  static void finish(const Band& band, int panel, int row, int height, const float* sums) {
    const Matrix& matrix = band.matrix();
    const float* bias = matrix.bias(panel);
    const int column = panel * matrix.panel_outputs, left = matrix.outputs - column;
    for (int r = 0; r < height; r++, sums += kPanelWidth) {
      Vec first = load(sums), second = load(sums + kLanes);
      if (bias) {
        first += load(bias);
        second += load(bias + kLanes);
      }
      float* out = band.product->out[band.first_row + row + r] + column;
      if (matrix.gated) {
        store_some(out, first * sigmoid(first) * second, left);
      } else {
        store_some(out, first, left);
        store_some(out + kLanes, second, left - kLanes);
      }
    }
  }

  ThreadPool& pool_;
  const int band_bytes_ = level2_bytes() * 3 / 8;
  Workspace workspace_;
  std::vector<Band> bands_;
  float *packed_ = nullptr, *sums_ = nullptr;
};

}  // namespace LOCKSTEP_ISA
