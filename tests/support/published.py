"""Tiny drafters in other projects' layouts, and NumPy twins of what those projects compute."""

import math

import numpy as np
from safetensors.numpy import load_file
from scipy.special import expit, log_softmax, softmax

from tests.support.checkpoints import DRAFTER, edit_tensors, write_drafter, write_json

HIDDEN, VOCABULARY, RANK = 48, 264, 6
REDUCED = np.arange(3, VOCABULARY, 5)
NESTED = DRAFTER["dflash_config"]
LAYERS = {
    key: value
    for key, value in DRAFTER.items()
    if key not in ("architectures", "block_size", "num_target_layers", "dflash_config")
}
CONVOLUTIONS = {
    "conv_kernel_size": 3,
    "conv_group_size": 16,
    "selector_rank": RANK,
    "selector_top_k": 5,
}
MARKOV = {
    "markov_rank": RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}

DFLASH2_TENSORS = {
    "candidate_selector.predecessor_codebook": (VOCABULARY, RANK),
    "candidate_selector.successor_codebook": (VOCABULARY, RANK),
    "candidate_selector.hidden_projection.weight": (RANK, HIDDEN),
    **{
        f"layers.{index}.{sublayer}_conv.{name}": shape
        for index in range(2)
        for sublayer in ("attention", "mlp")
        for name, shape in (
            ("base_kernel", (2, 3, HIDDEN)),
            ("kernel_projection.weight", (2 * 3 * 3, HIDDEN)),
        )
    },
}
DSPARK_TENSORS = {
    "markov_head.markov_w1.weight": (VOCABULARY, RANK),
    "markov_head.markov_w2.weight": (VOCABULARY, RANK),
    "confidence_head.proj.weight": (1, HIDDEN + RANK),
    "confidence_head.proj.bias": (1,),
}
OWN_TABLES = {"embed_tokens.weight": (VOCABULARY, HIDDEN), "lm_head.weight": (VOCABULARY, HIDDEN)}
REDUCED_TENSORS = {
    "d2t": REDUCED - np.arange(len(REDUCED)),
    "t2d": np.isin(np.arange(VOCABULARY), REDUCED),
    "lm_head.weight": (len(REDUCED), HIDDEN),
}


def nested(architecture, **settings):
    """The layout of z-lab and SpecForge."""
    return {**DRAFTER, "architectures": [architecture], "dflash_config": {**NESTED, **settings}}


def flat(architecture, **settings):
    """The layout of DeepSpec and transformers."""
    return {**LAYERS, **NESTED, "architectures": [architecture], "block_size": 8, **settings}


def speculators(algorithm, layers=(), **settings):
    return {
        "architectures": ["DFlashDraftModel"],
        "speculators_model_type": algorithm,
        "speculators_version": "0.5.0",
        "speculators_config": {"algorithm": algorithm, "default_proposal_method": "greedy"},
        "transformer_layer_config": {**LAYERS, **dict(layers)},
        "aux_hidden_state_layer_ids": [3, 1, 4],
        "block_size": 8,
        "mask_token_id": 259,
        "max_anchors": 64,
        "draft_vocab_size": VOCABULARY,
        "target_hidden_size": None,
        **settings,
    }


def write(folder, config, extra=()):
    """DFlash's tensors and the `extra` ones: an array, a shape to fill, or None to remove one."""
    random = np.random.default_rng(1)

    def edit(tensors):
        for name, value in dict(extra).items():
            if value is None:
                tensors.pop(name, None)
            elif isinstance(value, tuple):
                scale = HIDDEN**-0.5 if len(value) == 2 and value[1] >= HIDDEN else 0.8
                tensors[name] = scale * random.standard_normal(value, np.float32)
            else:
                tensors[name] = value

    edit_tensors(write_drafter(folder), edit)
    write_json(folder / "config.json", config)
    return folder


def read(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.removesuffix(".weight"): np.asarray(t, np.float64) for name, t in tensors.items()}


