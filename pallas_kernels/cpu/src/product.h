// The inner product that both the weight kernel and attention are made of.
//
// Each output adds its terms in the order of the columns, whatever the tile. So a row's result does
// not depend on the other rows of the pass, and a tree gives plain decoding's logits to the bit.
#pragma once

#include <array>
#include <utility>

#include "vectors.h"

namespace specjax {

constexpr int kPanel = 16;  // outputs in a panel; see packing.py
constexpr int kBlock = 64;  // words of one input row that lie together

enum Mode {
  kFloat,  // float32 panels, float32 inputs
  kWiden,  // bfloat16 panels, float32 inputs
  kPairs,  // bfloat16 panels, bfloat16 inputs
};

// The mode for bfloat16 on both sides.
constexpr Mode kNarrow = SPECJAX_PAIRS ? kPairs : kWiden;

// Input rows as [block][row][kBlock], so that a tile finds its rows at constant offsets.
struct Inputs {
  float* data;
  Index rows;

  static Index size(Index rows, Index width) { return ceil_div(width, kBlock) * rows * kBlock; }
  float* at(Index row, Index word) const {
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

struct Tile {
  const float* inputs;
  Index block_stride;
  const Word* panels[2];
  Index words;
  float* out;
  Index out_stride;
  bool accumulate;
  const char* ahead[2];  // memory to prefetch, `ahead_step` bytes for each word
  Index ahead_step;
};

template <Mode mode, int rows, int panels>
void multiply_tile(const Tile& tile) {
  constexpr int per_panel = kPanel / kLanes, columns = panels * per_panel;
  constexpr int step = mode == kWiden ? 2 : 1;
  Floats sums[rows][columns];
#pragma GCC unroll 16
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < columns; ++c) {
      const float* old = tile.out + r * tile.out_stride + c * kLanes;
      sums[r][c] = tile.accumulate ? load<Floats>(old) : Floats{};
    }
  }

  const Word* weights[2] = {tile.panels[0], tile.panels[1]};
  const char* ahead[2] = {tile.ahead[0], tile.ahead[1]};
  const Index ahead_step = tile.ahead_step;
  const float* block = tile.inputs;
  for (Index left = tile.words * step; left > 0; left -= kBlock, block += tile.block_stride) {
    for (const float *x = block, *end = x + std::min<Index>(left, kBlock); x < end; x += step) {
#pragma GCC unroll 2
      for (int half = 0; half < step; ++half) {
        Words w[columns];
#pragma GCC unroll 4
        for (int c = 0; c < columns; ++c) {
          w[c] = load<Words>(weights[c / per_panel] + c % per_panel * kLanes);
          if (mode == kWiden) w[c] = (Words)(half ? high_halves(w[c]) : low_halves(w[c]));
        }
#pragma GCC unroll 16
        for (int r = 0; r < rows; ++r) {
          const float* input = x + r * kBlock + half;
#pragma GCC unroll 4
          for (int c = 0; c < columns; ++c) {
            sums[r][c] = mode == kPairs
                             ? multiply_add_pairs(w[c], load<Word>(input) + Words{}, sums[r][c])
                             : multiply_add((Floats)w[c], splat(*input), sums[r][c]);
          }
        }
        // Read the words again for their high halves: holding them would spill a sum.
        asm volatile("" : "+r"(weights[0]));
      }
#pragma GCC unroll 2
      for (int p = 0; p < panels; ++p) {
        __builtin_prefetch(ahead[p]);
        ahead[p] += ahead_step;
        weights[p] += kPanel;
      }
    }
  }

#pragma GCC unroll 16
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < columns; ++c) store(tile.out + r * tile.out_stride + c * kLanes, sums[r][c]);
  }
}

// Tiles are as large as the registers allow: 32 of them with AVX-512, and otherwise 16.
constexpr int kTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 2;
constexpr int panels_at_once(Index rows) { return kLanes == 16 || (kLanes == 8 && rows <= 2) ? 2 : 1; }

using TileFunction = void (*)(const Tile&);

template <Mode mode, int... rows>
constexpr std::array<TileFunction, kTileRows> tiles(std::integer_sequence<int, rows...>) {
  return {multiply_tile<mode, rows + 1, panels_at_once(rows + 1)>...};
}

inline TileFunction tile_function(Mode mode, Index rows) {
  constexpr auto each = std::make_integer_sequence<int, kTileRows>();
  static constexpr std::array<TileFunction, kTileRows> table[] = {
      tiles<kFloat>(each), tiles<kWiden>(each), tiles<kNarrow>(each)};
  return table[mode][rows - 1];
}

struct PanelPair {
  const Word* first;
  const Word* second;
};

// out[row][0..32) = (or +=) inputs[row] times two panels of `words` words per output.
// `ahead` is prefetched evenly over the work, so that memory stays busy while the cores compute.
inline void multiply(Mode mode, Inputs inputs, PanelPair panels, Index words, float* out,
                     Index out_stride, bool accumulate, PanelPair ahead) {
  const Index passes = ceil_div(inputs.rows, kTileRows);
  const Index step = ceil_div(sizeof(Word) * kPanel, passes);
  for (Index pass = 0, row = 0; pass < passes; ++pass) {
    const Index rows = ceil_div(inputs.rows - row, passes - pass), done = pass * words * step;
    Tile tile{inputs.at(row, 0),
              inputs.rows * kBlock,
              {panels.first, panels.second},
              words,
              out + row * out_stride,
              out_stride,
              accumulate,
              {(const char*)ahead.first + done, (const char*)ahead.second + done},
              step};
    const TileFunction function = tile_function(mode, rows);
    function(tile);
    if (panels_at_once(rows) == 1) {
      tile.panels[0] = tile.panels[1];
      tile.ahead[0] = tile.ahead[1];
      tile.out += kPanel;
      function(tile);
    }
    row += rows;
  }
}

}  // namespace specjax
