"""Qwen3.5's head as PyTorch code written from its specification, and tiny checkpoints with one."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_json
from tests.support.hybrids import write_hybrid

LAYER = "mtp.layers.0."
EXPERTS = LAYER + "mlp.experts."


def write_with_head(folder, family, separate=False):
    """The target, with a head whose layer is shaped like its full-attention layer."""
    model = write_hybrid(folder, family)
    generator = torch.Generator().manual_seed(1)
    layer = model.model.language_model.layers[1].state_dict()
    shapes = {LAYER + name: tensor.shape for name, tensor in layer.items()}
    shapes |= {f"mtp.{name}.weight": (48,) for name in NORMS} | {"mtp.fc.weight": (48, 96)}
    head = {name: 0.15 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    head = {name: tensor.bfloat16().float() for name, tensor in head.items()}
    head["mtp.norm.weight"] += 2  # Sharp distributions make deep trees.
    stored = dict(head)
    if separate:
        gate_up, down = stored.pop(EXPERTS + "gate_up_proj"), stored.pop(EXPERTS + "down_proj")
        for expert in range(len(down)):
            parts = *gate_up[expert].chunk(2), down[expert]
            for name, part in zip(("gate", "up", "down"), parts, strict=True):
                stored[f"{EXPERTS}{expert}.{name}_proj.weight"] = part.clone()
    path = folder / "model.safetensors"
    save_file(load_file(path) | stored, path)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    write_json(folder / "config.json", config)
    return Reference(model, head)


NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


class Reference:
    """No cache and no mask but the causal one: every step runs the whole sequence again."""

    def __init__(self, model, head):
        self.text_model, self.lm_head, self.w = model.model.language_model, model.lm_head, head
        self.config = model.config.text_config

    @torch.no_grad()
    def follow(self, text, drafts):
        """The logits and the state after the anchor, which ends `text`, and after each draft."""
        states = self.text_model(torch.tensor([text[:-1]])).last_hidden_state[0]
        tokens, first = list(text[1:]), len(states)
        for token in (*drafts, None):
            states = torch.cat([states, self.rows(states, torch.tensor(tokens))[-1:]])
            tokens.append(token)
        return self.lm_head(states[first:]).numpy(), states[first:].numpy()

    def rows(self, states, tokens):
        embedded = self.norm(self.text_model.embed_tokens(tokens), "mtp.pre_fc_norm_embedding")
        joined = torch.cat([embedded, self.norm(states, "mtp.pre_fc_norm_hidden")], dim=-1)
        x = self.linear(joined, "mtp.fc")
        x = x + self.attention(self.norm(x, LAYER + "input_layernorm"))
        x = x + self.feed_forward(self.norm(x, LAYER + "post_attention_layernorm"))
        return self.norm(x, "mtp.norm")

    def norm(self, x, name):
        scale = (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt()
        return x * scale * (1 + self.w[f"{name}.weight"])

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def attention(self, x):
        at, size, length = LAYER + "self_attn.", self.config.head_dim, len(x)
        query, gate = self.linear(x, at + "q_proj").view(length, -1, 2, size).unbind(2)
        key, value = (self.linear(x, f"{at}{n}_proj").view(length, -1, size) for n in "kv")
        rope = self.text_model.rotary_emb
        angles = torch.arange(length)[:, None, None] * rope.inv_freq
        turn, pairs = (
            torch.polar(torch.ones_like(angles) * rope.attention_scaling, angles),
            angles.shape[-1],
        )

        def rotated(heads):
            turned = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * turn
            return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], dim=-1)

        query, key = (
            rotated(self.norm(query, at + "q_norm")),
            rotated(self.norm(key, at + "k_norm")),
        )
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in (query, key, value)), is_causal=True, enable_gqa=True
        )
        return self.linear((mixed.transpose(0, 1) * gate.sigmoid()).flatten(1), at + "o_proj")

    def mlp(self, x, at):
        gate, up = self.linear(x, at + "gate_proj"), self.linear(x, at + "up_proj")
        return self.linear(torch.nn.functional.silu(gate) * up, at + "down_proj")

    def feed_forward(self, x):
        at = LAYER + "mlp."
        if EXPERTS + "down_proj" not in self.w:
            return self.mlp(x, at)
        shares, picked = (
            self.linear(x, at + "gate").softmax(-1).topk(self.config.num_experts_per_tok)
        )
        gate, up = torch.einsum("tkoi,ti->tko", self.w[EXPERTS + "gate_up_proj"][picked], x).chunk(
            2, -1
        )
        active = (
            torch.nn.functional.silu(gate) * up * (shares / shares.sum(-1, keepdim=True))[..., None]
        )
        routed = torch.einsum("tkoi,tki->to", self.w[EXPERTS + "down_proj"][picked], active)
        shared = self.mlp(x, at + "shared_expert.")
        return routed + self.linear(x, at + "shared_expert_gate").sigmoid() * shared
