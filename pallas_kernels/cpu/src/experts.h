// A mixture of experts. Each expert that is picked is read once, for all the rows that picked it.
//
// A pick's result does not depend on its fellows (see product.h), and a row sums its picks by rank.
// So a row's result does not depend on the other rows of the pass.
#pragma once

#include <numeric>

#include "linear.h"
#include "routing.h"

namespace specjax {

// One matrix for each expert, as [expert][part][panel][words][kPanel].
struct Stack {
  const Word* panels;
  Index parts, outputs;
  Format format;

  Index units() const { return ceil_div(outputs, kPanel); }
  Index words() const { return format.words(); }
  Index stride() const { return units() * kPanel; }  // of a row of results
  Units of(Index expert) const {
    return {panels + expert * parts * units() * words() * kPanel, words(), units(), parts};
  }
};

struct Experts {
  const float* x;  // [batch][nodes][hidden]
  const std::int32_t* size;
  Index batch, nodes, hidden;
  const float *norm, *logits;  // [hidden] and [batch][nodes][logit_count]
  float eps;
  Index logit_count;
  Routing routing;
  Stack gate_up, down;
  float routed_limit, shared_limit;
  bool gelu, adds_input;
  float* out;  // [batch][nodes][hidden]

  void run() const {
    thread_local Work kept;
    Work& work = kept;  // Helpers must see this thread's copy.
    work.live.clear();
    for (Index b = 0; b < batch; ++b) {
      const Index count = std::clamp<Index>(size[b], 0, nodes), end = b * nodes + count;
      for (Index row = b * nodes; row < end; ++row) work.live.push_back(row);
      for (Index i = end * hidden; i < (b + 1) * nodes * hidden; ++i)
        out[i] = adds_input ? x[i] : 0;
    }
    const Index rows = work.live.size(), rounds = ceil_div(rows, kMostRows);
    for (Index round = 0; round < rounds; ++round) {
      const Index first = rows * round / rounds;
      mix(work, &work.live[first], rows * (round + 1) / rounds - first);
    }
  }

 private:
  static constexpr Index kMostRows = 1024;  // at a time, which bounds the scratch memory

  struct Task {
    Index expert, step, steps;
  };

  // A place is a pick's index when the picks are sorted by expert.
  struct Work {
    std::vector<Index> live;
    std::vector<float> scales;    // of each row's norm
    std::vector<Pick> picks;      // [row][rank]
    std::vector<Index> starts;    // the first place of each expert, and the end
    std::vector<Index> place_of;  // each pick
    std::vector<Task> tasks;
    Scratch inputs, results;
  };

  void mix(Work& work, const Index* live, Index rows) const {
    const Index per_row = routing.picks();
    work.picks.resize(rows * per_row), work.scales.resize(rows);
    Pool::instance().run(rows, [&](Index row) {
      work.scales[row] = rms_scale(x + live[row] * hidden, hidden, eps);
      routing.route(logits + live[row] * logit_count, &work.picks[row * per_row]);
    });
    sort_picks(work);

    // A product has copied its inputs before it writes, so both can use one buffer of results.
    float* results =
        work.results.floats(rows * per_row * std::max(gate_up.stride(), down.stride()));
    const auto normed = [&](Index pick) {
      const float *from = x + live[pick / per_row] * hidden, *weight = norm;
      const float scale = work.scales[pick / per_row];
      return [=](Index i) { return from[i] * scale * weight[i]; };
    };
    project(work, gate_up, normed, results);
    const auto inner = [&](Index pick) {
      const float* from = results + work.place_of[pick] * gate_up.stride();
      return [=](Index i) { return from[i]; };
    };
    project(work, down, inner, results);

    Pool::instance().run(rows, [&](Index row) {
      float* __restrict to = out + live[row] * hidden;
      std::fill_n(to, hidden, 0.0f);
      for (Index pick = row * per_row; pick < (row + 1) * per_row; ++pick) {
        const float* from = results + work.place_of[pick] * down.stride();
        const float weight = work.picks[pick].weight;
        for (Index i = 0; i < hidden; ++i) to[i] += weight * from[i];
      }
      if (!adds_input) return;
      for (Index i = 0; i < hidden; ++i) to[i] += x[live[row] * hidden + i];
    });
  }

  void sort_picks(Work& work) const {
    work.starts.assign(routing.stacked() + 1, 0);
    for (const Pick& pick : work.picks) ++work.starts[pick.expert];
    std::partial_sum(work.starts.begin(), work.starts.end(), work.starts.begin());
    work.place_of.resize(work.picks.size());
    for (Index pick = work.picks.size(); pick--;) {
      work.place_of[pick] = --work.starts[work.picks[pick].expert];
    }
  }

  // results[place] = the pick's input row times its expert's matrix, gated if that has two parts.
  template <typename RowOf>
  void project(Work& work, const Stack& stack, const RowOf& row_of, float* results) const {
    const Index picks = work.picks.size();
    const std::vector<Index>& starts = work.starts;
    float* const inputs = work.inputs.floats(stack.format.room(picks));
    const auto rows_of = [&](Index expert) {
      const Index first = starts[expert];
      return Inputs{inputs + stack.format.room(first), starts[expert + 1] - first};
    };
    Pool::instance().run(ceil_div(picks, 16), [&](Index run) {
      for (Index pick = 16 * run; pick < std::min(picks, 16 * run + 16); ++pick) {
        const Index expert = work.picks[pick].expert;
        stack.format.fill(rows_of(expert), work.place_of[pick] - starts[expert], row_of(pick));
      }
    });

    work.tasks.clear();
    for (Index expert = 0; expert < routing.stacked(); ++expert) {
      const Index load = rows_of(expert).rows;
      const Index steps = load ? ceil_div(stack.units(), stack.of(expert).streams(load)) : 0;
      for (Index step = 0; step < steps; ++step) work.tasks.push_back({expert, step, steps});
    }
    Pool::instance().run(work.tasks.size(), [&](Index index) {
      const Task task = work.tasks[index];
      const float limit = task.expert < routing.experts ? routed_limit : shared_limit;
      float* const to = results + starts[task.expert] * stack.stride();
      const Inputs rows = rows_of(task.expert);
      const auto finish = [&](Index unit, float* sums) {
        for (Index row = 0; row < rows.rows; ++row, sums += kRowStride) {
          if (stack.parts == 2) gate(sums, gelu, limit);
          std::memcpy(to + row * stack.stride() + unit * kPanel, sums, kPanel * sizeof(float));
        }
      };
      stack.of(task.expert)
          .multiply(stack.format, rows, task.step, stack.units(), task.steps, finish);
    });
  }
};

}  // namespace specjax
