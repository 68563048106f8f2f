// The inner product that both the weight kernel and attention are made of.
//
// Each output adds its terms in the order of the columns, whatever the tile. So a row's result does
// not depend on the other rows of the pass, and a tree gives plain decoding's logits to the bit.
#pragma once

#include <array>
#include <utility>

#include "matrix_product.h"
#include "operands.h"

namespace specjax {

struct Tile {
  const float* inputs;
  Index block_stride;
  const char* const* panels;
  Index words, stride;
  float* out;
  Index out_stride;
  bool accumulate;
  Index ahead, ahead_step;  // bytes from a panel to what is prefetched, and on for each word
};

template <Mode mode, int rows, int panels>
void multiply_tile(const Tile& tile) {
  constexpr int per_panel = kPanel / kLanes, columns = panels * per_panel;
  constexpr int step = mode == kWiden ? 2 : 1;
  Floats sums[rows][columns];
#pragma GCC unroll 16
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 8
    for (int c = 0; c < columns; ++c) {
      const float* old = tile.out + r * tile.out_stride + c * kLanes;
      sums[r][c] = tile.accumulate ? load<Floats>(old) : Floats{};
    }
  }

  const char* weights[panels];
  std::copy_n(tile.panels, panels, weights);
  Index ahead = tile.ahead;
  const Index stride = tile.stride, drift = tile.ahead_step - stride;
  const float* block = tile.inputs;
  for (Index left = tile.words * step; left > 0; left -= kBlock, block += tile.block_stride) {
    for (const float *x = block, *end = x + std::min<Index>(left, kBlock); x < end; x += step) {
#pragma GCC unroll 2
      for (int half = 0; half < step; ++half) {
        const auto weight = [&](int c) __attribute__((always_inline)) {
          const char* panel = weights[c / per_panel];
          if (mode == kRows) return (Words)load_wide((const Half*)panel + c % per_panel * kLanes);
          const Words w = load<Words>((const Word*)panel + c % per_panel * kLanes);
          return mode != kWiden ? w : (Words)(half ? high_halves(w) : low_halves(w));
        };
        const auto input = [&](int r) __attribute__((always_inline)) {
          return load<Word>(x + r * kBlock + half) + Words{};
        };
        // The shorter side of the tile stays in registers while the longer one streams past.
        constexpr bool tall = rows >= columns;
        Words held[tall ? columns : rows];
#pragma GCC unroll 4
        for (int i = 0; i < (tall ? columns : rows); ++i) held[i] = tall ? weight(i) : input(i);
#pragma GCC unroll 16
        for (int j = 0; j < (tall ? rows : columns); ++j) {
          const Words passing = tall ? input(j) : weight(j);
#pragma GCC unroll 4
          for (int i = 0; i < (tall ? columns : rows); ++i) {
            Floats& sum = tall ? sums[j][i] : sums[i][j];
            if (mode == kPairs) {
              accumulate_pairs(held[i], passing, sum);
            } else if (kSpreadsInPlace && tall && j % 2) {
              accumulate((Floats)held[i], x + j * kBlock + half, sum);
            } else {
              accumulate((Floats)held[i], (Floats)passing, sum);
            }
          }
        }
        // Read the words again for their high halves: holding them would spill a sum.
        for (int p = 0; p < panels; ++p) asm volatile("" : "+r"(weights[p]));
      }
#pragma GCC unroll 4
      for (int p = 0; p < panels; ++p) {
        if (mode != kRows) __builtin_prefetch(weights[p] + ahead);
        if (mode == kRows && p % 2 == 0) fetch_for_later(weights[p] + ahead);
        weights[p] += stride;
      }
      ahead += drift;
    }
  }

#pragma GCC unroll 16
  for (int r = 0; r < rows; ++r) {
#pragma GCC unroll 8
    for (int c = 0; c < columns; ++c)
      store(tile.out + r * tile.out_stride + c * kLanes, sums[r][c]);
  }
}

// Tiles are as large as the registers allow: 32 of them with AVX-512, and otherwise 16.
constexpr int kTileRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 2;
constexpr int panels_at_once(Index rows) {
  if (kLanes == 16) return rows <= 6 ? 4 : 2;
  return kLanes < 8 || rows > 3 ? 1 : rows > 1 ? 2 : 4;
}

// The most rows that one pass over the panels serves.
constexpr int kPassRows = SPECJAX_MATRIX ? kSide : kTileRows;

using TileFunction = void (*)(const Tile&);

template <Mode mode, int... rows>
constexpr std::array<TileFunction, kTileRows> tiles(std::integer_sequence<int, rows...>) {
  return {multiply_tile<mode, rows + 1, panels_at_once(rows + 1)>...};
}

inline TileFunction tile_function(Mode mode, Index rows) {
  constexpr auto each = std::make_integer_sequence<int, kTileRows>();
  static constexpr std::array<TileFunction, kTileRows> table[] = {
      tiles<kFloat>(each), tiles<kWiden>(each), tiles<kNarrow>(each), tiles<kRows>(each)};
  return table[mode][rows - 1];
}

// out[row][0..64) = (or +=) inputs[row] times the panels.
//
// A few rows are bound by memory, which is fastest along several streams with a short lead. More
// rows want a longer one. Several passes are bound by arithmetic, and meanwhile fetch the panels
// that lie next.
inline void multiply(Mode mode, Inputs inputs, const Panels& panels, float* out, Index out_stride,
                     bool accumulate) {
  if (SPECJAX_MATRIX && mode == kPairs && !accumulate) {
    return multiply_matrices(inputs, panels, out, out_stride);
  }
  const Index line = panels.stride;
  const Index passes = ceil_div(inputs.rows, kTileRows), step = quick_ceil_div(line, passes);
  const Index lines = passes > 1 ? panels.words : 3 * inputs.rows > kTileRows ? 32 : 8;
  const Index lead = panels.later ? panels.later : line * lines;
  for (Index pass = 0, row = 0; pass < passes; ++pass) {
    const Index rows = quick_ceil_div(inputs.rows - row, passes - pass);
    for (Index p = 0; p < panels.count; p += panels_at_once(rows)) {
      tile_function(mode, rows)({inputs.at(row, 0), inputs.rows * kBlock, panels.start + p,
                                 panels.words, line, out + row * out_stride + p * kPanel,
                                 out_stride, accumulate, lead + pass * panels.words * step, step});
    }
    row += rows;
  }
}

}  // namespace specjax
