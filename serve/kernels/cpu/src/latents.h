// Turns a page of latents from the layout of keys into that of values. See `KVCache`.
//
// A cell is one element, or for integers two elements of each of two positions. So the page is
// transposed as a matrix of cells, and each cell within itself.
#pragma once

#include <utility>

#include "attention_arithmetic.h"

namespace LOCKSTEP_ISA {

template <class T>
class LatentTransposer {
  static constexpr int kStep = Arithmetic<T>::kStep, kCellBytes = kStep * kStep * sizeof(T);
  // Of a square of cells, which spans no more positions than the usual block has.
  static constexpr int kSide = std::min<int>(16 / kStep, sizeof(Vec) / kCellBytes);

  using Cell = std::conditional_t<kCellBytes == 8, uint64_t,
                                  std::conditional_t<kCellBytes == 4, uint32_t, uint16_t>>;
  typedef Cell Row __attribute__((vector_size(kSide * kCellBytes)));

 public:
  // `from` is [size, block_size], and `to` is [block_size, stride].
  static void run(const T* from, int size, int block_size, T* to, int stride) {
    if (size % (kSide * kStep) || block_size % (kSide * kStep))
      return one_by_one(from, size, block_size, to, stride);
    for (int d = 0; d < size; d += kSide * kStep)
      for (int p = 0; p < block_size; p += kSide * kStep)
        square(from + d * block_size + p * kStep, block_size * kStep, to + p * stride + d * kStep,
               stride * kStep);
  }

 private:
  // The partner that an odd block's last position lacks is 0, as in the cache.
  static void one_by_one(const T* from, int size, int block_size, T* to, int stride) {
    for (int p = 0; p < round_up(block_size, kStep); p++)
      for (int d = 0; d < size; d++)
        to[(p / kStep * stride + d) * kStep + p % kStep] =
            p < block_size ? from[(d / kStep * block_size + p) * kStep + d % kStep] : T{};
  }

  // Interleaving the upper half of the rows with the lower, log2(kSide) times, transposes them.
  static void square(const T* from, int from_stride, T* to, int to_stride) {
    constexpr auto kCells = std::make_index_sequence<kSide>{};
    Row rows[kSide], zipped[kSide];
    unrolled<kSide>([&](int r) { rows[r] = load_as<Row>(from + r * from_stride); });
    unrolled<std::countr_zero(unsigned(kSide))>([&](int) {
      unrolled<kSide / 2>([&](int r) {
        zipped[2 * r] = zip<0>(rows[r], rows[r + kSide / 2], kCells);
        zipped[2 * r + 1] = zip<kSide / 2>(rows[r], rows[r + kSide / 2], kCells);
      });
      unrolled<kSide>([&](int r) { rows[r] = zipped[r]; });
    });
    unrolled<kSide>([&](int r) {
      const Row row = transpose_cells(rows[r]);
      std::memcpy(to + r * to_stride, &row, sizeof row);
    });
  }

  template <int First, size_t... I>
  static Row zip(Row a, Row b, std::index_sequence<I...>) {
    return Row{(I % 2 ? b[First + I / 2] : a[First + I / 2])...};
  }

  // Exchanges the second and third of each cell's four elements.
  static Row transpose_cells(Row row) {
    if constexpr (kStep == 2) {
      constexpr int kBits = 8 * sizeof(T);
      const Row difference = (row ^ row >> kBits) & ((Cell{1} << kBits) - 1) << kBits;
      row ^= difference | difference << kBits;
    }
    return row;
  }
};

}  // namespace LOCKSTEP_ISA
