// The two sides of a product: rows of inputs, and panels of weights or keys.
#pragma once

#include "vectors.h"

namespace specjax {

constexpr int kPanel = 16;  // outputs in a panel; see packing.py
constexpr int kGroup = 4;   // panels in one call of `multiply`
constexpr int kBlock = 64;  // words of one input row that lie together
constexpr Index kRowStride = kGroup * kPanel;  // of the sums of a product with weights

enum Mode {
  kFloat,  // float32 panels, float32 inputs
  kWiden,  // bfloat16 panels, float32 inputs
  kPairs,  // bfloat16 panels, bfloat16 inputs
  kRows,   // bfloat16 rows as they are, without pairing, and float32 inputs
};

// The mode for bfloat16 on both sides.
constexpr Mode kNarrow = SPECJAX_PAIRS ? kPairs : kWiden;

// Input rows as [block][row][kBlock], so that a tile finds its rows at constant offsets.
struct Inputs {
  float* data;
  Index rows;

  static Index size(Index rows, Index width) { return ceil_div(width, kBlock) * rows * kBlock; }
  float* at(Index row, std::size_t word) const {
    return data + (word / kBlock * rows + row) * kBlock + word % kBlock;
  }

  // Fills a row with `value(column)`, rounded to bfloat16 if asked, and padded to whole pairs.
  template <typename Value>
  void fill(Index row, Index width, Mode mode, bool round, const Value& value) const {
    const Index per_block = mode == kPairs ? 2 * kBlock : kBlock;
    for (Index first = 0; first < width; first += per_block) {
      const Index count = std::min(per_block, width - first);
      float* __restrict to = at(row, first / per_block * kBlock);
      Half half;
      if (mode == kPairs) {
        Half halves[2 * kBlock] = {};
        for (Index i = 0; i < count; ++i) narrow(value(first + i), halves[i]);
        std::memcpy(to, halves, sizeof halves);
        continue;
      }
      if (round) {
        for (Index i = 0; i < count; ++i) narrow(value(first + i), half), to[i] = widen(half);
      } else {
        for (Index i = 0; i < count; ++i) to[i] = value(first + i);
      }
      if (count % 2) to[count] = 0;
    }
  }
};

// Into the second cache, which keeps more requests under way than the first.
INLINE void fetch_for_later(const void* line) { __builtin_prefetch(line, 0, 2); }

// Panels of `words` steps, `stride` bytes apart. All kGroup pointers are valid, but only the
// results of the first `count` are wanted.
struct Panels {
  const char* start[kGroup];
  Index count, words, stride = sizeof(Word) * kPanel;
  Index later = 0;  // if the panels are cached already, the bytes from them to what is read next
};

}  // namespace specjax
