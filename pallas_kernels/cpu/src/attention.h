// Attention of a tree's nodes over the cache and their ancestors.
//
// Blocks of keys are turned into panels as they are read, and values are multiplied where they lie.
// So the cache keeps the layout that every other implementation uses.
#pragma once

#include <limits>
#include <type_traits>

#include "pool.h"
#include "product.h"

namespace specjax {

template <typename Element>
struct TreeAttention {
  const Element* queries;                // [batch][asked][heads][head_size]
  const Element *new_keys, *new_values;  // [batch][kv_heads][nodes][head_size]
  const Element *old_keys, *old_values;  // [batch][kv_heads][capacity][head_size]
  const bool* mask;                      // [batch][nodes][nodes]
  const std::int32_t *depths, *size, *length;
  Index batch, asked, nodes, heads, kv_heads, head_size, capacity;
  Index window;  // 0 for none; with one, the cache is a ring
  float scale;
  float* out;  // as the queries

  void run() const {
    Index total = 0;
    for (Index b = 0; b < batch; ++b) {
      total += asking(b) * heads;
      float* row = out + b * asked * heads * head_size;
      std::fill(row + asking(b) * heads * head_size, row + asked * heads * head_size, 0.0f);
    }
    // Each thread gets as many queries as the next, even if that splits a head between two.
    Pool& pool = Pool::instance();
    const Index tasks =
        std::min(total, ceil_div(total, kQueries * pool.threads()) * pool.threads());
    pool.run(tasks, [&](Index task) {
      const Index first = total * task / tasks, last = total * (task + 1) / tasks;
      for (Index b = 0, start = 0; b < batch && start < last; ++b) {
        const Index count = asking(b) * (heads / kv_heads);
        for (Index head = 0; head < kv_heads; ++head, start += count) {
          const Index from = std::max(first, start), to = std::min(last, start + count);
          if (from < to) attend(work_on(b, head, from - start, to - from), to < last);
        }
      }
    });
  }

 private:
  static constexpr bool kIsNarrow = std::is_same_v<Element, Half>;
  static constexpr Mode kKeyMode = kIsNarrow ? kNarrow : kFloat;
  static constexpr Index kQueries = 96;  // at most, in one task
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  // Cached positions from `position` on, which lie together from `row` on, and are scored from
  // `slot` on. A ring has two such runs.
  struct Run {
    Index position, row, count, slot;

    Index next_slot() const { return slot + ceil_div(count, kBlock) * kBlock; }
  };

  // Some queries of one key-value head, numbered by node and then within the group. A query's
  // scores are those of the `old` runs, which end at `length`, and from slot `fresh` those of the
  // nodes.
  struct Work {
    Index b, head, first, count;
    Run old[2];
    Index length, fresh, live;
  };

  Index live(Index b) const { return std::clamp<Index>(size[b], 0, nodes); }
  Index asking(Index b) const { return std::min(live(b), asked); }
  Work work_on(Index b, Index head, Index first, Index count) const {
    const Index end = std::clamp<Index>(length[b], 0, window ? INT32_MAX : capacity);
    const Index begin = window ? end - std::min({end, window - 1, capacity}) : 0;
    const Index row = window ? begin % capacity : 0;
    const Run older{begin, row, std::min(end - begin, capacity - row), 0};
    const Run newer{begin + older.count, 0, end - begin - older.count, older.next_slot()};
    return {b, head, first, count, {older, newer}, end, newer.next_slot(), live(b)};
  }
  Index node_of(const Work& work, Index query) const {
    return work.b * nodes + quick_div(work.first + query, quick_div(heads, kv_heads));
  }
  Index offset_of(const Work& work, Index query) const {
    const Index group = quick_div(heads, kv_heads), node = quick_div(work.first + query, group);
    const Index head = work.head * group + work.first + query - node * group;
    return ((work.b * asked + node) * heads + head) * head_size;
  }

