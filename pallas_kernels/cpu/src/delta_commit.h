// The commit of a path to a delta-rule layer's state, in place.
#pragma once

#include "delta_verify.h"

namespace specjax {

struct DeltaCommit : DeltaSizes {
  const std::int32_t *path, *count;  // `path` is [batch][steps]
  Index steps;
  const float* inputs;
  float *recurrent, *recent;

  // Replays the path's changes.
  void run(const float* keys, const float* updates, const float* log_decay) const {
    // The changes of this many steps stay in the first-level cache while the state passes.
    constexpr Index kBatch = 16;
    for_each_head([&](Index b, Index head, float* state) {
      thread_local Scratch scratch;
      const Index stride = 2 * key_size + value_size + 16;
      float* changes = scratch.floats(kBatch * stride);
      for (Index first = 0; first < length(b); first += kBatch) {
        const Index taken = std::min(kBatch, length(b) - first);
        for (Index step = 0; step < taken; ++step) {
          const Index row = row_at(b, first + step), key_row = row * key_heads + head / group();
          float* to = changes + step * stride;
          decays_of(log_decay + (row * heads + head) * decays, decays, key_size, to);
          std::copy_n(keys + key_row * key_size, key_size, to + key_size);
          std::copy_n(updates + (row * heads + head) * value_size, value_size, to + 2 * key_size);
        }
        const Change change{changes, changes + key_size, changes + 2 * key_size};
        replay(state, state, key_size, value_size, change, taken, stride);
      }
    });
  }

  // The baseline's commit: a copy of the last node's snapshot.
  void restore(const float* snapshots) const {
    for_each_head([&](Index b, Index head, float* to) {
      std::copy_n(snapshots + (row_at(b, length(b) - 1) * heads + head) * state(), state(), to);
    });
  }

 private:
  Index length(Index b) const { return std::clamp<Index>(count[b], 0, steps); }

  Index row_at(Index b, Index step) const {
    return b * nodes + std::clamp<Index>(path[b * steps + step], 0, nodes - 1);
  }

  // Each head that has a path also advances an equal share of the convolution's channels.
  template <typename Advance>
  void for_each_head(const Advance& advance) const {
    Pool::instance().run(batch * heads, [&](Index task) {
      const Index b = task / heads, head = task % heads, history = taps - 1;
      if (length(b) == 0) return;
      advance(b, head, recurrent + task * state());
      const Index first = channels() * head / heads, end = channels() * (head + 1) / heads;
      float* rows = recent + b * history * channels();
      for (Index slot = 0; slot < history; ++slot) {
        const Index step = length(b) - history + slot;
        const float* from = step >= 0 ? inputs + row_at(b, step) * channels()
                                      : rows + (history + step) * channels();
        std::copy(from + first, from + end, rows + slot * channels() + first);
      }
    });
  }
};

}  // namespace specjax
