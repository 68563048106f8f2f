// The product of integer codes and inputs that are rounded to integers too.
//
// Inputs are rounded by spans of columns, each to its own scale: to 8 bits against codes of 4, and
// to 16 against codes of 8. A span's sum is exact, and each output adds its spans in order. So, as
// in product.h, a row's result does not depend on the other rows of the pass.
#pragma once

#include "narrow.h"

namespace specjax {

// The words of one row's span, which are stored as [span][row]: the scale, minus the sum of the
// rounded inputs, and the integers.
constexpr Index span_words(Kind kind) { return 2 + (kind == kInt4 ? 32 / 4 : 64 / 2); }

inline Index span_columns(const Coding& coding) {
  return coding.kind == kInt4 ? 32 : std::min<Index>(coding.group, 64);
}

template <Kind kind, int count>
INLINE void round_span(const float* values, float* to) {
  using Integer = std::conditional_t<kind == kInt4, std::int8_t, std::int16_t>;
  constexpr float limit = kind == kInt4 ? 127 : 32767;
  std::int32_t bits = 0, sum = 0, whole[count];  // By their bits, NaN is the largest of values.
  for (int i = 0; i < count; ++i) bits = std::max(bits, load<std::int32_t>(values + i) & INT32_MAX);
  const float largest = load<float>(&bits), inverse = largest > 1e-30f ? limit / largest : 0;
  for (int i = 0; i < count; ++i) {
    const float shifted = values[i] * inverse + 12582912.0f;  // See `exponential`.
    sum += whole[i] = std::int16_t(load<Word>(&shifted));
  }
  Integer integers[count];
  for (int i = 0; i < count; i += 4) {  // A mask finds a word's even bytes, and a shift its odd.
    integers[i] = whole[i], integers[i + 3] = whole[i + 3];
    integers[i + 1] = whole[i + 1 + (kind == kInt8)];
    integers[i + 2] = whole[i + 2 - (kind == kInt8)];
  }
  to[0] = largest / limit, to[1] = to[0] * -sum;
  std::memcpy(to + 2, integers, sizeof integers);
}

template <Kind kind, int count, typename Value>
void round_spans(Inputs rows, Index row, Index width, const Value& value) {
  float* to = rows.data + row * span_words(kind);
  for (Index first = 0; first < width; first += count, to += rows.rows * span_words(kind)) {
    float values[count];
    if (first + count <= width) {
      for (Index i = 0; i < count; ++i) values[i] = value(first + i);
    } else {
      for (Index i = 0; i < count; ++i) values[i] = first + i < width ? value(first + i) : 0;
    }
    round_span<kind, count>(values, to);
  }
}

// Like `Inputs::fill`.
template <typename Value>
void fill_integers(const Coding& coding, Inputs rows, Index row, Index width, const Value& value) {
  if (coding.kind == kInt4) return round_spans<kInt4, 32>(rows, row, width, value);
  if (coding.group == 32) return round_spans<kInt8, 32>(rows, row, width, value);
  round_spans<kInt8, 64>(rows, row, width, value);
}

struct IntegerTile {
  Coding coding;
  const float* inputs;
  Index span_stride, spans;
  const Panels& panels;
  float* out;
  Index ahead, drift;  // bytes from a word to what is prefetched, and their change with each word
};

// Adds one word of two vectors of outputs to their sums. The second's codes lie `apart`.
template <Kind kind, int rows>
INLINE void multiply_word(const Word* codes, Index apart, const float* x, Integers (&sums)[rows][2],
                          bool first) {
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    Words held[2];
#pragma GCC unroll 2
    for (int c = 0; c < 2; ++c) {
      const Words packed = load<Words>(codes + c * apart);
      if (kind == kInt4) held[c] = masked<0x0f0f0f0f>(half ? packed >> 4 : packed);
      if (kind == kInt8) held[c] = half ? high_bytes(packed) : masked<0x00ff00ff>(packed);
    }
    if (kLanes == 8 && rows > 4) asm volatile("" ::: "memory");  // Holding them would spill a sum.
#pragma GCC unroll 16
    for (int r = 0; r < rows; ++r) {
      const Words input = spread(x + r * span_words(kind) + half);
#pragma GCC unroll 2
      for (int c = 0; c < 2; ++c) {
        (kind == kInt4 ? add_bytes : add_shorts)(held[c], input, sums[r][c], first && !half);
      }
    }
  }
}

