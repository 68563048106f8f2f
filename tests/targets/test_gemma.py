"""Gemma 4 against transformers, in each of its layouts."""

import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from pallas_kernels import Backend
from specjax.checkpoints.weights import Inventory, RandomWeights
from specjax.core import Tree
from specjax.core.tree import Path
from specjax.serving import programs
from specjax.serving.model import TargetFiles
from specjax.settings import Settings
from specjax.targets import build_target, read_target_config
from tests.support.checkpoints import END, edit_json, edit_tensors, write_json
from tests.support.gemma import (
    FULL,
    MODELS,
    SLIDING,
    WINDOW,
    text_settings,
    torch,
    transformers,
    write_gemma,
)
from tests.support.oracle import knowing
from tests.support.thorough import THOROUGH

IDS = np.random.default_rng(0).integers(264, size=300).tolist()
NODES = 32


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def written(name):
        return (folder := tmp_path_factory.mktemp(name)), write_gemma(folder, name)

    return written


def their_logits(model, ids):
    return model(torch.tensor([ids])).logits[0].detach().numpy()


def relative_error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


@jax.jit
def verify(target, cache, tree, path):
    features, pending = target(tree, cache)
    return target.logits(features.hidden)[0], target.commit(cache, pending, path)


def row(values):
    return jnp.asarray(np.pad(np.array(values, np.int32), (0, NODES - len(values)))[None])


def prefill(target, ids):
    """The logits and the cache, in chunks that are longer than the window."""
    cache, logits = target.init_cache(1, 96), []
    for start in range(0, len(ids), NODES):
        size = jnp.array([len(chunk := ids[start : start + NODES])], jnp.int32)
        found, cache = verify(
            target, cache, Tree.chain(row(chunk), size), Path(row(range(32)), size)
        )
        logits.append(found[: len(chunk)])
    return np.concatenate(logits), cache


@pytest.mark.parametrize(
    ("name", "kernels"),
    [*((name, "") for name in MODELS), ("edge", "xla"), ("moe", "xla"), ("moe", "interpret")],
)
@pytest.mark.cases(3)
def test_logits_beyond_the_window(written, monkeypatch, name, kernels):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    folder, model = written(name)
    found, _ = prefill(TargetFiles(folder).plan("auto")(), IDS[:90])
    assert relative_error(found, their_logits(model, IDS[:90])) < 2e-5


@pytest.mark.parametrize("length", [7, 8, 9, 40])
@pytest.mark.cases(2)
def test_a_window_follows_depth_and_rejected_nodes_evict_nothing(written, length):
    folder, model = written("edge")
    target, prompt, tokens = TargetFiles(folder).plan("auto")(), IDS[:length], IDS[100:132]
    # The deepest path comes last, so that a node's index is far from its depth.
    parents = [-1, *np.random.default_rng(0).integers(np.arange(1, 20)), 0, *range(20, 31)]
    paths = [[0]]
    for node, parent in enumerate(parents[1:], 1):
        paths.append([*paths[parent], node])
    assert max(map(len, paths)) == 13 > WINDOW

    cache = prefill(target, prompt)[1]
    tree = Tree(row(tokens), row(parents), jnp.array([NODES], jnp.int32))
    for taken in (paths[-1], paths[21]):
        path = Path(row(taken), jnp.array([len(taken)], jnp.int32))
        logits, after = verify(target, cache, tree, path)
        expected = prefill(target, prompt + [tokens[node] for node in taken])[1]
        for ours, theirs in zip(*map(jax.tree.leaves, (after, expected)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-5)
    for leaf in set(range(NODES)) - set(parents):
        expected = their_logits(model, prompt + [tokens[node] for node in paths[leaf]])
        assert relative_error(np.asarray(logits)[paths[leaf]], expected[length:]) < 2e-5


def test_drafted_text_is_that_of_transformers_as_the_cache_grows(written, monkeypatch):
    monkeypatch.setattr(programs, "FIRST_BUCKET", 64)
    # The oracle's nodes are added to the first room.
    monkeypatch.setattr("specjax.serving.request._FIRST_ROOM", -20)
    folder, model = written("edge")
    prompt, options = IDS[:230], {"max_new_tokens": 49, "repetition_penalty": 1.5}
    text = model.generate(torch.tensor([prompt]), do_sample=False, **options)[0].tolist()
    assert len(set(text[230:])) > 10
    engine = knowing(specjax.load(folder, None), text, 11)
    reply = engine.generate(prompt, **options)
    shapes = [key[1] for key in engine.scheduler.programs.executables]
    assert (1, 256, 1) in shapes and (1, 512) in shapes  # of prefill, and of rounds
    assert (prompt + reply.tokens, reply.rounds) == (text, [12] * 4)


@THOROUGH
def test_in_bfloat16_the_embeddings_scale_is_rounded_too(written):
    folder, model = written("edge")
    target = TargetFiles(folder).plan("bfloat16")()
    assert 1e-4 < relative_error(prefill(target, IDS[:40])[0], their_logits(model, IDS[:40])) < 0.1
    ids = jnp.array([[5]])
    np.testing.assert_array_equal(target.embed(ids), 6.9375 * target.embed_tokens.rows(ids))


def released(written, tmp_path, **changes):
    """The wrapper of the hub: other senses, unused keys and values, and no `per_layer_config`."""
    folder = shutil.copytree(written("edge")[0], tmp_path / "released")
    text = text_settings(MODELS["edge"], {"model_type": "gemma4_text"}, changes)
    wrapper = {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]}
    write_json(folder / "config.json", wrapper | {"text_config": text})

    def wrap(tensors):
        tensors["model.layers.3.self_attn.k_proj.weight"] = np.ones((32, 48), "f4")
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for part in ("vision_tower", "audio_tower", "embed_vision", "embed_audio"):
            tensors[f"model.{part}.weight"] = np.ones(3, "f4")

    edit_tensors(folder, wrap)
    return folder


