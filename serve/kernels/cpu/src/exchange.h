// Collectives between processes on one machine, through shared memory. A tiny all-reduce over
// sockets takes about a millisecond, and a step makes two for every layer.
#pragma once

#include <unistd.h>

#include <span>
#include <stdexcept>
#include <system_error>

#include "norm.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

// In a round, every rank posts some rows and then reads everyone's. Rounds alternate between two
// buffers: a rank that can post round n + 2 has seen all the others finish reading round n.
class Exchange {
 public:
  const int rank, size;

  // Every rank passes the same, initially empty, file.
  Exchange(int descriptor, int rank, int size) : rank(rank), size(size) {
    if (rank < 0 || rank >= size) throw std::invalid_argument("the rank is outside its group");
    const size_t bytes = size * sizeof(Mailbox);
    void* base = ftruncate(descriptor, bytes)
                     ? MAP_FAILED
                     : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (base == MAP_FAILED)
      throw std::system_error(errno, std::generic_category(), "shared memory");
    boxes_.reset(static_cast<Mailbox*>(base), [bytes](Mailbox* boxes) { munmap(boxes, bytes); });
  }

  // Adds in the order of the ranks, so all get the same bits, whatever the number of rows.
  void all_reduce(Rows<float> x, ThreadPool& pool) {
    in_rounds(x, x.width, pool, [&](int row, int offset) {
      std::copy_n(posted(0) + offset, x.width, x[row]);
      for (int other = 1; other < size; other++)
        add_scaled(x[row], posted(other) + offset, 1, x.width);
    });
  }

  void all_gather(Rows<const float> x, std::span<const int> widths, Rows<float> out,
                  ThreadPool& pool) {
    in_rounds(x, std::ranges::max(widths), pool, [&](int row, int offset) {
      float* to = out[row];
      for (int other = 0; other < size; other++)
        to = std::copy_n(posted(other) + offset, widths[other], to);
    });
  }

 private:
  static constexpr int kFloats = 1 << 18;

  struct Mailbox {
    alignas(2 * kCacheLine) std::atomic<uint64_t> rounds;
    alignas(2 * kCacheLine) float buffers[2][kFloats];
  };

  float* posted(int by) const { return boxes_[by].buffers[round_ % 2]; }

  template <class Read>
  void in_rounds(Rows<const float> x, int stride, ThreadPool& pool, const Read& read) {
    if (stride <= 0 || stride > kFloats)
      throw std::invalid_argument("a row does not fit the mailbox");
    for (int first = 0; first < x.count; first += kFloats / stride) {
      const int rows = std::min(kFloats / stride, x.count - first);
      round_++;
      pool.for_rows(rows, stride,
                    [&](int r) { std::copy_n(x[first + r], x.width, posted(rank) + r * stride); });
      boxes_[rank].rounds = round_;
      for (int other = 0; other < size; other++) wait_for(boxes_[other]);
      pool.for_rows(rows, stride, [&](int r) { read(first + r, r * stride); });
    }
  }

  // Has no time limit: if a rank dies, its supervisor ends the others.
  void wait_for(const Mailbox& box) const {
    constexpr int kPatience = 50'000;
    for (int spins = 0; box.rounds < round_; spins = std::min(spins + 1, kPatience))
      spins < kPatience ? relax(spins)
                        : std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

  std::shared_ptr<Mailbox[]> boxes_;
  uint64_t round_ = 0;
};

}  // namespace LOCKSTEP_ISA
