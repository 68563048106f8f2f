// Narrow weights as narrow_packing.py lays them out, and their product in float32.
#pragma once

#include "integers.h"
#include "product.h"

namespace specjax {

enum Kind { kWide, kInt4, kInt8, kFp8 };

INLINE Floats as_floats(Integers values) { return __builtin_convertvector(values, Floats); }

struct Header {
  Floats scale, zero;
};

struct Coding {
  Kind kind;
  Index group;
  bool compact;

  Index block() const { return group << compact; }  // the columns after each word of headers
  Index per_word() const { return kind == kInt4 ? 8 : 4; }
  Index words(Index columns) const {
    return ceil_div(columns, block()) * (1 + block() / per_word());
  }

  // `half` chooses between two compact headers.
  INLINE Header header(Words bits, Index half) const {
    if (compact) bits = half ? bits >> 16 : bits & 0xffff;
    const Words zero = bits & Word(kind == kInt4 ? 15 : kind == kInt8 ? 255 : 0);
    bits ^= zero;
    return {(Floats)(compact ? bits << 15 : bits), as_floats((Integers)zero)};
  }
};

// The E4M3 value in each word's highest byte, without float32's subnormals, which XLA flushes.
INLINE Floats fp8_value(Words words) {
  const Floats normal = (Floats)((words >> 4 & 0x07f00000) + (120 << 23));
  const Floats subnormal = multiply_add(normal, splat(2), splat(-1.0f / 64));
  return (Floats)((Words)(normal < subnormal ? normal : subnormal) | (words & 0x80000000u));
}

// Writes the weights of 32 columns from `column` on, as a float32 panel.
template <Kind kind>
void widen_run(const Coding& coding, const Word* panel, Index column, float* to) {
  constexpr int per_word = kind == kInt4 ? 8 : 4;
  const Index block = quick_div(column, coding.block()), within = column - block * coding.block();
  const Word* headers = panel + block * (1 + coding.block() / per_word) * kPanel;
  const Word* codes = headers + (1 + within / per_word) * kPanel;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const auto [scale, zero] = coding.header(load<Words>(headers + lane), within / 32);
    for (int word = 0; word < 32 / per_word; ++word) {
      const Words packed = load<Words>(codes + word * kPanel + lane);
      __builtin_prefetch(codes + (word + 32) * kPanel);
#pragma GCC unroll 8
      for (int i = 0; i < per_word; ++i) {
        const Words code = packed >> (i % 4 * 8 + i / 4 * 4) & (kind == kInt4 ? 15 : 255);
        const Floats value =
            kind == kFp8 ? fp8_value(packed << (24 - i % 4 * 8)) : as_floats((Integers)code) - zero;
        store(to + (word * per_word + i) * kPanel + lane, value * scale);
      }
    }
  }
}

// Like `multiply`. A block of the weights at a time is widened, and stays in the first cache.
inline void multiply_widened(const Coding& coding, Inputs inputs, Index columns,
                             const Panels& panels, float* out) {
  alignas(64) float wide[kGroup][kBlock * kPanel];
  const auto widen = coding.kind == kInt4   ? widen_run<kInt4>
                     : coding.kind == kInt8 ? widen_run<kInt8>
                                            : widen_run<kFp8>;
  Panels block{{}, panels.count, 0};
  for (Index p = 0; p < kGroup; ++p) block.start[p] = (const char*)wide[p < panels.count ? p : 0];
  for (Index first = 0; first < columns; first += kBlock) {
    block.words = std::min<Index>(kBlock, columns - first);
    for (Index p = 0; p < panels.count; ++p) {
      for (Index run = 0; run < block.words; run += 32) {
        widen(coding, (const Word*)panels.start[p], first + run, wide[p] + run * kPanel);
      }
    }
    multiply(kFloat, {inputs.at(0, first), inputs.rows}, block, out, kRowStride, first > 0);
  }
}

}  // namespace specjax
