// Runs a kernel's tasks on every core, with about a microsecond between one kernel and the next.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "memory.h"

namespace LOCKSTEP_ISA {

// One turn of a waiting loop. A long wait lets others have the core.
inline void relax(int spins) {
  if (spins > 256) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Each thread starts on a contiguous share of the tasks, which lets it prefetch, and then takes
// what is left of the others'. The caller waits only for tasks that were begun, so a thread that
// is asleep or descheduled holds nobody up. Tasks must not throw.
class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {
    for (int thread = 1; thread < threads; thread++)
      helpers_.emplace_back([this, thread] { serve(thread); });
  }

  ~ThreadPool() {
    stopping_ = true;
    epoch_ += 2;
    epoch_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  int size() const { return int(shares_.size()); }

  // Calls `task(index, thread)` once for each index below `count`.
  template <class Task>
  void run(int count, const Task& task) {
    if (count == 1) return task(0, 0);
    task_ = &task;
    call_ = [](const void* f, int index, int thread) {
      (*static_cast<const Task*>(f))(index, thread);
    };
    for (int thread = 0; thread < size(); thread++) {
      shares_[thread].next.store(int64_t(count) * thread / size(), std::memory_order_relaxed);
      shares_[thread].end = int64_t(count) * (thread + 1) / size();
    }
    epoch_++;
    if (asleep_) epoch_.notify_all();
    drain(0);
    epoch_++;
    for (int spins = 0; working_; spins++) relax(spins);
  }

  // Calls `body(row)` for each row, in tasks large enough to be worth another core's time.
  template <class Body>
  void for_rows(int rows, int width, const Body& body) {
    const int step = ceil_div(8192, std::max(width, 1));
    run(ceil_div(rows, step), [&](int task, int) {
      for (int row = task * step; row < std::min(rows, (task + 1) * step); row++) body(row);
    });
  }

 private:
  struct alignas(2 * kCacheLine) Share {
    std::atomic<int> next;
    int end;
  };

  // Long enough to bridge the Python between two steps. After it an idle pool uses no CPU.
  static constexpr std::chrono::microseconds kSpinTime{1000};

  void drain(int thread) {
    for (int offset = 0; offset < size(); offset++) {
      Share& share = shares_[(thread + offset) % size()];
      while (share.next.load(std::memory_order_relaxed) < share.end)
        if (int index = share.next++; index < share.end) call_(task_, index, thread);
    }
  }

  void serve(int thread) {
    for (uint32_t seen = 0; !stopping_;) {
      wait_past(seen);
      seen = epoch_;
      if (seen % 2 == 0) continue;
      working_++;
      if (epoch_ == seen) drain(thread);  // else the job closed before we were counted
      working_--;
    }
  }

  void wait_past(uint32_t epoch) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; epoch_ == epoch && !stopping_; spins++) {
      relax(spins);
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) {
        asleep_++;
        epoch_.wait(epoch);
        asleep_--;
      }
    }
  }

  alignas(2 * kCacheLine) std::atomic<uint32_t> epoch_{0};  // odd while a job is open
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(2 * kCacheLine) std::atomic<int> working_{0}, asleep_{0};
  alignas(2 * kCacheLine) std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
};

}  // namespace LOCKSTEP_ISA