  void attend(const Work& work, bool has_successor) const {
    thread_local Scratch input_scratch, score_scratch, sum_scratch;
    const Inputs inputs{input_scratch.floats(Inputs::size(work.count, head_size)), work.count};
    for (Index query = 0; query < work.count; ++query) {
      const Element* from = queries + offset_of(work, query);
      inputs.fill(query, head_size, kKeyMode, false, [=](Index i) { return widen(from[i]); });
    }

    const Index head = work.b * kv_heads + work.head;
    const auto old = [&](const Run& run) { return (head * capacity + run.row) * head_size; };
    const Index fresh = head * nodes * head_size;
    const Index slots = Inputs::size(work.count, work.fresh + work.live);
    const Inputs scores{score_scratch.floats(slots), work.count};
    const auto scores_from = [&](Index slot) { return Inputs{scores.at(0, slot), work.count}; };
    for (const Run& run : work.old) {
      score(inputs, old_keys + old(run), old_values + old(run), run.count, scores_from(run.slot));
    }
    score(inputs, new_keys + fresh, new_values + fresh, work.live, scores_from(work.fresh));

    float totals[kQueries];
    for (Index query = 0; query < work.count; ++query) {
      totals[query] = exponentiate(work, query, scores);
    }

    const Index padded = ceil_div(head_size, kBlock) * kBlock;
    float* sums = sum_scratch.floats(work.count * padded);
    std::fill_n(sums, work.count * padded, 0.0f);
    // Scoring fetched the values. To keep memory busy, mixing fetches the next head's keys.
    const Index row_bytes = head_size * sizeof(Element);
    for (const Run& run : work.old) {
      const Element *values = old_values + old(run), *keys = old_keys + old(run);
      const Index later = (std::intptr_t(keys) - std::intptr_t(values)) + capacity * row_bytes;
      mix(scores_from(run.slot), values, run.count, sums, padded, has_successor ? later : 0);
    }
    mix(scores_from(work.fresh), new_values + fresh, work.live, sums, padded, 0);
    for (Index query = 0; query < work.count; ++query) {
      float* __restrict to = out + offset_of(work, query);
      const float share = totals[query] == 0 ? 0 : 1 / totals[query];
      for (Index i = 0; i < head_size; ++i) to[i] = sums[query * padded + i] * share;
    }
  }

  // The products of the queries with `count` keys. Meanwhile their values are fetched: half of
  // a block while it is turned, and the rest while it is multiplied.
  void score(Inputs inputs, const Element* keys, const Element* values, Index count,
             Inputs scores) const {
    thread_local Scratch scratch;
    const Index words = head_size * sizeof(Element) / sizeof(Word), stride = words * kPanel;
    Word* panels = (Word*)scratch.floats((kGroup + 1) * stride);
    for (Index first = 0; first < count; first += kBlock) {
      Panels group{{}, ceil_div(std::min<Index>(kBlock, count - first), kPanel), words};
      for (Index p = 0; p < kGroup; ++p) group.start[p] = (const char*)(panels + p * stride);
      const Word* later = (const Word*)values + first * words;
      for (Index p = 0; p < group.count; ++p) {
        const Index key = first + p * kPanel;
        const Word* from = (const Word*)keys + key * words;
        if (count - key < kPanel) {  // A whole panel would read past the last key.
          std::memcpy(panels + kGroup * stride, from, (count - key) * words * sizeof(Word));
          from = panels + kGroup * stride;
        }
        transpose(from, words, panels + p * stride, later + p * stride / 2);
      }
      group.later = std::intptr_t(later) - std::intptr_t(panels);
      multiply(kKeyMode, inputs, group, scores.at(0, first), kBlock, false);
    }
  }

