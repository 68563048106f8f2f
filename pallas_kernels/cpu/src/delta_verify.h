// The delta rule over a tree, without a state for each node.
//
// A state's columns do not depend on each other. So a strip of them, small enough for the cache,
// goes through the tree depth first, and only the strips of unfinished forks are kept. That takes
// up to twice the arithmetic of TreeWY's solve, and in return it is the recurrence to the bit.
#pragma once

#include "delta_steps.h"
#include "pool.h"

namespace specjax {

struct DeltaSizes {
  Index batch, nodes, key_heads, heads, key_size, value_size, decays, taps;

  Index group() const { return heads / key_heads; }
  Index channels() const { return 2 * key_heads * key_size + heads * value_size; }
  Index width() const { return channels() + heads * (value_size + decays + 1); }
  Index state() const { return key_size * value_size; }
};

// An order in which to visit a tree, and a slot for the strip of each node that has children.
// The child with most descendants comes last and takes over its parent's slot, so a tree of n
// nodes needs at most log2(n) + 1 slots.
struct Tour {
  struct Node {
    Index parent = -1, weight = 1, heir = -1, slot = 0, next = 0, end = 0;
  };
  std::vector<Node> nodes;
  std::vector<Index> order;
  Index slots = 1;

  Tour(const bool* mask, Index stride, Index size) : nodes(size), order(size) {
    for (Index i = size - 1; i >= 0; --i) {
      Index above = i - 1;
      while (above >= 0 && !mask[i * stride + above]) --above;
      if ((nodes[i].parent = above) < 0) continue;
      Node& parent = nodes[above];
      parent.weight += nodes[i].weight;
      if (parent.heir < 0 || nodes[i].weight > nodes[parent.heir].weight) parent.heir = i;
    }
    Node top;
    for (Index i = 0; i < size; ++i) {
      Node &node = nodes[i], &parent = node.parent < 0 ? top : nodes[node.parent];
      const bool inherits = parent.heir == i;
      // Siblings fill their parent's stretch of the order from its front, and the heir its back.
      const Index place = inherits ? parent.end - node.weight : parent.next;
      if (!inherits) parent.next += node.weight;
      order[place] = i;
      node.next = place + 1;
      node.end = place + node.weight;
      node.slot = node.parent < 0 ? 0 : parent.slot + !inherits;
      slots = std::max(slots, node.slot + 1);
    }
  }
};

struct DeltaVerify : DeltaSizes {
  const float* projected;    // [batch][nodes][width]
  const float* convolution;  // [taps][channels]
  const float *rate, *bias, *norm;
  const float* recurrent;  // [batch][heads][key_size][value_size]
  const float* recent;     // [batch][taps - 1][channels]
  const bool* mask;        // [batch][nodes][nodes]
  const std::int32_t* size;
  float decay_floor;  // 0 for none
  bool silu_gate;
  float eps;
  float *mixed, *inputs, *keys, *updates, *log_decay;
  float* snapshots;  // null, except for the baseline, which stores a state for each node here

  void run() const {
    std::vector<Tour> tours;
    for (Index b = 0; b < batch; ++b) {
      tours.emplace_back(mask + b * nodes * nodes, nodes, std::clamp<Index>(size[b], 0, nodes));
    }
    Pool::instance().run(batch * key_heads, [&](Index task) {
      verify(tours[task / key_heads], task / key_heads, task % key_heads);
    });
  }

 private:
  // Rows lie too far apart for the processor to foresee the next, so later ones are prefetched.
  static constexpr Index kRowsAhead = 3;

  // SiLU or the sigmoid. Its arithmetic hides the wait for two other rows of the same length.
  __attribute__((noinline)) static void activate(const float* x, Index count, bool silu, float* to,
                                                 const float* first_ahead,
                                                 const float* second_ahead) {
    for (Index i = 0; i < count; i += kLanes) {
      __builtin_prefetch(first_ahead + i);
      __builtin_prefetch(second_ahead + i);
      const Floats values = load<Floats>(x + i), opened = sigmoid_of(values);
      store(to + i, silu ? values * opened : opened);
    }
  }

  // A node's terms for one head. `update` holds the value until the node has been visited.
  struct Terms {
    float *query, *key, *decay, *faded_query, *faded_key, *update, *output, &beta, &overlap;
  };

