"""Tiny UBTree and MFD checkpoints, and their outputs computed directly."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from eval.methods.mfd_ubtree import MFDUBTree
from specjax.drafters.kinds import add_trainable
from tests.support import slow
from tests.support.checkpoints import DRAFTER, edit_tensors, write_drafter

add_trainable(MFDUBTree)  # One drafter then tests both parts.

MODES = {"num_modes": 3, "mode_type": "input", "mode_layer": 1}
SELECTOR = {"rank": 8, "factorizer_hidden_width": 24, "candidate_k": 3, "depth_condition_count": 3}


def write_kind(folder, modes=None, selector=None, **changes):
    """Blocks of 4, so that every path can be listed."""
    shapes, changes = {}, {"block_size": 4, **changes}
    if modes:
        changes["dflash_config"] = DRAFTER["dflash_config"] | modes
        shapes |= {"mode_embed": (3, 48), "mode_gate.weight": (1, 48)}
    if selector:
        changes |= {"architectures": ["Qwen3UBTreeModel"], "ubtree_config": selector}
        own = {f"depth_conditioner.{name}_log_scale": (3,) for name in ("unary", "correction")}
        own["hidden_projection.weight"] = (8, 48)
        for side in ("predecessor", "successor"):
            if selector.get("token_factorizer") == "lookup":
                own[f"{side}_codebook.weight"] = (264, 8)
            else:
                own[f"tied_token_factorizer.{side}_mlp.input_projection.weight"] = (24, 48)
                own[f"tied_token_factorizer.{side}_mlp.output_projection.weight"] = (8, 24)
        shapes |= {f"ubtree_selector.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(1)
    added = {
        name: random.standard_normal(shape) * (1 if name == "mode_embed" else shape[-1] ** -0.5)
        for name, shape in shapes.items()
    }
    write_drafter(folder, **changes)
    edit_tensors(
        folder, lambda t: t.update({k: v.astype(ml_dtypes.bfloat16) for k, v in added.items()})
    )
    return folder


class Direct:
    """A drafter without sliding layers, in float64."""

    def __init__(self, folder, target_folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors, target = (
            {
                name: tensor.astype(float)
                for name, tensor in load_file(f / "model.safetensors").items()
            }
            for f in (folder, target_folder)
        )
        self.embeddings, self.head = target["model.embed_tokens.weight"], target["lm_head.weight"]
        self.modes = list(self.tensors.get("mode_embed", [0]))

    def hidden(self, taps, anchor, mode, slots=4):
        added = {self.config["dflash_config"].get("mode_layer", 0): mode}
        block, nothing = self.embeddings[[anchor] + [259] * (slots - 1)], [None, None]
        return slow.dflash_hidden(self.tensors, self.config, taps, block, nothing, nothing, added)

    def gate(self, hiddens):
        return np.array([self.tensors["mode_gate.weight"][0] @ hidden[0] for hidden in hiddens])

    def pair_scores(self, hidden, depth, before):
        state = hidden[depth + 1]
        return slow.pair_scores(
            self.tensors, self.embeddings, state, self.head @ state, depth, before
        )
