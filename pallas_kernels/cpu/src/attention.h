// Attention of a tree's nodes over the cache and their ancestors.
//
// The keys of a row are its cached ones followed by its nodes'. Blocks of them are turned into
// panels as they are read, so the cache keeps the layout that every other implementation uses.
#pragma once

#include <limits>
#include <type_traits>

#include "pool.h"
#include "product.h"

namespace specjax {

template <typename Element>
struct TreeAttention {
  const Element* queries;                  // [batch][nodes][heads][head_size]
  const Element *new_keys, *new_values;    // [batch][kv_heads][nodes][head_size]
  const Element *old_keys, *old_values;    // [batch][kv_heads][capacity][head_size]
  const bool* mask;                        // [batch][nodes][nodes]
  const std::int32_t *depths, *size, *length;
  Index batch, nodes, heads, kv_heads, head_size, capacity;
  Index window;  // 0 for none
  float scale;
  float* out;  // as the queries

  void run() const {
    Index total = 0;
    for (Index b = 0; b < batch; ++b) {
      total += live(b) * heads;
      float* row = out + b * nodes * heads * head_size;
      std::fill(row + live(b) * heads * head_size, row + nodes * heads * head_size, 0.0f);
    }
    // Each thread gets as many queries as the next, even if that splits a head between two.
    Pool& pool = Pool::instance();
    const Index tasks = std::min(total, ceil_div(total, kQueries * pool.threads()) * pool.threads());
    pool.run(tasks, [&](Index task) {
      const Index first = total * task / tasks, last = total * (task + 1) / tasks;
      for (Index b = 0, start = 0; b < batch && start < last; ++b) {
        const Index count = live(b) * (heads / kv_heads);
        for (Index head = 0; head < kv_heads; ++head, start += count) {
          const Index from = std::max(first, start), to = std::min(last, start + count);
          if (from < to) attend({b, head, from - start, to - from, cached(b), cached(b) + live(b)});
        }
      }
    });
  }

 private:
  static constexpr Index kQueries = 96;  // at most, in one task
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  // Some queries of one key-value head, numbered by node and then within the group.
  struct Work {
    Index b, head, first, count;
    Index cached, keys;
  };

  Index live(Index b) const { return std::clamp<Index>(size[b], 0, nodes); }
  Index cached(Index b) const { return std::clamp<Index>(length[b], 0, capacity); }
  Index node_of(const Work& work, Index query) const {
    return work.b * nodes + (work.first + query) / (heads / kv_heads);
  }
  Index offset_of(const Work& work, Index query) const {
    const Index group = heads / kv_heads, head = work.head * group + (work.first + query) % group;
    return (node_of(work, query) * heads + head) * head_size;
  }

  // The rows from `first` on. Past the last key, that one stands in.
  void find_rows(const Work& work, const Element* old, const Element* fresh, Index first,
                 const Element* (&rows)[kBlock]) const {
    const Index head = work.b * kv_heads + work.head;
    for (Index i = 0; i < kBlock; ++i) {
      const Index key = std::min(first + i, work.keys - 1);
      rows[i] = key < work.cached ? old + (head * capacity + key) * head_size
                                  : fresh + (head * nodes + key - work.cached) * head_size;
    }
  }

  void attend(const Work& work) const {
    thread_local Scratch input_scratch, panel_scratch, score_scratch, sum_scratch;
    constexpr bool is_narrow = std::is_same_v<Element, Half>;
    constexpr Mode mode = is_narrow ? kNarrow : kFloat;
    const Index words = is_narrow ? head_size / 2 : head_size;
    const Index padded = ceil_div(head_size, 2 * kPanel) * 2 * kPanel;
    const Index begin = window ? std::max<Index>(work.cached - window + 1, 0) / kBlock * kBlock : 0;
    const Index ahead = kBlock * head_size;

    const Inputs inputs{input_scratch.floats(Inputs::size(work.count, head_size)), work.count};
    for (Index query = 0; query < work.count; ++query) {
      const Element* from = queries + offset_of(work, query);
      inputs.fill(query, head_size, mode, false, [=](Index i) { return widen(from[i]); });
    }

    float* panels = panel_scratch.floats(kBlock * padded);
    const auto pair_at = [&](Index offset, Index stride) {
      return PanelPair{(const Word*)panels + offset, (const Word*)panels + offset + stride};
    };
    const Inputs scores{score_scratch.floats(Inputs::size(work.count, work.keys - begin)), work.count};
    const Element* rows[kBlock];
    for (Index first = begin; first < work.keys; first += kBlock) {
      find_rows(work, old_keys, new_keys, first, rows);
      for (Index key = 0; key < kBlock && first + key < work.keys; key += 2 * kPanel) {
        transpose(rows + key, words, (Word*)panels);
        transpose(rows + key + kPanel, words, (Word*)panels + words * kPanel);
        multiply(mode, inputs, pair_at(0, words * kPanel), words, scores.at(0, first - begin + key),
                 kBlock, false,
                 {(const Word*)(rows[key] + ahead), (const Word*)(rows[key + kPanel] + ahead)});
      }
    }

    float totals[kQueries];
    for (Index query = 0; query < work.count; ++query) {
      totals[query] = exponentiate(work, query, scores, begin);
    }

    float* sums = sum_scratch.floats(work.count * padded);
    for (Index first = begin; first < work.keys; first += kBlock) {
      const Index count = std::min<Index>(kBlock, work.keys - first);
      find_rows(work, old_values, new_values, first, rows);
      spread(rows, count, padded, panels);
      for (Index channel = 0; channel < padded; channel += 2 * kPanel) {
        const Element* next = rows[0] + ahead + channel * kBlock;
        multiply(kFloat, {scores.at(0, first - begin), work.count},
                 pair_at(channel * kBlock, kPanel * kBlock), count, sums + channel, padded,
                 first > begin, {(const Word*)next, (const Word*)(next + kPanel * kBlock)});
      }
    }
    for (Index query = 0; query < work.count; ++query) {
      float* __restrict to = out + offset_of(work, query);
      const float share = totals[query] == 0 ? 0 : 1 / totals[query];
      for (Index i = 0; i < head_size; ++i) to[i] = sums[query * padded + i] * share;
    }
  }

