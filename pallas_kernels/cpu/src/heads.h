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
      const Index b = quick_div(row, nodes), node = row - b * nodes;
      const auto kv_offset = [&](Index head) {
        return ((b * kv_heads + head) * nodes + node) * head_size;
      };
      for (Index head = 0; head < heads; ++head, from += head_size) {
        rotate(normalise(from, query_norm, normed), row,
               queries + (row * heads + head) * head_size);
      }
      for (Index head = 0; head < kv_heads; ++head, from += head_size) {
        rotate(normalise(from, key_norm, normed), row, keys + kv_offset(head));
      }
      for (Index head = 0; head < kv_heads; ++head, from += head_size) {
        const float* value = normalise(from, value_norm, normed);
        put(values + kv_offset(head), head_size, [=](Index i) { return value[i]; });
      }
    }
  }

  const float* normalise(const float* x, HeadNorm norm, float* __restrict to) const {
    if (!norm.weight) return x;
    const float scale = rms_scale(x, head_size, norm.eps);
    for (Index i = 0; i < head_size; ++i) to[i] = x[i] * scale * norm.weight[i];
    return to;
  }

  void rotate(const float* x, Index row, Element* to) const {
    const float *c = cos + row * pairs, *s = sin + row * pairs, *partner = x + pairs;
    const float* rest = partner + pairs;
    put(to, pairs, [=](Index i) { return x[i] * c[i] - partner[i] * s[i]; });
    put(to + pairs, pairs, [=](Index i) { return partner[i] * c[i] + x[i] * s[i]; });
    put(to + 2 * pairs, head_size - 2 * pairs, [=](Index i) { return rest[i]; });
  }

  // In runs of a constant length, because a head is too short for a compiler's widest loop.
  template <typename Value>
  static INLINE void put(Element* __restrict to, Index count, const Value& value) {
    Index first = 0;
    for (; first + 32 <= count; first += 32) {
      for (Index i = first; i < first + 32; ++i) narrow(value(i), to[i]);
    }
    for (Index i = first; i < count; ++i) narrow(value(i), to[i]);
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
