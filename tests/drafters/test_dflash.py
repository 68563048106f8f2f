"""DFlash's logits against a direct computation. Its text would be right even if they were wrong."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax import core
from specjax.checkpoints.weights import Inventory
from specjax.drafters import DFlash
from specjax.drafters.block.config import default_taps
from specjax.drafters.checkpoint import drafter_config
from specjax.drafters.search import Search
from specjax.settings import Settings
from specjax.targets import read_target_config
from tests.support import slow
from tests.support.checkpoints import DRAFTER, TARGET, write_drafter
from tests.support.core import generate, padded, prefilled, rounds_of
from tests.support.oracle import Watching, oracle

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
NESTED = DRAFTER["dflash_config"]


@pytest.mark.parametrize(
    ("changes", "windows", "causal"),
    [
        ({}, [None, None], [False, False]),
        (SLIDING, [16, None], [True, False]),
        ({**SLIDING, "is_causal": False}, [16, None], [False, False]),
        (
            {"dflash_config": {**NESTED, "use_swa": True, "swa_window_size": 5}},
            [5, 5],
            [False, False],
        ),
    ],
)
@pytest.mark.cases(2)
def test_logits_after_some_rounds(plain, tiny_folder, tmp_path, changes, windows, causal):
    prompt = list(range(64))
    text = prompt + plain.generate(prompt, max_new_tokens=13).tokens
    drafter = plain.with_drafter(write_drafter(tmp_path, **changes)).drafter
    models = plain.target, Watching(oracle([text], [5]), drafter)
    request = core.Sampler.create(), core.Stop.create(264, 13)
    state = generate(*models, *request, prefilled(*models, *request, *padded([prompt]), 128))
    assert rounds_of(state) == [6, 6]
    arguments = state.draft, plain.target, state.cache.length, jnp.array(text[-1:])
    logits = jax.jit(DFlash.draft_logits)(drafter, *arguments)[0]

    context = core.Tree.chain(jnp.array([text[:-1]]))
    taps = plain.target(context, plain.target.init_cache(1, 1), (2, 0, 3))[0].taps[0]
    target = {k: v.astype(float) for k, v in load_file(tiny_folder / "model.safetensors").items()}
    block = target["model.embed_tokens.weight"][[text[-1]] + [259] * 7]
    tensors = load_file(tmp_path / "model.safetensors")
    hidden = slow.dflash_hidden(tensors, DRAFTER, np.asarray(taps), block, windows, causal)
    np.testing.assert_allclose(logits, hidden[1:] @ target["lm_head.weight"].T, atol=2e-4)


def read(config, hidden_size=48, vocab_size=264, target_layers=4):
    sizes = {"hidden_size": hidden_size, "vocab_size": vocab_size}
    target = Settings(TARGET | sizes | {"num_hidden_layers": target_layers}, "target")
    return drafter_config(Settings(config, "config.json"), read_target_config(target))


def test_settings_may_stand_at_either_level():
    nested = {"block_size": 8, "num_target_layers": 4, **NESTED}
    assert read({**DRAFTER, **nested, "dflash_config": None}) == read(DRAFTER)
    assert read({**DRAFTER, "block_size": None, "dflash_config": nested}) == read(DRAFTER)
    assert read({**DRAFTER, "dflash_config": nested}) == read(DRAFTER)


def test_the_default_taps_are_the_published_ones():
    assert default_taps(36, 5) == (1, 9, 17, 25, 33)
    assert default_taps(36, 1) == (18,)
    assert read({**DRAFTER, "dflash_config": {"mask_token_id": 1}}).taps == (1, 1)


def test_a_chain_is_as_long_as_the_block(plain, drafter_folder):
    assert plain.with_drafter(drafter_folder, nodes=63, width=1).nodes == 7


@pytest.mark.parametrize(
    ("name", "layers", "parameters"),
    [
        ("not-hub/Qwen3-4B-DFlash.specforge", 36, 537_427_200),
        ("not-hub/Qwen3-8B-DFlash.specforge", 36, 1_048_626_432),
        ("Qwen3.5-4B-DFlash", 32, 634_425_856),
    ],
)
def test_released_drafters_have_their_published_sizes(shared, name, layers, parameters):
    config, wanted = json.loads((shared / f"model-configs/{name}.json").read_text()), Inventory()
    DFlash(wanted, read(config, config["hidden_size"], config["vocab_size"], layers), Search(15))
    assert sum(np.prod(shape) for shape in wanted.shapes.values()) == parameters
