// The small steps around attention: splitting heads, and committing rows to the cache.
#pragma once

#include "pool.h"

namespace specjax {

struct HeadNorm {
  const float* weight;  // may be null
  float eps;
};

template <typename Element>
struct RotaryHeads {
  const float* projected;  // [batch][nodes][heads + 2 * kv_heads][head_size]
  const float *cos, *sin;  // [batch][nodes][pairs]
  HeadNorm query_norm, key_norm, value_norm;
  Index batch, nodes, heads, kv_heads, head_size, pairs;
  Element* queries;        // [batch][nodes][heads][head_size]
  Element *keys, *values;  // [batch][kv_heads][nodes][head_size]

  void run() const {
    Pool::instance().run(ceil_div(batch * nodes, kRowsPerTask), [&](Index task) {
      split(task * kRowsPerTask, std::min((task + 1) * kRowsPerTask, batch * nodes));
    });
  }

 private:
  static constexpr Index kRowsPerTask = 16;

  void split(Index first, Index end) const {
    thread_local Scratch scratch;
    float* normed = scratch.floats(head_size);
    const float* from = projected + first * (heads + 2 * kv_heads) * head_size;
    for (Index row = first; row < end; ++row) {
      const auto kv_offset = [&](Index head) {
        return ((row / nodes * kv_heads + head) * nodes + row % nodes) * head_size;
      };
      for (Index head = 0; head < heads; ++head, from += head_size) {
        rotate(normalise(from, query_norm, normed), row,
               queries + (row * heads + head) * head_size);
      }
      for (Index head = 0; head < kv_heads; ++head, from += head_size) {
        rotate(normalise(from, key_norm, normed), row, keys + kv_offset(head));
      }
      for (Index head = 0; head < kv_heads; ++head, from += head_size) {
        Element* __restrict to = values + kv_offset(head);
        const float* value = normalise(from, value_norm, normed);
        for (Index i = 0; i < head_size; ++i) narrow(value[i], to[i]);
      }
    }
  }

  const float* normalise(const float* x, HeadNorm norm, float* __restrict to) const {
    if (!norm.weight) return x;
    const float scale = rms_scale(x, head_size, norm.eps);
    for (Index i = 0; i < head_size; ++i) to[i] = x[i] * scale * norm.weight[i];
    return to;
  }

  void rotate(const float* x, Index row, Element* __restrict to) const {
    const float *c = cos + row * pairs, *s = sin + row * pairs, *partner = x + pairs;
    for (Index i = 0; i < pairs; ++i) narrow(x[i] * c[i] - partner[i] * s[i], to[i]);
    for (Index i = 0; i < pairs; ++i) narrow(partner[i] * c[i] + x[i] * s[i], to[pairs + i]);
    for (Index i = 2 * pairs; i < head_size; ++i) narrow(x[i], to[i]);
  }
};

struct AppendRows {
  const std::int32_t *start, *rows, *count;  // `rows` is [batch][path]
  Index batch, kv_heads, capacity, nodes, path, row_bytes;
  bool ring;

  void run(const char* fresh, char* cache) const {
    for (Index head = 0; head < batch * kv_heads; ++head) {
      const Index b = head / kv_heads;
      for (Index step = 0; step < std::min<Index>(count[b], path); ++step) {
        const Index position = Index{start[b]} + step, slot = ring ? position % capacity : position;
        const Index node = std::clamp<Index>(rows[b * path + step], 0, nodes - 1);
        if (slot < 0 || slot >= capacity) continue;
        std::memcpy(cache + (head * capacity + slot) * row_bytes,
                    fresh + (head * nodes + node) * row_bytes, row_bytes);
      }
    }
  }
};

}  // namespace specjax