  Index terms_size() const { return 5 * key_size + 2 * value_size + 16; }

  Terms terms_of(float* all, Index node) const {
    float *k = all + node * terms_size(), *v = k + 5 * key_size;
    return {k, k + key_size,   k + 2 * key_size,  k + 3 * key_size,     k + 4 * key_size,
            v, v + value_size, v[2 * value_size], v[2 * value_size + 1]};
  }

  void verify(const Tour& tour, Index b, Index key_head) const {
    thread_local Scratch scratch;
    const Index live = tour.order.size(), first_row = b * nodes;
    float* all = scratch.floats(live * terms_size() + tour.slots * key_size * kStrip * kLanes);
    for (Index node = 0; node < live; ++node) {
      const Terms terms = terms_of(all, node);
      convolve(tour, b, node, key_head * key_size, key_size, terms.query);
      convolve(tour, b, node, (key_heads + key_head) * key_size, key_size, terms.key);
      scale_to(1 / std::sqrt(float(key_size)), terms.query);
      scale_to(1, terms.key);
      terms.overlap = dot(terms.query, terms.key, key_size);
      std::copy_n(terms.key, key_size,
                  keys + ((first_row + node) * key_heads + key_head) * key_size);
    }
    for (Index head = key_head * group(); head < (key_head + 1) * group(); ++head) {
      for (Index node = 0; node < live; ++node) {
        const Index column = 2 * key_heads * key_size + head * value_size;
        convolve(tour, b, node, column, value_size, terms_of(all, node).update);
        open_gates(first_row + node, head, terms_of(all, node));
      }
      snapshots ? take_snapshots(tour, b, head, all) : walk(tour, b, head, all);
      for (Index node = 0; node < live; ++node) finish(first_row + node, head, terms_of(all, node));
      for (Index row = first_row + live; row < first_row + nodes; ++row) {
        std::fill_n(mixed + (row * heads + head) * value_size, value_size, 0.0f);
      }
    }
  }

  // Convolves `count` channels along a node's path, and keeps the node's own for the commit.
  __attribute__((noinline)) void convolve(const Tour& tour, Index b, Index node, Index column,
                                          Index count, float* to) const {
    const float* own = projected + (b * nodes + node) * width() + column;
    float* kept = inputs + (b * nodes + node) * channels() + column;
    const float* weights = convolution + (taps - 1) * channels() + column;
    for (Index i = 0; i < count; i += kLanes) {
      const Floats x = load<Floats>(own + i);
      store(kept + i, x);
      store(to + i, x * load<Floats>(weights + i));
    }
    for (Index tap = 1; tap < taps; ++tap) {
      node = node >= 0 ? tour.nodes[node].parent : node - 1;
      const float* x = column + (node >= 0 ? projected + (b * nodes + node) * width()
                                           : recent + ((b + 1) * (taps - 1) + node) * channels());
      weights -= channels();
      for (Index i = 0; i < count; i += kLanes) {
        const Floats weight = load<Floats>(weights + i);
        store(to + i, multiply_add(load<Floats>(x + i), weight, load<Floats>(to + i)));
      }
    }
    activate(to, count, true, to, own + kRowsAhead * width(), kept + kRowsAhead * channels());
  }

  void scale_to(float length, float* x) const {
    const float scale = length / std::sqrt(dot(x, x, key_size) + 1e-6f);
    for (Index i = 0, end = key_size; i < end; i += kLanes)
      store(x + i, load<Floats>(x + i) * scale);
  }