// The panels take turns span by span, so that memory is read along several streams.
template <Kind kind, int rows>
void multiply_integer_tile(const IntegerTile& given) {
  constexpr int per_panel = kPanel / kLanes;
  const IntegerTile tile = given;  // Stores might change the original.
  const Coding coding{kind, tile.coding.group, kind == kInt4 && tile.coding.compact};
  const Index words = span_columns(coding) / coding.per_word();
  const Index per_block = quick_div(coding.block(), span_columns(coding));
  const Index pairs = ceil_div(tile.panels.count * per_panel, 2);
  const Word* starts[kGroup * per_panel];
  for (int v = 0; v < kGroup * per_panel; ++v) {
    starts[v] = (const Word*)tile.panels.start[v / per_panel] + v % per_panel * kLanes;
  }
  const float* x = tile.inputs;
  Index block = 0, within = 0, ahead = tile.ahead;
  for (Index span = 0; span < tile.spans; ++span, x += tile.span_stride) {
    const Index offset = (1 + within * words) * kPanel;
    for (Index pair = 0; pair < pairs; ++pair) {
      const Word *headers = starts[2 * pair] + block, *codes = headers + offset;
      const Index apart = per_panel > 1 ? kLanes : starts[2 * pair + 1] - starts[2 * pair];
      const auto fetch = [&](const Word* line) __attribute__((always_inline)) {
        __builtin_prefetch((const char*)line + ahead);
        if (per_panel == 1) __builtin_prefetch((const char*)(line + apart) + ahead);
      };
      Integers sums[rows][2];
      fetch(headers), fetch(codes);
      multiply_word<kind, rows>(codes, apart, x + 2, sums, true);
#pragma GCC unroll 3
      for (Index word = 1; word < words; ++word) {
        fetch(codes + word * kPanel);
        multiply_word<kind, rows>(codes + word * kPanel, apart, x + 2 + 2 * word, sums, false);
      }
      float* const out = tile.out + 2 * pair * kLanes;
#pragma GCC unroll 2
      for (int c = 0; c < 2; ++c) {
        const auto [scale, zero] = coding.header(load<Words>(headers + c * apart), within);
#pragma GCC unroll 16
        for (int r = 0; r < rows; ++r) {
          const float* own = x + r * span_words(kind);
          const Floats sum = as_floats(kind == kInt4 ? total_of_bytes(sums[r][c]) : sums[r][c]);
          const Floats centred = multiply_add(zero, splat(own[1]), sum * own[0]);
          float* to = out + r * kRowStride + c * kLanes;
          store(to, multiply_add(centred, scale, load<Floats>(to)));
        }
      }
    }
    ahead += tile.drift * words;
    if (++within == per_block) within = 0, block += (1 + per_block * words) * kPanel;
  }
}

using IntegerTileFunction = void (*)(const IntegerTile&);

template <Kind kind, int... rows>
constexpr std::array<IntegerTileFunction, kTileRows> integer_tiles(
    std::integer_sequence<int, rows...>) {
  return {multiply_integer_tile<kind, rows + 1>...};
}

// Like `multiply`, and it prefetches in the same way.
inline void multiply_integers(const Coding& coding, Inputs inputs, Index columns,
                              const Panels& panels, float* out) {
  constexpr auto each = std::make_integer_sequence<int, kTileRows>();
  static constexpr std::array<IntegerTileFunction, kTileRows> table[] = {
      integer_tiles<kInt4>(each), integer_tiles<kInt8>(each)};
  const Index line = panels.stride, size = span_words(coding.kind);
  const Index spans = quick_ceil_div(columns, span_columns(coding));
  const Index passes = ceil_div(inputs.rows, kTileRows), step = quick_ceil_div(line, passes);
  const Index lead = line * (passes > 1 ? panels.words : 24);
  std::fill_n(out, inputs.rows * kRowStride, 0.0f);
  for (Index pass = 0, row = 0; pass < passes; ++pass) {
    const Index rows = quick_ceil_div(inputs.rows - row, passes - pass);
    table[coding.kind == kInt8][rows - 1]({coding, inputs.data + row * size, inputs.rows * size,
                                           spans, panels, out + row * kRowStride,
                                           lead + pass * panels.words * step, step - line});
    row += rows;
  }
}

}  // namespace specjax