  // Turns a query's scores into unnormalised weights, and returns their sum.
  float exponentiate(const Work& work, Index query, Inputs scores) const {
    const Index node = node_of(work, query), depth = depths[node];
    const std::int32_t* node_depths = depths + work.b * nodes;
    const auto at = [&](Index slot) { return scores.at(query, slot); };
    const Index end = work.fresh + ceil_div(work.live, kLanes) * kLanes;

    const Index oldest = window ? work.length + depth - window + 1 : 0;
    for (const Run& run : work.old) {
      const Index too_old = std::min(oldest - run.position, run.count), past = run.slot + run.count;
      for (Index i = 0; i < too_old; ++i) *at(run.slot + i) = kHidden;
      std::fill_n(at(past), run.next_slot() - past, kHidden);
    }
    for (Index other = 0; other < end - work.fresh; ++other) {
      const bool seen = other < work.live && mask[node * nodes + other] &&
                        (!window || depth - node_depths[other] < window);
      if (!seen) *at(work.fresh + other) = kHidden;
    }

    Floats best = splat(std::numeric_limits<float>::lowest());
    for (Index slot = 0; slot < end; slot += kLanes) best = maximum(best, load<Floats>(at(slot)));
    const float top = lane_max(best), factor = scale;
    for (Index slot = 0; slot < end; slot += kLanes) {
      store(at(slot), exponential((load<Floats>(at(slot)) - top) * factor));
    }

    // Each weight joins the lane of its position, so a path adds up as it will once cached.
    float lanes[2 * kLanes] = {};  // Twice over, so that any rotation of them is one load.
    for (const Run& run : work.old) {
      if (!run.count) continue;
      const Index turn = run.position & (kLanes - 1);
      Floats sum = load<Floats>(lanes + turn);
      for (Index i = 0; i < run.count; i += kLanes) sum += load<Floats>(at(run.slot + i));
      store(lanes, sum), store(lanes + kLanes, sum);
      sum = load<Floats>(lanes + kLanes - turn);
      store(lanes, sum), store(lanes + kLanes, sum);
    }
    for (Index other = 0; other < work.live; ++other) {
      lanes[(work.length + node_depths[other]) & (kLanes - 1)] += *at(work.fresh + other);
    }
    return lane_sum(load<Floats>(lanes));
  }

  // sums[query] += weights[query] times `count` values, in runs that stay in the first cache.
  void mix(Inputs weights, const Element* values, Index count, float* sums, Index padded,
           Index later) const {
    constexpr Index run = 2 * kBlock;
    for (Index first = 0; first < count; first += run) {
      for (Index channel = 0; channel < head_size; channel += kBlock) {
        Panels group{{},
                     std::min<Index>(kBlock, head_size - channel) / kPanel,
                     std::min(run, count - first),
                     head_size * Index(sizeof(Element)),
                     later};
        for (Index p = 0; p < kGroup; ++p) {
          const Index start = channel + std::min(p, group.count - 1) * kPanel;
          group.start[p] = (const char*)(values + first * head_size + start);
        }
        multiply(kIsNarrow ? kRows : kFloat, {weights.at(0, first), weights.rows}, group,
                 sums + channel, padded, true);
      }
    }
  }

  // Sixteen keys to one panel, [word][key]. Fetches half as many bytes at `later`.
  static void transpose(const Word* keys, Index words, Word* panel, const Word* later) {
    for (int key = 0; key < kPanel; key += 8) {
      for (Index word = 0; word < words; word += 4, later += 16) {
        fetch_for_later(later);
        const Word* from = keys + key * words + word;
        Word* to = panel + word * kPanel + key;
#if defined(__AVX2__)
        const auto two = [&](int i) {  // Each half of a vector is a transposition of its own.
          const __m256 low = _mm256_castps128_ps256(load<__m128>(from + i * words));
          return _mm256_insertf128_ps(low, load<__m128>(from + (i + 4) * words), 1);
        };
        const __m256 a = two(0), b = two(1), c = two(2), d = two(3);
        const __m256 ac0 = _mm256_unpacklo_ps(a, c), ac1 = _mm256_unpackhi_ps(a, c);
        const __m256 bd0 = _mm256_unpacklo_ps(b, d), bd1 = _mm256_unpackhi_ps(b, d);
        store(to, _mm256_unpacklo_ps(ac0, bd0));
        store(to + kPanel, _mm256_unpackhi_ps(ac0, bd0));
        store(to + 2 * kPanel, _mm256_unpacklo_ps(ac1, bd1));
        store(to + 3 * kPanel, _mm256_unpackhi_ps(ac1, bd1));
#else
        for (int i = 0; i < 4; ++i) {
          for (int j = 0; j < 8; ++j) to[i * kPanel + j] = from[j * words + i];
        }
#endif
      }
    }
  }
};

}  // namespace specjax