  void open_gates(Index row, Index head, const Terms terms) const {
    const float* rest = projected + row * width() + channels() + heads * value_size;
    const float *x = rest + head * decays, *offset = bias + head * decays;
    __builtin_prefetch(x + kRowsAhead * width());
    __builtin_prefetch(rest + heads * decays + head + kRowsAhead * width());
    float* logs = log_decay + (row * heads + head) * decays;
    if (decay_floor == 0) {
      for (Index i = 0; i < decays; ++i) {
        const float sum = x[i] + offset[i];
        logs[i] = -rate[head] * (std::max(sum, 0.0f) + std::log1p(std::exp(-std::abs(sum))));
      }
    } else if (decays == 1) {
      *logs = decay_floor * sigmoid_of(splat(rate[head] * (*x + *offset)))[0];
    } else {
      for (Index i = 0; i < decays; i += kLanes) {
        const Floats sum = load<Floats>(x + i) + load<Floats>(offset + i);
        store(logs + i, decay_floor * sigmoid_of(rate[head] * sum));
      }
    }
    decays_of(logs, decays, key_size, terms.decay);
    for (Index i = 0, end = key_size; i < end; i += kLanes) {
      const Floats decay = load<Floats>(terms.decay + i);
      store(terms.faded_query + i, load<Floats>(terms.query + i) * decay);
      store(terms.faded_key + i, load<Floats>(terms.key + i) * decay);
    }
    terms.beta = sigmoid_of(splat(rest[heads * decays + head]))[0];
  }

  // A strip of a node's update and output, from its parent's state.
  template <int vectors>
  INLINE void visit(Rows state, bool is_root, Index column, const Terms& terms) const {
    Floats recalled[vectors], seen[vectors];
    // The strips of one committed state, between them, prefetch the next head's.
    const float* ahead = state.data - column + this->state() + column * key_size;
    const float *key = terms.faded_key, *query = terms.faded_query;
    is_root ? recall<vectors, true>(state, key_size, key, query, ahead, recalled, seen)
            : recall<vectors, false>(state, key_size, key, query, ahead, recalled, seen);
    for (int v = 0; v < vectors; ++v) {
      const Index i = column + v * kLanes;
      const Floats update = terms.beta * (load<Floats>(terms.update + i) - recalled[v]);
      store(terms.update + i, update);
      store(terms.output + i, multiply_add(splat(terms.overlap), update, seen[v]));
    }
  }

  void walk(const Tour& tour, Index b, Index head, float* all) const {
    float* strips = all + tour.order.size() * terms_size();
    in_blocks<kStrip>(value_size, [&](auto vectors, Index column) {
      const auto strip = [&](Index node) {
        return strips + tour.nodes[node].slot * key_size * vectors * kLanes;
      };
      const Rows committed{recurrent + (b * heads + head) * state() + column, value_size};
      for (Index node : tour.order) {
        const Index parent = tour.nodes[node].parent;
        const Rows before = parent < 0 ? committed : Rows{strip(parent), vectors * kLanes};
        const Terms terms = terms_of(all, node);
        visit<vectors>(before, parent < 0, column, terms);
        if (tour.nodes[node].heir < 0) continue;
        const Change change{terms.decay, terms.key, terms.update + column};
        change_strip<vectors>(before, key_size, change, strip(node));
      }
    });
  }

  void take_snapshots(const Tour& tour, Index b, Index head, float* all) const {
    const auto snapshot = [&](Index node) {
      return snapshots + ((b * nodes + node) * heads + head) * state();
    };
    for (Index node : tour.order) {  // Depth first, a parent's snapshot is likely still cached.
      const Index parent = tour.nodes[node].parent;
      const float* before =
          parent < 0 ? recurrent + (b * heads + head) * state() : snapshot(parent);
      const Terms terms = terms_of(all, node);
      in_blocks<kStrip>(value_size, [&](auto vectors, Index column) {
        visit<vectors>({before + column, value_size}, parent < 0, column, terms);
      });
      const Change change{terms.decay, terms.key, terms.update};
      replay(before, snapshot(node), key_size, value_size, change, 1, 1);
    }
  }

  void finish(Index row, Index head, const Terms& terms) const {
    const float* gates = projected + row * width() + channels() + head * value_size;
    const float *output = terms.output, *weight = norm, scale = rms_scale(output, value_size, eps);
    const Index first = (row * heads + head) * value_size, ahead = kRowsAhead * heads * value_size;
    float *to = mixed + first, *kept = updates + first;
    activate(gates, value_size, silu_gate, to, gates + kRowsAhead * width(), to + ahead);
    for (Index i = 0, end = value_size; i < end; i += kLanes) {
      __builtin_prefetch(kept + ahead + i);
      const Floats normed = load<Floats>(output + i) * scale * load<Floats>(weight + i);
      store(to + i, load<Floats>(to + i) * normed);
    }
    std::copy_n(terms.update, value_size, kept);
  }
};

}  // namespace specjax
