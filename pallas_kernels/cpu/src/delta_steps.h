// The arithmetic of the delta rule on one head's state, of `keys` rows.
//
// Every element takes the same operations in the same order, whichever function or block it falls
// to. So a node's output and a committed state are those of plain decoding to the bit.
#pragma once

#include <type_traits>

#include "product.h"

namespace specjax {

constexpr int kStrip = 4;  // vectors of columns in a strip, which stays in the first-level cache

// Calls `run(vectors, column)` over a row, in blocks of `most` vectors and then of a panel.
template <int most, typename Run>
INLINE void in_blocks(Index width, const Run& run) {
  Index column = 0;
  for (; column + most * kLanes <= width; column += most * kLanes) {
    run(std::integral_constant<int, most>{}, column);
  }
  for (; column < width; column += kPanel) {
    run(std::integral_constant<int, kPanel / kLanes>{}, column);
  }
}

INLINE Floats sigmoid_of(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

// The decay of each row, from the logarithm of each or of all.
INLINE void decays_of(const float* logs, Index count, Index keys, float* to) {
  if (count == 1) return (void)std::fill_n(to, keys, exponential(splat(*logs))[0]);
  for (Index i = 0; i < keys; i += kLanes) store(to + i, exponential(load<Floats>(logs + i)));
}

// What a node does to a state: each row is scaled by its decay and gains `key * update`.
struct Change {
  const float *decay, *key, *update;
};

INLINE Floats changed(Floats state, Floats decay, Floats key, Floats update) {
  return multiply_add(key, update, decay * state);
}

struct Rows {
  const float* data;
  Index stride;
};

// A strip's products with a key and with a query. Prefetches as much from `ahead` as it reads.
template <int vectors, bool prefetches>
INLINE void recall(Rows state, Index keys, const float* key, const float* query, const float* ahead,
                   Floats (&recalled)[vectors], Floats (&seen)[vectors]) {
  for (int v = 0; v < vectors; ++v) recalled[v] = seen[v] = Floats{};
  for (Index row = 0; row < keys; ++row) {
    const Floats k = splat(key[row]), q = splat(query[row]);
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      if (prefetches && v * kLanes % 16 == 0) {
        __builtin_prefetch(ahead + (row * vectors + v) * kLanes, 0, 2);
      }
      const Floats values = load<Floats>(state.data + row * state.stride + v * kLanes);
      accumulate(k, values, recalled[v]);
      accumulate(q, values, seen[v]);
    }
  }
}

// Writes a changed strip to `to`, with no gaps between rows. That may be where it came from.
template <int vectors>
INLINE void change_strip(Rows state, Index keys, Change change, float* to) {
  Floats update[vectors];
  for (int v = 0; v < vectors; ++v) update[v] = load<Floats>(change.update + v * kLanes);
  for (Index row = 0; row < keys; ++row) {
    const Floats decay = splat(change.decay[row]), key = splat(change.key[row]);
#pragma GCC unroll 8
    for (int v = 0; v < vectors; ++v) {
      const Floats values = load<Floats>(state.data + row * state.stride + v * kLanes);
      store(to + (row * vectors + v) * kLanes, changed(values, decay, key, update[v]));
    }
  }
}

// Takes a whole state through `steps` changes that lie `stride` apart, in one pass over memory.
inline void replay(const float* from, float* to, Index keys, Index values, Change first,
                   Index steps, Index stride) {
  constexpr Index kAhead = 1024;
  for (Index row = 0; row < keys; ++row) {
    in_blocks<8>(values, [&](auto vectors, Index column) __attribute__((always_inline)) {
      const Index offset = row * values + column;
      Floats state[vectors];
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) {
        if (v * kLanes % 16 == 0) __builtin_prefetch(from + offset + v * kLanes + kAhead);
        state[v] = load<Floats>(from + offset + v * kLanes);
      }
      for (Index at = 0; at < steps * stride; at += stride) {
        const Floats decay = splat(first.decay[at + row]), key = splat(first.key[at + row]);
#pragma GCC unroll 8
        for (int v = 0; v < vectors; ++v) {
          const Floats update = load<Floats>(first.update + at + column + v * kLanes);
          state[v] = changed(state[v], decay, key, update);
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < vectors; ++v) store(to + offset + v * kLanes, state[v]);
    });
  }
}

}  // namespace specjax
