// Vectors of SPECJAX_LANES floats, and bfloat16. Every variant is built from this one source.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__FMA__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace specjax {

using Index = std::int64_t;
using Word = std::uint32_t;
using Half = std::uint16_t;  // the bits of a bfloat16

constexpr int kLanes = SPECJAX_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef Word Words __attribute__((vector_size(4 * kLanes)));
typedef Half Halves __attribute__((vector_size(2 * kLanes)));

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// For small numbers that are not constants: a division of 64 bits takes some processors 90 cycles.
constexpr Index quick_div(Index a, Index b) { return b == 1 ? a : Word(a) / Word(b); }
constexpr Index quick_ceil_div(Index a, Index b) { return quick_div(a + b - 1, b); }

template <typename T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Floats splat(float value) { return value - Floats{}; }

// Explicit, because a compiler may fuse a product in one tile shape and not in another.
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(__AVX512F__) && SPECJAX_LANES == 16
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__) && SPECJAX_LANES == 8
  return _mm256_fmadd_ps(a, b, sum);
#else
  return a * b + sum;
#endif
}

// A word holds two bfloat16 values.
INLINE Floats low_halves(Words words) { return (Floats)(words << 16); }
INLINE Floats high_halves(Words words) {
#if defined(__AVX2__) && SPECJAX_LANES == 8  // A tile has no register to spare for the mask.
  static constexpr Words mask = Words{} + 0xffff0000u;
  asm volatile("vpand %1, %0, %0" : "+x"(words) : "m"(mask));
  return (Floats)words;
#else
  return (Floats)(words & 0xffff0000u);
#endif
}

// The steps of a tile's inner loop. They are assembly because a tile fills every register, and
// compilers that are free to reorder them spill the sums, at half the speed.
INLINE void accumulate(Floats a, Floats b, Floats& sum) {
#if (defined(__AVX512F__) && SPECJAX_LANES == 16) || (defined(__FMA__) && SPECJAX_LANES == 8)
  Floats kept = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(kept) : "v"(a), "v"(b));
  sum = kept;
#else
  sum = multiply_add(a, b, sum);
#endif
}

// The same with a factor that is spread as it is read, which saves an instruction and costs a load.
// Intel's processors without BF16 instructions are fastest when half of a tile's rows do that.
constexpr bool kSpreadsInPlace = SPECJAX_LANES == 16 && !SPECJAX_PAIRS;
INLINE void accumulate(Floats a, const float* b, Floats& sum) {
#if defined(__AVX512F__) && SPECJAX_LANES == 16
  Floats kept = sum;
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(kept) : "v"(a), "m"(*b));
  sum = kept;
#else
  sum = multiply_add(a, splat(*b), sum);
#endif
}

// Adds to each lane the dot product of a pair in `a` and a pair in `b`.
INLINE void accumulate_pairs(Words a, Words b, Floats& sum) {
#if defined(__AVX512BF16__) && SPECJAX_LANES == 16
  Floats kept = sum;
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(kept) : "v"(a), "v"(b));
  sum = kept;
#else
  accumulate(high_halves(a), high_halves(b), sum);
  accumulate(low_halves(a), low_halves(b), sum);
#endif
}

INLINE float widen(float value) { return value; }
INLINE float widen(Half value) {
  Word bits = Word{value} << 16;
  return load<float>(&bits);
}

INLINE Floats load_wide(const Half* from) {
#if defined(__AVX2__) && SPECJAX_LANES == 8  // One shuffle, with its pattern left in memory.
  static constexpr Words pattern{0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                 0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  Floats values = (Floats)_mm256_broadcastsi128_si256(load<__m128i>(from));
  asm volatile("vpshufb %1, %0, %0" : "+x"(values) : "m"(pattern));
  return values;
#elif defined(__AVX512F__) && SPECJAX_LANES == 16
  return low_halves((Words)_mm512_cvtepu16_epi32(load<__m256i>(from)));
#else
  return low_halves(__builtin_convertvector(load<Halves>(from), Words));
#endif
}

// Rounds to the nearest value, ties to even. NaN stays NaN.
INLINE void narrow(float value, float& to) { to = value; }
INLINE void narrow(float value, Half& to) {
  Word bits = load<Word>(&value);
  to = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

INLINE float lane_sum(Floats values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

INLINE float lane_max(Floats values) {
  float best = values[0];
  for (int lane = 1; lane < kLanes; ++lane) best = std::max(best, values[lane]);
  return best;
}

INLINE float dot(const float* a, const float* b, Index width) {
  Floats sum{};
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    sum = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sum);
  }
  float total = lane_sum(sum);
  for (; i < width; ++i) total += a[i] * b[i];
  return total;
}

// e^x within two units in the last place; exactly 0 below -87, and e^88 above 88.
INLINE Floats exponential(Floats x) {
  const auto vanishes = x < -87.0f;
  x = x > 88.0f ? splat(88.0f) : x;
  // Adding 1.5 * 2^23 rounds to a whole number n, and leaves n in the low bits.
  const Floats shifted = multiply_add(x, splat(1.44269504f), splat(12582912.0f));
  const Floats n = shifted - 12582912.0f;
  // ln 2 in two parts, the first short enough to be multiplied exactly.
  const Floats rest =
      multiply_add(n, splat(-1.42860677e-6f), multiply_add(n, splat(-0.693145752f), x));
  Floats series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = multiply_add(series, rest, splat(term));
  }
  return vanishes ? Floats{} : series * (Floats)(((Words)shifted + 127) << 23);
}

// The factor that gives a row a root mean square of 1.
inline float rms_scale(const float* row, Index width, float eps) {
  Floats even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
    const Floats a = load<Floats>(row + i), b = load<Floats>(row + i + kLanes);
    even = multiply_add(a, a, even);
    odd = multiply_add(b, b, odd);
  }
  float sum = lane_sum(even + odd);
  for (; i < width; ++i) sum += row[i] * row[i];
  return 1 / std::sqrt(sum / width + eps);
}

// Memory that starts on a cache line and is kept between calls. Its contents are unspecified.
class Scratch {
 public:
  float* floats(Index count) {
    if (lines_.size() * 16 < std::size_t(count)) lines_.resize(ceil_div(count, 16));
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::vector<Line> lines_;
};

}  // namespace specjax