  // Turns a query's scores into unnormalised weights, and returns their sum.
  float exponentiate(const Work& work, Index query, Inputs scores, Index begin) const {
    const Index node = node_of(work, query), depth = depths[node];
    const Index end = begin + ceil_div(work.keys - begin, kLanes) * kLanes;
    const std::int32_t* node_depths = depths + work.b * nodes;
    const auto at = [&](Index key) { return scores.at(query, std::size_t(key - begin)); };

    const Index oldest = window ? std::min(work.cached + depth - window + 1, work.cached) : 0;
    for (Index key = begin; key < oldest; ++key) *at(key) = kHidden;
    for (Index other = 0; other < work.keys - work.cached; ++other) {
      const bool near = !window || depth - node_depths[other] < window;
      if (!(near && mask[node * nodes + other])) *at(work.cached + other) = kHidden;
    }
    for (Index key = work.keys; key < end; ++key) *at(key) = kHidden;

    Floats best = splat(std::numeric_limits<float>::lowest());
    for (Index key = begin; key < end; key += kLanes) best = maximum(best, load<Floats>(at(key)));
    const float top = lane_max(best);

    // A weight joins the lane of its position, so a path adds up as it will once it is cached.
    const Index whole = work.cached / kLanes * kLanes;
    Floats sum{};
    for (Index key = begin; key < end; key += kLanes) {
      const Floats weights = exponential((load<Floats>(at(key)) - top) * scale);
      store(at(key), weights);
      if (key < whole) sum += weights;
    }
    float lanes[kLanes];
    store(lanes, sum);
    for (Index key = whole; key < work.keys; ++key) {
      const Index position = key < work.cached ? key : work.cached + node_depths[key - work.cached];
      lanes[position & (kLanes - 1)] += *at(key);
    }
    return lane_sum(load<Floats>(lanes));
  }

  // Sixteen keys to one panel, [word][key].
  static void transpose(const Element* const* rows, Index words, Word* panel) {
    typedef Word Four __attribute__((vector_size(16)));
    const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
    const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
    for (int key = 0; key < kPanel; key += 4) {
      const Word* from[4];
      for (int i = 0; i < 4; ++i) from[i] = (const Word*)rows[key + i];
      Index word = 0;
      for (; word + 4 <= words; word += 4) {
        const Four a = load<Four>(from[0] + word), b = load<Four>(from[1] + word);
        const Four c = load<Four>(from[2] + word), d = load<Four>(from[3] + word);
        Word* to = panel + word * kPanel + key;
        store(to, low(low(a, c), low(b, d)));
        store(to + kPanel, high(low(a, c), low(b, d)));
        store(to + 2 * kPanel, low(high(a, c), high(b, d)));
        store(to + 3 * kPanel, high(high(a, c), high(b, d)));
      }
      for (; word < words; ++word) {
        for (int i = 0; i < 4; ++i) store(panel + word * kPanel + key + i, load<Word>(from[i] + word));
      }
    }
  }

  // Values to float32 panels, [channel / kPanel][key][kPanel].
  void spread(const Element* const* rows, Index count, Index padded, float* panels) const {
    const Index width = head_size;
    for (Index channel = 0; channel < padded; channel += kPanel) {
      float* to = panels + channel * kBlock;
      for (Index key = 0; key < count; ++key, to += kPanel) {
        const Element* from = rows[key] + channel;
        if (channel + kPanel <= width) {
          for (int i = 0; i < kPanel; i += kLanes) store(to + i, load_wide(from + i));
        } else {
          for (int i = 0; i < kPanel; ++i) to[i] = channel + i < width ? widen(from[i]) : 0;
        }
      }
    }
  }
};

}  // namespace specjax
