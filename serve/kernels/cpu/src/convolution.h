// A short causal convolution of each channel. Its state is the tail: the inputs of the last
// `taps - 1` tokens, the oldest first.
#pragma once

#include "elementary.h"
#include "state_pages.h"
#include "thread_pool.h"

namespace LOCKSTEP_ISA {

struct Convolution {
  Rows<const float> x, weight;
  const float* bias;
  bool gated;
  StatePages state;
  Rows<float> out;

  void run(ThreadPool& pool, Workspace& workspace) const {
    // Tails are copied first, so that a token may overwrite the page that its neighbours read.
    const int tail = (weight.count - 1) * out.width, pieces = ceil_div(out.width, kPiece);
    const Rows<float> tails{workspace.reserve(size_t(state.runs()) * tail), state.runs(), tail};
    pool.for_rows(state.runs(), tail, [&](int run) {
      if (!state.empty(run)) state.read(run, 0, tail, tails[run]);
    });
    pool.for_rows(out.count * pieces, kPiece * weight.count, [&](int task) {
      const int token = task / pieces, first = task % pieces * kPiece;
      convolve(token, first, std::min(out.width, first + kPiece), tails);
    });
  }

 private:
  static constexpr int kPiece = 1024;  // channels in a task

  void convolve(int token, int first, int end, Rows<const float> tails) const {
    const int run = state.run_of(token), place = token - state.query_starts[run];
    const int channels = out.width, history = weight.count - 1;
    float* const target = state.target(token);
    for (int c = first; c < end; c += kLanes) {
      const int left = end - c;
      Vec sum = load_some(bias + c, left);
      for (int tap = 0; tap <= history; tap++) {
        const Vec taken = place + tap < history
                              ? load_some(tails[run] + (place + tap) * channels + c, left)
                              : input(token - history + tap, c, left);
        sum = fma(taken, load_some(weight[tap] + c, left), sum);
        if (target && tap > 0) store_some(target + (tap - 1) * channels + c, taken, left);
      }
      const Vec y = gated ? sum * load_some(x[token] + channels + c, left) : silu(sum);
      store_some(out[token] + c, y, left);
    }
  }

  Vec input(int token, int channel, int left) const {
    const Vec leading = load_some(x[token] + channel, left);
    return gated ? leading * load_some(x[token] + 2 * out.width + channel, left) : leading;
  }
};

}  // namespace LOCKSTEP_ISA
