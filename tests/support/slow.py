"""Slow, readable twins of the fast paths, in NumPy and plain Python."""

import collections
import heapq
import itertools
import math

import numpy as np
from scipy.special import log_softmax, softmax

from specjax.drafters import lookup


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution that a sample is drawn from."""
    probabilities = softmax(np.asarray(logits, np.float64) / temperature)
    order = np.argsort(-probabilities)
    probabilities[order[top_k or len(order) :]] = 0
    probabilities /= probabilities.sum()
    if top_p < 1:
        needed = np.searchsorted(np.cumsum(probabilities[order]), top_p) + 1
        probabilities[order[needed:]] = 0
    probabilities[probabilities < min_p * probabilities.max()] = 0
    return probabilities / probabilities.sum()


def penalised(
    logits,
    prompt,
    reply,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias=None,
):
    scores = np.array(logits, np.float64)
    for token, bias in (logit_bias or {}).items():
        scores[token] += bias
    for token in {*prompt, *reply}:
        scores[token] *= repetition_penalty ** (-1 if scores[token] > 0 else 1)
    scores[list(set(reply))] -= presence_penalty
    for token in reply:
        scores[token] -= frequency_penalty
    return scores


def paths_of(tree, row=0):
    """Each live node's tokens from the anchor down, without the anchor."""
    tokens, parents = np.asarray(tree.tokens)[row].tolist(), np.asarray(tree.parents)[row].tolist()
    assert parents[0] == -1
    paths = [()]
    for node in range(1, int(tree.size[row])):
        assert 0 <= parents[node] < node
        paths.append((*paths[parents[node]], tokens[node]))
    return paths[1:]


def best_first(logits, nodes):
    """DDTree's search, on a heap."""
    log_probs = log_softmax(np.asarray(logits, np.float64), axis=-1)
    heap, found = [(0.0, ())], []
    while heap and len(found) <= nodes:
        cost, path = heapq.heappop(heap)
        found.append(path)
        for token, log_prob in enumerate(log_probs[len(path)] if len(path) < len(logits) else []):
            heapq.heappush(heap, (cost - log_prob, (*path, token)))
    return found[1:]


def beam(logits, nodes, width):
    kept, pool = [(0.0, ())], []
    for row in log_softmax(np.asarray(logits, np.float64), axis=-1):
        grown = [(cost - p, (*path, token)) for cost, path in kept for token, p in enumerate(row)]
        kept = sorted(grown)[:width]
        pool += kept
    return [path for _, path in sorted(pool)[:nodes]]


def descent(log_probs_after, depth, nodes, width, beam, confidence=0.0):
    """EAGLE-2's tree, as paths with their scores, by expanding the `beam` best at every depth."""
    level, pool = [((), 0.0)], []
    for _ in range(depth):
        children = [
            ((*path, token), score + log_prob)
            for path, score in level[:beam]
            for token, log_prob in enumerate(log_probs_after(path))
        ]
        level = sorted(children, key=lambda child: -child[1])[:width]
        pool += level
        if math.exp(level[0][1]) < confidence:
            break
    return dict(sorted(pool, key=lambda child: -child[1])[:nodes])


def lookup_scores(text, matches, depth):
    """The log-probability of every path that the lookup drafter may propose."""
    last, found = len(text) - 1, []
    for end in range(last):
        agree = (text[end - i] == text[last - i] for i in range(min(end + 1, lookup.LONGEST_MATCH)))
        if length := sum(itertools.takewhile(bool, agree)):
            found.append((length, end))
    scores = {}

    def grow(path, score, followers):
        votes = collections.defaultdict(list)
        for length, end in followers:
            votes[text[end + 1 + len(path) % (last - end)]].append((length, end))

        def odds(group):
            return sum(lookup.ODDS * (length + len(path)) ** lookup.GROWTH for length, _ in group)

        for token, group in votes.items() if len(path) < depth else ():
            scores[(*path, token)] = score + math.log(odds(group) / (1 + odds(followers)))
            grow((*path, token), scores[(*path, token)], group)

    grow((), 0.0, sorted(found, reverse=True)[:matches])
    return scores


def dflash_hidden(tensors, config, taps, block, windows, causal, added=None):
    """The drafter's normed output for an embedded block that follows the context's `taps`.

    `added` has a vector for the input of some layers.
    """
    w = {name.removesuffix(".weight"): np.asarray(t, np.float64) for name, t in tensors.items()}
    size, group = config["head_dim"], config["num_attention_heads"] // config["num_key_value_heads"]

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def heads(x, name):
        return (x @ w[name].T).reshape(len(x), -1, size)

    def rope(x, positions):
        angles = np.outer(positions, config["rope_theta"] ** (-np.arange(0, size, 2) / size))
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    context, x = norm(taps @ w["fc"].T, "hidden_norm"), np.asarray(block, np.float64)
    keys_at = np.arange(len(context) + len(x))
    queries_at = keys_at[len(context) :]
    for index, (window, is_causal) in enumerate(zip(windows, causal, strict=True)):
        at, x = f"layers.{index}.", x + (added or {}).get(index, 0)
        normed = norm(x, at + "input_layernorm")
        both = np.concatenate([context, normed])
        q = rope(norm(heads(normed, at + "self_attn.q_proj"), at + "self_attn.q_norm"), queries_at)
        k = rope(norm(heads(both, at + "self_attn.k_proj"), at + "self_attn.k_norm"), keys_at)
        v = heads(both, at + "self_attn.v_proj")
        distance = queries_at[:, None] - keys_at
        visible = (abs(distance) < (window or math.inf)) & ((distance >= 0) | (not is_causal))
        scores = np.einsum("qhd,khd->hqk", q, k.repeat(group, 1)) / math.sqrt(size)
        weights = softmax(np.where(visible, scores, -np.inf), axis=-1)
        mixed = np.einsum("hqk,khd->qhd", weights, v.repeat(group, 1))
        x = x + mixed.reshape(len(x), -1) @ w[at + "self_attn.o_proj"].T
        normed = norm(x, at + "post_attention_layernorm")
        gate, up = normed @ w[at + "mlp.gate_proj"].T, normed @ w[at + "mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[at + "mlp.down_proj"].T
    return norm(x, "norm")


def best_paths(scores, nodes, width=None):
    """The best of all scored paths; with a width, of those that a beam keeps."""
    kept, level = [], [()]
    while level:
        level = sorted((path for path in scores if path[:-1] in level), key=scores.get)[::-1][
            :width
        ]
        kept += level
    return sorted(kept, key=lambda path: (-scores[path], len(path)))[:nodes]


def pair_scores(tensors, embeddings, hidden, logits, depth, before):
    """UBTree's score of every token at an index of depth, after the token `before`."""
    w = {k.removeprefix("ubtree_selector."): np.asarray(t, np.float64) for k, t in tensors.items()}

    def factors(side):
        if f"{side}_codebook.weight" in w:
            return w[f"{side}_codebook.weight"]
        mlp = f"tied_token_factorizer.{side}_mlp"
        x = embeddings @ w[f"{mlp}.input_projection.weight"].T
        return x / (1 + np.exp(-x)) @ w[f"{mlp}.output_projection.weight"].T

    query = factors("predecessor")[before] * (w["hidden_projection.weight"] @ hidden)
    rho, kappa = (w[f"depth_conditioner.{n}_log_scale"][depth] for n in ("unary", "correction"))
    return math.exp(rho) * logits + math.exp(kappa) * factors("successor") @ query
