// The product of bfloat16 inputs and panels in a matrix unit. Sixteen words of a panel are one of
// its registers as they lie. A single row goes through it too, because it rounds in its own way.
#pragma once

#include "matrix_unit.h"
#include "operands.h"

namespace specjax {

struct MatrixTile {
  Inputs inputs;
  Index row;
  const char* const* panels;
  Index words;
  float* out;
  Index out_stride;
  Index ahead, lines;  // bytes from a panel to what is prefetched, and how much of it in each step
};

template <typename Call, int... i>
INLINE void each_of(std::integer_sequence<int, i...>, const Call& call) {
  (call(std::integral_constant<int, i>{}), ...);
}

// `tall` registers of inputs times 4 / `tall` panels. Registers 0 to 3 hold the sums, 4 and 5 the
// inputs, and 6 and 7 the panels in turn.
template <int tall>
INLINE void multiply_matrix_tile(MatrixUnit& unit, const MatrixTile& tile) {
  constexpr int wide = 4 / tall;
  constexpr auto each_sum = std::make_integer_sequence<int, 4>();
  constexpr Index line = sizeof(Word) * kPanel;
  each_of(each_sum, [&](auto sum) { unit.clear<sum>(); });

  for (Index word = 0, ahead = tile.ahead; word < tile.words; word += kSide) {
    unit.read<4>(tile.inputs.at(tile.row, word), sizeof(Word) * kBlock);
    if (tall == 2) unit.read<5>(tile.inputs.at(tile.row + kSide, word), sizeof(Word) * kBlock);
    each_of(std::make_integer_sequence<int, wide>(), [&](auto p) __attribute__((always_inline)) {
      const char* weights = tile.panels[p] + word * line;
      alignas(64) char last[kSide * line];
      if (const Index left = tile.words - word; left < kSide) {  // The inputs end in zeros too.
        std::memset(last, 0, sizeof last);
        weights = (const char*)std::memcpy(last, weights, left * line);
      }
      for (Index i = 0; i < tile.lines; ++i) fetch_for_later(tile.panels[p] + ahead + i * line);
      unit.read<6 + p % 2>(weights, line);
      unit.accumulate<p, 4, 6 + p % 2>();
      if constexpr (tall == 2) unit.accumulate<wide + p, 5, 6 + p % 2>();
    });
    ahead += tile.lines * line;
  }

  each_of(each_sum, [&](auto sum) {
    const Index row = tile.row + sum / wide * kSide;
    unit.write<sum>(tile.out + row * tile.out_stride + sum % wide * kPanel,
                    sizeof(float) * tile.out_stride);
  });
}

// out[row][0..64) = inputs[row] times the panels. It prefetches as `multiply` does.
inline void multiply_matrices(Inputs inputs, const Panels& panels, float* out, Index out_stride) {
  if (!inputs.rows || !panels.count) return;
  constexpr Index line = sizeof(Word) * kPanel;
  const Index passes = ceil_div(inputs.rows, 2 * kSide), lines = quick_ceil_div(kSide, passes);
  const Index lead = panels.later ? panels.later : line * (passes > 1 ? panels.words : 32);
  for (Index pass = 0; pass < passes; ++pass) {
    const Index row = pass * 2 * kSide, left = inputs.rows - row;
    MatrixTile tile{inputs, row,        panels.start, panels.words,
                    out,    out_stride, lead + pass * ceil_div(panels.words, kSide) * lines * line,
                    lines};
    if (left <= kSide) {
      const std::uint8_t n = left;
      MatrixUnit unit({n, n, n, n, n, n, kSide, kSide});
      multiply_matrix_tile<1>(unit, tile);
      continue;
    }
    const std::uint8_t n = std::min<Index>(left - kSide, kSide);
    MatrixUnit unit({kSide, kSide, n, n, kSide, n, kSide, kSide});
    for (Index p = 0; p < panels.count; p += 2, tile.panels += 2, tile.out += 2 * kPanel) {
      multiply_matrix_tile<2>(unit, tile);
    }
  }
}

}  // namespace specjax
