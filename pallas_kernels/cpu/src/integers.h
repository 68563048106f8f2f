// Integer dot products within the words of a vector. Every variant gives the same sums.
#pragma once

#include "vectors.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#if (SPECJAX_LANES == 16 && defined(__AVX512BW__)) || (SPECJAX_LANES == 8 && defined(__AVX2__))
#define SPECJAX_MULTIPLIES_BYTES 1
#endif
#if SPECJAX_MULTIPLIES_BYTES && SPECJAX_LANES == 16 && defined(__AVX512VNNI__)
#define SPECJAX_VNNI 1
#endif

namespace specjax {

typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));

// The dot product of a pair of 16-bit integers in `a` and a pair in `b`.
INLINE Integers multiply_shorts(Words a, Words b) {
#if SPECJAX_MULTIPLIES_BYTES
  Integers products;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
#elif SPECJAX_LANES == 4 && defined(__SSE2__)
  return (Integers)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return ((Integers)(a << 16) >> 16) * ((Integers)(b << 16) >> 16) +
         ((Integers)a >> 16) * ((Integers)b >> 16);
#endif
}

// The steps of a tile, which are assembly for the reason that `accumulate` is.
INLINE void add_shorts(Words codes, Words inputs, Integers& sum, bool first) {
  if (first) return void(sum = multiply_shorts(codes, inputs));
  Integers kept = sum;
#if defined(SPECJAX_VNNI)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(kept) : "v"(codes), "v"(inputs));
#elif SPECJAX_MULTIPLIES_BYTES
  asm volatile("vpaddd %1, %0, %0" : "+v"(kept) : "v"(multiply_shorts(codes, inputs)));
#else
  kept += multiply_shorts(codes, inputs);
#endif
  sum = kept;
}

// Four codes below 16 times four signed bytes. `total_of_bytes` reads a sum of up to eight steps,
// which without VNNI is kept in two halves that cannot overflow before that.
INLINE void add_bytes(Words codes, Words inputs, Integers& sum, bool first) {
  Integers kept = first ? Integers{} : sum;
#if defined(SPECJAX_VNNI)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(kept) : "v"(codes), "v"(inputs));
#elif SPECJAX_MULTIPLIES_BYTES
  Integers products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(codes), "v"(inputs));
  if (first) return void(sum = products);
  asm volatile("vpaddw %1, %0, %0" : "+v"(kept) : "v"(products));
#else
  typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));
  const Shorts c = (Shorts)codes, x = (Shorts)inputs, low = (Shorts)((inputs & 0x00ff00ff) << 8);
  kept = (Integers)((Shorts)kept + (c & 0xff) * (low >> 8) + (c >> 8) * (x >> 8));
#endif
  sum = kept;
}

INLINE Integers total_of_bytes(Integers sum) {
#if defined(SPECJAX_VNNI)
  return sum;
#elif SPECJAX_MULTIPLIES_BYTES && SPECJAX_LANES == 8  // See `masked`.
  static constexpr Words ones = Words{} + 0x00010001;
  asm volatile("vpmaddwd %1, %0, %0" : "+x"(sum) : "m"(ones));
  return sum;
#else
  return multiply_shorts((Words)sum, Words{} + 0x00010001);
#endif
}

// `words & mask`. A tile of AVX2 has no register to spare for the mask.
template <Word mask>
INLINE Words masked(Words words) {
#if defined(__AVX2__) && SPECJAX_LANES == 8
  static constexpr Words masks = Words{} + mask;
  asm volatile("vpand %1, %0, %0" : "+x"(words) : "m"(masks));
  return words;
#else
  return words & mask;
#endif
}

// One word in every lane. AMD's processors spread a float as they load it, and an integer after.
INLINE Words spread(const float* word) {
#if SPECJAX_MULTIPLIES_BYTES
  Words words;
  asm volatile("vbroadcastss %1, %0" : "=v"(words) : "m"(*word));
  return words;
#else
  return load<Word>(word) + Words{};
#endif
}

INLINE Words high_bytes(Words words) {
  typedef Half Pairs __attribute__((vector_size(4 * kLanes)));
  return (Words)((Pairs)words >> 8);
}

}  // namespace specjax