def test_the_wrapper_holds_the_same_model(written, tmp_path):
    assert "per_layer_config" in json.loads((written("edge")[0] / "config.json").read_text())
    wrapped, alone = (
        TargetFiles(folder).plan("auto")()
        for folder in (released(written, tmp_path), written("edge")[0])
    )
    assert wrapped.config.layers == alone.config.layers
    assert wrapped.config.logit_cap == alone.config.logit_cap
    for first, second in zip(*map(jax.tree.leaves, (wrapped, alone)), strict=True):
        np.testing.assert_array_equal(first, second)


def test_without_a_generation_config_the_end_of_a_turn_stops_a_reply(written, tmp_path):
    folder = released(written, tmp_path, eos_token_id=256)
    (folder / "generation_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", eos_token="<|pad|>", eot_token="<|end|>")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert TargetFiles(folder).defaults.options.eos_token_id == (256, END)


def read(name="edge", **changes):
    settings = text_settings(MODELS[name], {"model_type": "gemma4_text"}, changes)
    return read_target_config(Settings(settings, "config.json"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_shared_layers": 4}, "none to take its keys from"),
        ({"num_kv_shared_layers": 9}, "none to take its keys from"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "silu"}, "hidden_activation"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"final_logit_softcapping": -1}, "final_logit_softcapping"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config cannot set skip"),
        ({"per_layer_config": {"5": {}}}, "names layer '5' of 5"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, "cannot read those of layer 1"),
        ({"enable_moe_block": True, "num_experts": 2, "top_k_experts": 3}, "top_k_experts is 3"),
        ({"backbone_hidden_size": 48}, "this is a drafter"),
    ],
)
def test_what_is_not_implemented_is_refused(changes, message):
    with pytest.raises(specjax.SpecjaxError, match=message):
        read(**changes)


def test_absent_settings_default_as_in_transformers():
    least = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 8}
    least |= {"num_hidden_layers": 8}
    whole = transformers.Gemma4TextConfig(**least).to_dict()
    found = read_target_config(Settings(least | {"model_type": "gemma4_text"}, ""))
    assert found == read_target_config(Settings(whole, ""))


def test_only_full_layers_with_keys_of_their_own_grow():
    settings = text_settings(MODELS["edge"], {"model_type": "gemma4_text"})
    assert settings["layer_types"] == [SLIDING, FULL, SLIDING, SLIDING, FULL]

    def cache(capacity):
        weights = RandomWeights(Backend("bfloat16", "xla"))
        return build_target(Settings(settings, ""), weights).init_cache(1, capacity).layers

    for capacity in (5, 4096):
        entries, ring = jax.eval_shape(functools.partial(cache, capacity)), min(capacity, WINDOW)
        assert [e and e.keys.shape[2] for e in entries] == [ring, capacity, ring, None, None]
        held = sum(2 * array.size for array in jax.tree.leaves(entries))
        assert read().cache_bytes(capacity, "bfloat16") == held


@pytest.mark.parametrize(
    ("name", "billions"), [("E4B-it", 4.6), ("26B-A4B", 3.8), ("31B-it", 30.7)]
)
@pytest.mark.cases(2)
def test_real_configurations_want_transformers_tensors(shared, name, billions):
    settings = json.loads((shared / f"model-configs/gemma-4-{name}.json").read_text())
    config = build_target(Settings(settings, name), wanted := Inventory()).config
    with torch.device("meta"):
        text = transformers.Gemma4TextConfig(**settings["text_config"])
        tensors = transformers.Gemma4ForCausalLM(text).state_dict()
    assert wanted.shapes == {k: tuple(v.shape) for k, v in tensors.items() if k != "lm_head.weight"}
    assert round(config.active_parameter_count() / 1e9, 1) == billions
    assert config.max_positions == text.max_position_embeddings
