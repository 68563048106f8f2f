"""Tiny EAGLE-3 checkpoints in each layout, and their logits computed directly.

`Twin` gives the logits of SpecForge's `LlamaForCausalLMEagle3` and of speculators'
`Eagle3DraftModel`. It is told what a case means, and never reads its `config.json`. Its window
moves on with each draft, as in decoding; in speculators' training it stays at the anchor.
"""

import dataclasses

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.special import expit, softmax

from tests.support.checkpoints import write_json

IDS = "eagle_aux_hidden_state_layer_ids"
REDUCED = np.flatnonzero(np.arange(264) % 5)
LAYER = {
    "model_type": "llama",
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
    "max_position_embeddings": 2048,
    "vocab_size": 264,
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`own` and `layer` are settings. Unless they say otherwise, it taps layers 0, 2 and 3."""

    layout: str
    own: dict = dataclasses.field(default_factory=dict)
    layer: dict = dataclasses.field(default_factory=dict)
    tables: tuple = ("lm_head",)
    tokens: np.ndarray = dataclasses.field(default_factory=lambda: REDUCED)

    @property
    def config(self):
        layer, own = LAYER | self.layer, {"draft_vocab_size": len(self.tokens)}
        if self.layout == "speculators":
            own |= {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
            return own | {"transformer_layer_config": layer, IDS: [1, 3, 4]} | self.own
        if self.layout == "specforge":
            own |= {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {IDS: [0, 2, 3]}}
            return layer | own | self.own
        return layer | own | {"architectures": ["LlamaForCausalLM"], IDS: [1, 3, 4]} | self.own


BOTH = ("lm_head", "embed_tokens")
CASES = {
    "authors": Case("authors"),
    "specforge, narrow": Case(
        "specforge",
        {"target_hidden_size": 48, "fc_norm": True},
        {"hidden_size": 32, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        BOTH,
    ),
    "speculators, 3.1": Case(
        "speculators",
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
        {"model_type": "qwen3", "attention_bias": True},
        BOTH,
    ),
    "speculators, sliding": Case(
        "speculators",
        {"fc_norm": True},
        {"layer_types": ["sliding_attention"], "sliding_window": 12},
        tables=(),
        tokens=np.arange(264),
    ),
}


def write_eagle(folder, case=CASES["authors"], **changes):
    layer = LAYER | case.layer
    hidden, at = layer["hidden_size"], "layers.0" if case.layout == "speculators" else "midlayer"
    inner = {
        **dict.fromkeys(["input_layernorm", "hidden_norm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (32, 2 * hidden)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (56, hidden)),
        "self_attn.q_proj": (64, 2 * hidden),
        "self_attn.o_proj": (hidden, 64),
        "mlp.down_proj": (hidden, 56),
    }
    if layer["model_type"] == "qwen3":
        inner |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (16,))
    shapes = {f"{at}.{name}": shape for name, shape in inner.items()}
    shapes |= {"fc": (hidden, 144), "norm": (hidden,)}
    rows = {"lm_head": len(case.tokens), "embed_tokens": 264}
    shapes |= {name: (rows[name], hidden) for name in case.tables}
    if case.own.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (48,) for index in range(3)}
    if case.own.get("norm_before_fc"):
        shapes["input_norm"] = (144,)
    random, tensors = np.random.default_rng(2), {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape)
        values = 1 + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        # Among many tokens, only sharp distributions make deep trees.
        is_sharp = name == "lm_head" and shape[0] > 10
        tensors[f"{name}.weight"] = values * (3 if is_sharp else 1)
        if layer.get("attention_bias") and "self_attn" in name and len(shape) == 2:
            tensors[f"{name}.bias"] = 0.3 * random.standard_normal(shape[0])
    tensors = {name: values.astype(ml_dtypes.bfloat16) for name, values in tensors.items()}
    if len(case.tokens) < 264:
        tensors["d2t"] = case.tokens - np.arange(len(case.tokens))
        tensors["t2d"] = np.isin(np.arange(264), case.tokens)
    folder.mkdir(exist_ok=True, parents=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", case.config | changes)
    return folder


class Twin:
    """In float64, with no cache: every step attends over the whole sequence again."""

    def __init__(self, case, folder, target_folder):
        self.own, self.layer = case.own, LAYER | case.layer
        target = load_file(target_folder / "model.safetensors")
        stored = {
            "embed_tokens.weight": target["model.embed_tokens.weight"],
            "lm_head.weight": target["lm_head.weight"],
        } | load_file(folder / "model.safetensors")
        self.w = {
            name.removeprefix("layers.0.").removeprefix("midlayer."): tensor.astype(float)
            for name, tensor in stored.items()
        }

    def follow(self, taps, text, drafts=()):
        """The logits after the anchor, which ends `text`, and after each draft.

        `taps` has a row for each token before the anchor.
        """
        states, tokens, logits = self.fuse(np.asarray(taps, float)), list(text[1:]), []
        for token in (*drafts, None):
            x = self.last_output(states, tokens)
            logits.append(self.linear(self.norm(x, "norm"), "lm_head"))
            states = np.vstack([states, self.norm(x, "norm") if self.own.get("norm_output") else x])
            tokens.append(token)
        return np.array(logits)

    def fuse(self, taps):
        if self.own.get("norm_before_fc"):
            taps = self.norm(taps, "input_norm")
        if self.own.get("fc_norm"):
            parts = enumerate(np.split(taps, 3, axis=-1))
            taps = np.hstack([self.norm(part, f"fc_norm.{index}") for index, part in parts])
        return self.linear(taps, "fc")

    def last_output(self, states, tokens):
        embedded = self.norm(self.w["embed_tokens.weight"][tokens], "input_layernorm")
        normed = self.norm(states, "hidden_norm")
        x = (normed if self.own.get("norm_before_residual") else states)[-1]
        x = x + self.attend(np.hstack([embedded, normed]))
        inner = self.norm(x, "post_attention_layernorm")
        gate, up = (self.linear(inner, f"mlp.{name}_proj") for name in ("gate", "up"))
        return x + self.linear(gate * expit(gate) * up, "mlp.down_proj")

    def attend(self, x):
        q, k, v = (self.linear(x, f"self_attn.{n}_proj").reshape(len(x), -1, 16) for n in "qkv")
        if self.layer["model_type"] == "qwen3":
            q, k = self.norm(q, "self_attn.q_norm"), self.norm(k, "self_attn.k_norm")
        positions = np.arange(len(x)) / self.layer.get("rope_scaling", {}).get("factor", 1)
        angles = positions[:, None, None] * self.layer["rope_theta"] ** (-np.arange(8) / 8)
        q, k = ((part[..., :8] + 1j * part[..., 8:]) * np.exp(1j * angles) for part in (q, k))
        k, v = (part[-self.layer.get("sliding_window", len(x)) :].repeat(2, 1) for part in (k, v))
        shares = softmax(np.einsum("hc,thc->ht", q[-1], k.conj()).real / 4, axis=-1)
        return self.linear(np.einsum("ht,thc->hc", shares, v).ravel(), "self_attn.o_proj")

    def norm(self, x, name):
        mean_square = np.mean(x * x, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self.layer["rms_norm_eps"]) * self.w[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)
