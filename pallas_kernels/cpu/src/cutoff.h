// The threshold of top-k and top-p, by selection instead of a sort.
#pragma once

#include <functional>
#include <limits>

#include "vectors.h"

namespace specjax {

// The sum of e^(score - top).
inline double mass(const float* scores, Index count, float top) {
  double total = 0;
  Index i = 0;
  while (i + kLanes <= count) {
    Floats sum{};  // Short runs in float32 lose nothing that matters.
    for (int run = 0; run < 32 && i + kLanes <= count; ++run, i += kLanes) {
      sum += exponential(load<Floats>(scores + i) - top);
    }
    total += lane_sum(sum);
  }
  for (; i < count; ++i) total += std::exp(scores[i] - top);
  return total;
}

inline float score_cutoff(const float* scores, Index count, Index top_k, float top_p) {
  float cutoff = -std::numeric_limits<float>::infinity();
  if (top_k <= 0 && top_p >= 1) return cutoff;
  thread_local Scratch scratch;
  float* kept = scratch.floats(count);
  const auto keep_from = [&](const float* from, float least) {  // This also drops NaN.
    Index n = 0;
    for (Index i = 0; i < count; ++i) kept[n] = from[i], n += from[i] >= least;
    count = n;
  };

  if (top_k > 0) {
    // The k-th best of the maxima of blocks is a lower bound that few scores pass.
    const Index block = count / (2 * top_k), blocks = block ? count / block : 0;
    for (Index i = 0; i < blocks; ++i) {
      kept[i] = cutoff;
      for (Index j = 0; j < block; ++j) kept[i] = std::max(kept[i], scores[i * block + j]);
    }
    if (blocks) std::nth_element(kept, kept + top_k - 1, kept + blocks, std::greater<>());
    keep_from(scores, blocks ? kept[top_k - 1] : cutoff);
    if (count == 0) return cutoff;
    float* kth = kept + std::min(top_k, count) - 1;
    std::nth_element(kept, kth, kept + count, std::greater<>());
    cutoff = *kth;
  }
  if (top_p >= 1) return cutoff;
  keep_from(top_k > 0 ? kept : scores, cutoff);
  if (count == 0) return cutoff;

  const float top = *std::max_element(kept, kept + count);
  const double total = mass(kept, count, top);
  // Scores below this hold less than half of what top-p drops, even all together.
  keep_from(kept, top + std::log((1 - top_p) * total / (2 * count)));
  // Halve the range that holds the last survivor. `wanted` is the mass still to be reached in it.
  double wanted = top_p * total;
  while (count > 1) {
    const Index half = count / 2;
    std::nth_element(kept, kept + half, kept + count, std::greater<>());
    const double better = mass(kept, half, top);
    if (better < wanted) {
      wanted -= better, kept += half, count -= half;
    } else {
      count = half;
    }
  }
  return count ? *kept : cutoff;
}

}  // namespace specjax