def hidden_states(w, taps, block, visible=(None, None)):
    """The normed output of every slot, with DFlash 2's convolutions where `w` has them.

    `visible` gives each layer's mask as a function of how far a key stands before the query.
    """
    size = DRAFTER["head_dim"]
    positions = np.arange(len(taps) + len(block))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w[name]

    def rotated(x, name):
        x = norm((x @ w[f"{name}_proj"].T).reshape(len(x), -1, size), f"{name}_norm")
        angles = np.outer(positions, DRAFTER["rope_theta"] ** (-np.arange(0, size, 2) / size))
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(a, at, rule):
        both = np.concatenate([context, a])
        q, k = rotated(both, at + "q")[len(taps) :], rotated(both, at + "k").repeat(2, 1)
        v = (both @ w[at + "v_proj"].T).reshape(len(both), -1, size).repeat(2, 1)
        scores = np.einsum("qhd,khd->hqk", q, k) / math.sqrt(size)
        if rule:
            scores = np.where(rule(positions[len(taps) :, None] - positions), scores, -np.inf)
        mixed = np.einsum("hqk,khd->qhd", softmax(scores, axis=-1), v)
        return mixed.reshape(len(a), -1) @ w[at + "o_proj"].T

    def mlp(a, at):
        gate = a @ w[at + "gate_proj"].T
        return (gate * expit(gate) * (a @ w[at + "up_proj"].T)) @ w[at + "down_proj"].T

    def convolved(z, a, name, side):
        if f"{name}.base_kernel" not in w:
            return z
        base = w[f"{name}.base_kernel"]
        delta = (a @ w[f"{name}.kernel_projection"].T).reshape(len(a), *base.shape[:2], -1)
        group, result = np.arange(HIDDEN) // CONVOLUTIONS["conv_group_size"], np.zeros_like(z)
        for slot in range(len(z)):
            for back in range(min(slot + 1, base.shape[1])):
                result[slot] += (base[side, back] + delta[slot, side, back, group]) * z[slot - back]
        return result

    context, x = norm(taps @ w["fc"].T, "hidden_norm"), block
    for index, rule in enumerate(visible):
        at = f"layers.{index}."
        a, name = norm(x, at + "input_layernorm"), at + "attention_conv"
        x = x + convolved(attention(convolved(a, a, name, 0), at + "self_attn.", rule), a, name, 1)
        a, name = norm(x, at + "post_attention_layernorm"), at + "mlp_conv"
        x = x + convolved(mlp(convolved(a, a, name, 0), at + "mlp."), a, name, 1)
    return norm(x, "norm")


def selector_step(w, hidden, logits, tokens):
    """DFlash 2: from the path so far, anchor first, to the next tokens and their scores."""

    def step(path):
        depth = len(path) - 1
        columns = np.argsort(-logits[depth])[: CONVOLUTIONS["selector_top_k"]]
        state = w["candidate_selector.hidden_projection"] @ hidden[depth]
        state = state * w["candidate_selector.predecessor_codebook"][path[-1]]
        pairs = w["candidate_selector.successor_codebook"][tokens[columns]] @ state
        return tokens[columns], logits[depth, columns] + pairs

    return step


def markov_step(w, hidden, logits, tokens):
    """DSpark, with whichever of its heads `w` has."""

    def step(path):
        depth = len(path) - 1
        if "markov_head.markov_w1" not in w:
            return tokens, logits[depth]
        latent = w["markov_head.markov_w1"][path[-1]]
        if "markov_head.gate_proj" in w:
            gate = w["markov_head.gate_proj"] @ np.concatenate([hidden[depth], latent])
            latent = expit(gate + w["markov_head.gate_proj.bias"]) * latent
        return tokens, logits[depth] + w["markov_head.markov_w2"] @ latent

    return step


def beam(step, anchor, depth, nodes, width):
    """The best paths, best first. A width of 1 gives the greedy chain."""
    kept, pool = [(0.0, (anchor,))], []
    for _ in range(depth):
        grown = []
        for cost, path in kept:
            tokens, scores = step(path)
            costs = cost - log_softmax(scores)
            grown += [(c, (*path, int(t))) for c, t in zip(costs, tokens, strict=True)]
        kept = sorted(grown)[:width]
        pool += kept
    return [path[1:] for _, path in sorted(pool)[:nodes]]
