// The choice of a token: the best score, or the best after Gumbel noise. The noise is that of
// `specjax/core/sampling.py`, and is worked out in full only for the few tokens that it could make win.
#pragma once

#include "cutoff.h"

namespace specjax {

// The first word of Threefry-2x32.
INLINE Words threefry(const Word* key, Word position, Words tokens) {
  const Word words[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDAu};
  constexpr int turns[2][4] = {{17, 29, 16, 24}, {13, 15, 26, 6}};
  Words first = Words{} + (position + words[0]), second = tokens + words[1];
#pragma GCC unroll 5
  for (Word group = 1; group < 6; ++group) {
#pragma GCC unroll 4
    for (int bits : turns[group % 2]) {
      first += second;
      second = (second << bits | second >> (32 - bits)) ^ first;
    }
    first += words[group % 3];
    second += words[(group + 1) % 3] + group;
  }
  return first;
}

inline float gumbel(Word bits) {
  const float uniform = (float(bits) + 0.5f) * 0x1p-32f;
  return -std::log(-std::log1p(-std::min(uniform, 1 - 0x1p-24f)));
}

INLINE bool any_at_least(Floats values, Floats bounds) {
#if defined(__AVX512F__) && SPECJAX_LANES == 16
  return _mm512_cmp_ps_mask(values, bounds, _CMP_GE_OQ);
#elif defined(__AVX2__) && SPECJAX_LANES == 8
  return _mm256_movemask_ps(_mm256_cmp_ps(values, bounds, _CMP_GE_OQ));
#else
  bool found = false;
  for (int lane = 0; lane < kLanes; ++lane) found |= values[lane] >= bounds[lane];
  return found;
#endif
}

// The first of the greatest scores. NaN never wins, and if there is nothing else the answer is 0.
inline Index best_of(const float* scores, Index count) {
  Index best = 0;
  float top = -INFINITY;
  for (Index i = 0; i < count; i += kLanes) {
    if (i + kLanes <= count && !any_at_least(load<Floats>(scores + i), splat(top))) continue;
    for (Index j = i; j < std::min(i + kLanes, count); ++j) {
      if (scores[j] > top) top = scores[j], best = j;
    }
  }
  return best;
}

struct Draw {
  const Word* seed;
  Word position;
  float temperature;
  Index top_k;
  float top_p, min_p;

  Index from(const float* scores, Index count) const {
    Index token = best_of(scores, count);
    if (!(temperature > 0)) return token;
    thread_local Scratch scratch;
    float* __restrict scaled = scratch.floats(count + kLanes);
    const float top = scores[token], divisor = temperature;
    for (Index i = 0; i < count; ++i) scaled[i] = (scores[i] - top) / divisor;
    std::fill_n(scaled + count, kLanes, NAN);
    const float cutoff = std::max(score_cutoff(scaled, count, top_k, top_p), std::log(min_p));

    Words lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    float best = gumbel(threefry(seed, position, Words{} + Word(token))[0]);
    for (Index first = 0; first < count; first += kLanes) {
      const Floats some = load<Floats>(scaled + first);
      if (!any_at_least(some, splat(std::max(cutoff, best - kMostNoise)))) continue;
      // The noise of a uniform draw u is below -log(u), so to win u must be below e^(score - best).
      const Words bits = threefry(seed, position, lanes + Word(first));
      const Floats draws = __builtin_convertvector(bits, Floats);
      const Floats bounds = exponential(some - best) * (1.01f * 0x1p32f);
      if (!any_at_least(bounds, draws)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!(some[lane] >= cutoff && bounds[lane] >= draws[lane])) continue;
        const float value = some[lane] + gumbel(bits[lane]);
        if (value > best || (value == best && first + lane < token)) {
          best = value, token = first + lane;
        }
      }
    }
    return token;
  }

 private:
  static constexpr float kMostNoise = 23;  // The least draw is 2^-33.
};

}  // namespace specjax
