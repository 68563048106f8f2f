// A weight product with the norm before it and the bias, gate and residual after it.
#pragma once

#include "pool.h"
#include "product.h"

namespace specjax {

struct Linear {
  const float* x;  // [batch][nodes][inputs]
  const std::int32_t* size;
  Index batch, nodes, inputs, outputs;
  const Word* panels;  // [panel][words][kPanel]
  Index words;
  bool narrow_weights, round_inputs, gated;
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

    const Mode mode = !narrow_weights ? kFloat : round_inputs ? kNarrow : kWiden;
    const Index count = live.size();
    const Inputs rows{scratch.floats(Inputs::size(count, inputs)), count};
    Pool::instance().run(ceil_div(count, 8), [&](Index group) {
      for (Index row = 8 * group; row < std::min(count, 8 * group + 8); ++row) {
        prepare(rows, row, x + live[row] * inputs, mode);
      }
    });

    // A task pairs a panel of the first half with one of the second. That is a gate with its
    // partner, and it gives each thread two long streams to read.
    const Index total = spans.size(), half = ceil_div(total, 2), stride = words * kPanel;
    const Index distance = count <= kTileRows ? kPrefetchWords : stride;
    Pool::instance().run(half, [&](Index first) {
      thread_local Scratch sums_scratch;
      float* sums = sums_scratch.floats(count * 2 * kPanel);
      const Index second = std::min(first + half, total - 1);
      const PanelPair pair{panels + first * stride, panels + second * stride};
      multiply(mode, rows, pair, words, sums, 2 * kPanel, false,
               {pair.first + distance, pair.second + distance});
      for (Index row = 0; row < count; ++row, sums += 2 * kPanel) {
        if (bias) add(sums, bias, spans[first]), add(sums + kPanel, bias, spans[second]);
        if (gated) gate(sums);
        finish(sums, live[row], spans[first]);
        if (!gated && first + half < total) finish(sums + kPanel, live[row], spans[second]);
      }
    });
  }

 private:
  static constexpr Index kPrefetchWords = 256;

  struct Span {  // the columns that a panel stands for
    Index first, count;
  };

  void prepare(Inputs rows, Index row, const float* from, Mode mode) const {
    if (!norm) return rows.fill(row, inputs, mode, round_inputs, [=](Index i) { return from[i]; });
    const float scale = rms_scale(from, inputs, eps), *weight = norm;
    rows.fill(row, inputs, mode, round_inputs, [=](Index i) { return from[i] * scale * weight[i]; });
  }

  static void add(float* __restrict sums, const float* row, Span span) {
    if (span.count == kPanel) {
      for (int i = 0; i < kPanel; ++i) sums[i] += row[span.first + i];
    } else {
      for (int i = 0; i < span.count; ++i) sums[i] += row[span.first + i];
    }
  }

  static void gate(float* sums) {
    for (int i = 0; i < kPanel; i += kLanes) {
      const Floats value = load<Floats>(sums + i);
      store(sums + i, value / (1.0f + exponential(-value)) * load<Floats>(sums + kPanel + i));
    }
  }

  void finish(float* sums, Index row, Span span) const {
    if (residual) add(sums, residual + row * outputs, span);
    float* to = out + row * outputs + span.first;
    if (span.count == kPanel) {
      std::memcpy(to, sums, kPanel * sizeof(float));
    } else {
      std::copy_n(sums, span.count, to);
    }
  }
};

}  // namespace specjax
