// A weight product with the norm before it and the bias, gate and residual after it.
#pragma once

#include "format.h"
#include "pool.h"

namespace specjax {

// The first of two panels' sums becomes min(f(first), limit) * clip(second, -limit, limit), where f
// is SiLU or GELU's tanh form. Both multiply their argument by a logistic function.
inline void gate(float* sums, bool gelu, float limit = INFINITY) {
  const Floats high = splat(limit), low = -high;
  for (int i = 0; i < kPanel; i += kLanes) {
    const Floats value = load<Floats>(sums + i), up = load<Floats>(sums + kPanel + i);
    const Floats slope = multiply_add(value * value, splat(0.0713548163f), splat(1.59576912f));
    const Floats active = value / (1.0f + exponential(gelu ? -value * slope : -value));
    store(sums + i, (active > high ? high : active) * (up > high ? high : up < low ? low : up));
  }
}

// A matrix as `count` units. A unit is a panel, or a gate's panel and its partner, which lies half
// the matrix further on.
struct Units {
  const Word* panels;
  Index words, count, partners;

  // How many units one call of `multiply` takes.
  Index streams(Index rows) const { return (rows <= kPassRows ? kGroup : 2) / partners; }

  // Calls `finish(unit, sums)` for the units first, first + step, ... below `end`. The sums of
  // successive rows are kRowStride apart.
  template <typename Finish>
  void multiply(const Format& format, Inputs rows, Index first, Index end, Index step,
                const Finish& finish) const {
    Panels group{{}, 0, words};
    for (Index unit = first; unit < end; unit += step) {
      for (Index panel = unit; panel < count * partners; panel += count) {
        group.start[group.count++] = (const char*)(panels + panel * words * kPanel);
      }
    }
    std::fill(group.start + group.count, group.start + kGroup, group.start[0]);

    thread_local Scratch scratch;
    float* sums = scratch.floats(rows.rows * kRowStride);
    format.multiply(rows, group, sums);
    for (Index p = 0, unit = first; p < group.count; p += partners, unit += step) {
      finish(unit, sums + p * kPanel);
    }
  }
};

struct Linear {
  const float* x;  // [batch][nodes][inputs]
  const std::int32_t* size;
  Index batch, nodes, inputs, outputs;
  const Word* panels;  // [panel][words][kPanel]
  Format format;
  bool gated, gelu;
  std::vector<Index> parts;
  const float *norm, *bias, *residual;  // each may be null
  float eps;
  float* out;  // [batch][nodes][outputs]

  void run() const {
    thread_local std::vector<Index> live_rows;
    thread_local std::vector<Span> panel_spans;
    thread_local Scratch scratch;
    std::vector<Index>& live = live_rows;  // Helpers must see this thread's copies.
    std::vector<Span>& spans = panel_spans;
    live.clear();
    for (Index b = 0; b < batch; ++b) {
      const Index count = std::clamp<Index>(size[b], 0, nodes);
      for (Index node = 0; node < count; ++node) live.push_back(b * nodes + node);
      std::fill(out + (b * nodes + count) * outputs, out + (b + 1) * nodes * outputs, 0.0f);
    }
    if (live.empty()) return;
    spans.clear();
    Index column = 0;
    for (Index part : parts) {
      for (Index i = 0; i < part; i += kPanel) {
        spans.push_back({column + i, std::min<Index>(kPanel, part - i)});
      }
      column += part;
    }

    const Index count = live.size();
    const Inputs rows{scratch.floats(format.room(count)), count};
    Pool::instance().run(ceil_div(count, 8), [&](Index group) {
      for (Index row = 8 * group; row < std::min(count, 8 * group + 8); ++row) {
        prepare(rows, row, x + live[row] * inputs);
      }
    });

    // Each thread has a share of the panels, and reads it along a few streams. A tile of one panel
    // is faster on neighbours, since what it fetches ahead is then what it reads next.
    const Index partners = gated ? 2 : 1;
    const Units units{panels, format.words(), Index(spans.size()) / partners, partners};
    const Index threads = Pool::instance().threads(), streams = units.streams(count);
    const Index share = ceil_div(units.count, threads), steps = ceil_div(share, streams);
    const bool neighbours = !format.coding.kind && count <= kPassRows && panels_at_once(count) == 1;
    const Index task_gap = neighbours ? streams : 1, unit_gap = neighbours ? 1 : steps;
    Pool::instance().run(threads * steps, [&](Index task) {
      const Index owner = quick_div(task, steps), begin = owner * share;
      const Index first = begin + (task - owner * steps) * task_gap;
      const Index end = std::min({first + streams * unit_gap, begin + share, units.count});
      units.multiply(format, rows, first, end, unit_gap, [&](Index unit, float* sums) {
        finish(sums, live, spans[unit], spans[unit + (partners - 1) * units.count]);
      });
    });
  }

 private:
  struct Span {  // the columns that a panel stands for
    Index first, count;
  };

  void prepare(Inputs rows, Index row, const float* from) const {
    if (!norm) return format.fill(rows, row, [=](Index i) { return from[i]; });
    const float scale = rms_scale(from, inputs, eps), *weight = norm;
    format.fill(rows, row, [=](Index i) { return from[i] * scale * weight[i]; });
  }

  // One unit of every live row. A whole panel's loops have a constant length, and become vectors.
  void finish(float* sums, const std::vector<Index>& live, Span span, Span partner) const {
    const float *own_bias = bias, *own_residual = residual;  // Stores might change the members.
    const Index stride = outputs;
    const bool gates = gated, by_gelu = gelu;
    float* const own_out = out;
    const auto each_row = [&](auto count) {
      const auto add = [=](float* __restrict to, const float* __restrict from) {
        for (Index i = 0; i < count; ++i) to[i] += from[i];
      };
      for (const Index row : live) {
        const Index place = row * stride + span.first;
        if (own_bias) add(sums, own_bias + span.first);
        if (own_bias && gates) add(sums + kPanel, own_bias + partner.first);
        if (gates) gate(sums, by_gelu);
        if (own_residual) add(sums, own_residual + place);
        std::memcpy(own_out + place, sums, count * sizeof(float));
        sums += kRowStride;
      }
    };
    span.count == kPanel ? each_row(std::integral_constant<Index, kPanel>{}) : each_row(span.count);
  }
};

}  // namespace specjax
