// One row's choice of experts. The rule is in experts/records.py.
#pragma once

#include "vectors.h"

namespace specjax {

struct Pick {
  Index expert;
  float weight;
};

struct Routing {
  Index experts, active, groups, groups_kept, shared;
  bool sigmoid, renormalize, shared_gate;
  float scale;
  const float *bias, *scales;  // each may be null

  Index picks() const { return active + shared; }
  Index stacked() const { return experts + shared; }

  // Writes `picks()` picks. They name experts that exist, even if logits are NaN.
  void route(const float* logits, Pick* out) const {
    thread_local std::vector<float> scores, merits, group_merits;
    thread_local std::vector<char> open, open_groups;
    scores.resize(experts), merits.resize(experts);
    const float peak = *std::max_element(logits, logits + experts);
    float total = 0;
    for (Index e = 0; e < experts; ++e) {
      total += scores[e] = sigmoid ? logistic(logits[e]) : std::exp(logits[e] - peak);
      merits[e] = (sigmoid ? scores[e] : logits[e]) + (bias ? bias[e] : 0);
    }

    open.assign(experts, groups_kept == groups);
    if (groups_kept < groups) {
      const Index members = experts / groups;
      group_merits.resize(groups), open_groups.assign(groups, true);
      for (Index g = 0; g < groups; ++g) group_merits[g] = best_two(&merits[g * members], members);
      for (Index kept = 0; kept < groups_kept; ++kept) {
        std::fill_n(&open[take_best(group_merits, open_groups) * members], members, true);
      }
    }

    float picked = 0;
    for (Index rank = 0; rank < active; ++rank) {
      const Index expert = take_best(merits, open);
      out[rank] = {expert, sigmoid ? scores[expert] : scores[expert] / total};
      picked += out[rank].weight;
    }
    const float factor = renormalize ? scale / (picked + 1e-20f) : scale;
    for (Index rank = 0; rank < active; ++rank) {
      out[rank].weight *= scales ? factor * scales[out[rank].expert] : factor;
    }
    for (Index s = 0; s < shared; ++s) {
      out[active + s] = {experts + s, shared_gate ? logistic(logits[experts]) : 1};
    }
  }

 private:
  static float logistic(float x) { return 1 / (1 + std::exp(-x)); }

  static float best_two(const float* values, Index count) {
    float best = -INFINITY, second = -INFINITY;
    for (Index i = 0; i < count; ++i) {
      second = std::max(second, std::min(best, values[i]));
      best = std::max(best, values[i]);
    }
    return best + second;
  }

  // The first of the best open entries, which is then closed. One must be open.
  static Index take_best(const std::vector<float>& values, std::vector<char>& open) {
    Index best = std::find(open.begin(), open.end(), char(true)) - open.begin();
    for (Index i = best + 1; i < Index(values.size()); ++i) {
      if (values[i] > values[best] && open[i]) best = i;
    }
    open[best] = false;
    return best;
  }
};

}  // namespace specjax
