// A drafter's likeliest prefixes. The specifications are in `specjax/drafters`: `Selector` with
// `chained`, and `merge` with the rule `pooled`.
#pragma once

#include "draw.h"

namespace specjax {

struct Ranked {
  float score;
  std::int32_t index;
  // Whether this one is the better. Of equal scores, that is the first.
  bool operator<(const Ranked& other) const {
    return score > other.score || (score == other.score && index < other.index);
  }
};

// The best of the scores that it is offered, by rising index. Minus infinity and NaN are left out.
class Best {
 public:
  explicit Best(Index most) : most_(most) { kept_.reserve(2 * most); }

  void offer(float score, Index index) {
    if (!(score > bar_)) return;
    kept_.push_back({score, std::int32_t(index)});
    if (Index(kept_.size()) < 2 * most_) return;
    std::nth_element(kept_.begin(), kept_.begin() + most_ - 1, kept_.end());
    kept_.resize(most_);
    bar_ = kept_.back().score;
  }

  void offer(const float* scores, Index count) {
    for (Index i = 0; i < count; i += kLanes) {
      if (i + kLanes <= count && !any_at_least(load<Floats>(scores + i), splat(bar_))) continue;
      for (Index j = i; j < std::min(i + kLanes, count); ++j) offer(scores[j], j);
    }
  }

  std::vector<Ranked> take() {
    std::sort(kept_.begin(), kept_.end());
    kept_.resize(std::min<Index>(most_, kept_.size()));
    return std::move(kept_);
  }

 private:
  Index most_;
  float bar_ = -INFINITY;
  std::vector<Ranked> kept_;
};

// One request's `Candidates`, each array `[depth, width]`.
struct Prefixes {
  std::int32_t *tokens, *parents;
  float* scores;
  Index depth, width;

  void clear() const {
    std::fill_n(tokens, depth * width, 0);
    std::fill_n(parents, depth * width, 0);
    std::fill_n(scores, depth * width, -INFINITY);
  }

  void set(Index level, Index place, Index token, Index parent, float score) const {
    const Index at = level * width + place;
    tokens[at] = token, parents[at] = parent, scores[at] = score;
  }
};

// Pairs are scored only for the predecessors that the beam holds.
struct PairedBeam {
  const float *ranking, *singles;          // [depth, columns]
  const float* context;                    // [depth, rank]
  const float* first;                      // [rank], the anchor's factors
  const float *predecessors, *successors;  // [columns, rank]
  Index columns, rank, count;
  float bonus;

  void grow(const Prefixes& out) const {
    out.clear();
    std::vector<float> query(rank), row(count);
    std::vector<Ranked> beam{{0, -1}};  // each prefix's score and last column
    for (Index level = 0; level < out.depth; ++level) {
      Best offered(count), pairs(out.width);
      offered.offer(ranking + level * columns, columns);
      const std::vector<Ranked> next = offered.take();
      const Index size = next.size();
      if (size == 0) return;
      for (const Ranked& column : next) {
        const float* key = successors + column.index * rank;
        for (Index r = 0; r < rank; r += 16) __builtin_prefetch(key + r);
      }
      for (Index p = 0; p < Index(beam.size()); ++p) {
        const float* factors = level ? predecessors + beam[p].index * rank : first;
        for (Index r = 0; r < rank; ++r) query[r] = factors[r] * context[level * rank + r];
        for (Index c = 0; c < size; ++c) {
          const float* key = successors + next[c].index * rank;
          row[c] = singles[level * columns + next[c].index] + dot(&query[0], key, rank);
        }
        const float top = row[best_of(&row[0], size)];
        const float total = std::log(mass(&row[0], size, top));
        for (Index c = 0; c < size; ++c) {
          pairs.offer(beam[p].score + std::min(row[c] - top - total + bonus, 0.0f), p * size + c);
        }
      }
      beam = pairs.take();
      for (Index place = 0; place < Index(beam.size()); ++place) {
        const Index parent = beam[place].index / size;
        beam[place].index = next[beam[place].index % size].index;
        out.set(level, place, beam[place].index, parent, beam[place].score);
      }
    }
  }
};

// `in` holds the sources side by side. Each step of a path is as likely as its surest source says.
inline void pool_prefixes(const Prefixes& in, const Prefixes& out) {
  out.clear();
  // For each entry: its place among those kept, its parent's, and the first with its prefix.
  std::vector<Index> places(in.width, 0), parents(in.width), firsts(in.width);
  std::vector<float> steps(in.width);
  for (Index level = 0; level < in.depth; ++level) {
    const Index row = level * in.width;
    for (Index e = 0; e < in.width; ++e) {
      const Index above = std::clamp<Index>(in.parents[row + e], 0, in.width - 1);
      parents[e] = in.scores[row + e] > -INFINITY ? places[above] : -1;
      if (parents[e] < 0) continue;
      Index& first = firsts[e] = 0;
      while (parents[first] != parents[e] || in.tokens[row + first] != in.tokens[row + e]) ++first;
      const float step = in.scores[row + e] - (level ? in.scores[row - in.width + above] : 0);
      steps[first] = first == e ? step : std::max(steps[first], step);
    }
    Best best(out.width);
    for (Index e = 0; e < in.width; ++e) {
      if (parents[e] < 0 || firsts[e] != e) continue;
      const float parent = level ? out.scores[(level - 1) * out.width + parents[e]] : 0;
      best.offer(parent + std::min(steps[e], 0.0f), e);
    }
    const std::vector<Ranked> kept = best.take();
    std::fill(places.begin(), places.end(), -1);
    for (Index place = 0; place < Index(kept.size()); ++place) {
      const Index e = kept[place].index;
      out.set(level, place, in.tokens[row + e], parents[e], kept[place].score);
      places[e] = place;
    }
    for (Index e = 0; e < in.width; ++e) places[e] = parents[e] < 0 ? -1 : places[firsts[e]];
  }
}

}  // namespace specjax
