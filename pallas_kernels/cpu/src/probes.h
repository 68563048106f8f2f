// Work that measures the machine's limits, with the kernels' own threads and instructions.
#pragma once

#include "matrix_unit.h"
#include "pool.h"

namespace specjax {

// Reads `bytes` once, each thread along `streams` places at a time.
inline void read_memory(const char* memory, Index bytes, Index streams) {
  constexpr Index piece = 1 << 16;
  const Index pieces = bytes / streams / piece;
  Pool::instance().run(pieces, [&](Index i) {
    Words seen{};
    for (Index offset = i * piece; offset < (i + 1) * piece; offset += 64) {
      for (Index stream = 0; stream < streams; ++stream) {
        const char* line = memory + stream * pieces * piece + offset;
        __builtin_prefetch(line + 256);
        seen |= load<Words>(line);
      }
    }
    volatile Words sink = seen;
  });
}

inline double multiply_in_matrix_unit(Index repeats) {
  const Index tasks = 16 * Pool::instance().threads();
  Pool::instance().run(tasks, [&](Index) {
    MatrixUnit unit({kSide, kSide, kSide, kSide, kSide, kSide, kSide, kSide});
    for (Index i = 0; i < repeats; ++i) {
      unit.accumulate<0, 4, 6>(), unit.accumulate<1, 4, 7>();
      unit.accumulate<2, 5, 6>(), unit.accumulate<3, 5, 7>();
    }
  });
  return 4.0 * kSide * kSide * kSide * 4 * repeats * tasks;
}

// Multiplies and adds in registers, as fast as bfloat16 products go. Returns the operations done.
inline double multiply_in_registers(Index repeats) {
  if (SPECJAX_MATRIX) return multiply_in_matrix_unit(ceil_div(repeats, 8));
  constexpr int chains = kLanes == 16 ? 24 : 12;
  const Index tasks = 16 * Pool::instance().threads();
  Pool::instance().run(tasks, [&](Index task) {
    volatile float source = 0.5f;
    const Floats half = splat(source);
    Floats sums[chains];
    for (Floats& sum : sums) sum = splat(source);
    for (Index i = 0; i < repeats; ++i) {
#pragma GCC unroll 24
      for (int c = 0; c < chains; ++c) {
        if (SPECJAX_PAIRS) accumulate_pairs((Words)half, (Words)half, sums[c]);
        if (!SPECJAX_PAIRS) accumulate(half, half, sums[c]);
      }
    }
    Floats total{};
#pragma GCC unroll 24
    for (int c = 0; c < chains; ++c) total += sums[c];
    source = lane_sum(total);
  });
  return (SPECJAX_PAIRS ? 4.0 : 2.0) * kLanes * chains * repeats * tasks;
}

}  // namespace specjax
