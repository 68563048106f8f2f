"""The ways that one model gets saved."""

import codecs
import subprocess
import sys

import numpy as np
import pytest

import specjax
from specjax.settings import Settings
from specjax.targets import read_target_config
from tests.support.checkpoints import TARGET, edit_json, edit_tensors, write_target
from tests.support.thorough import thorough

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ORIGINAL = "original_max_position_embeddings"
STRETCH = {"factor": 4.0, ORIGINAL: 2048}


def read(**config):
    return read_target_config(Settings(config, "config.json"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("yarn", STRETCH), ("llama3", {**STRETCH, "low_freq_factor": 1, "high_freq_factor": 4})],
)
def test_every_spelling_of_the_rope_reads_the_same(kind, settings):
    bare, scaling = {**TARGET, "rope_theta": None}, {"rope_type": kind, **settings}
    whole, default = {**scaling, "rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}
    spellings = [
        {**bare, "rope_theta": 1e6, "rope_scaling": scaling},
        {**bare, "rope_theta": 1000000, "rope_scaling": {"type": kind, **settings}},
        {**bare, "rope_parameters": whole},
        {**bare, ORIGINAL: 2048, "rope_parameters": {**whole, ORIGINAL: None}},
        {**bare, "rope_parameters": whole, "rope_scaling": whole, "rope_theta": 1e6},
        {**bare, "rope_parameters": default, "rope_scaling": scaling},
        {**bare, "rope_parameters": {"full_attention": whole, "sliding_attention": default}},
        {"model_type": "qwen3", "text_config": {**bare, "rope_parameters": whole}},
    ]
    assert len({read(**spelling) for spelling in spellings}) == 1
    assert read(**spellings[0]) != read(**bare, rope_parameters=default)


def test_yarn_raises_the_limit_on_positions():
    assert read(**TARGET).max_positions == 4096
    assert read(**TARGET, rope_scaling={"rope_type": "yarn", **STRETCH}).max_positions == 8192


@pytest.mark.parametrize(
    "edit",
    [
        lambda t: t.update({HEAD: t[TABLE].copy()}),
        lambda t: t.update({HEAD: t.pop(TABLE)}),
        lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, "f4")}),
    ],
)
def test_a_tied_table_is_stored_once_under_whatever_name(tmp_path, edit):
    expected = specjax.load(write_target(tmp_path, tie_word_embeddings=True), None).logits([1, 2])
    edit_tensors(tmp_path, edit)
    engine = specjax.load(tmp_path, None)
    assert engine.target.lm_head is None
    np.testing.assert_array_equal(engine.logits([1, 2]), expected)


def test_a_head_that_differs_from_the_table_is_used(plain, tmp_path):
    edit_json(write_target(tmp_path) / "config.json", tie_word_embeddings=True)
    logits = specjax.load(tmp_path, None, dtype="float32").logits([1, 2])
    np.testing.assert_array_equal(logits, plain.logits([1, 2]))


def test_settings_saved_by_a_windows_editor(plain, tmp_path):
    path = write_target(tmp_path) / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b",", b",\r\n"))
    assert specjax.load(tmp_path, None).target.config == plain.target.config


MEASURE = """
import re, sys, specjax
def kibibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
specjax.load(sys.argv[1], None)
before = kibibytes("VmRSS")
engine = specjax.load(sys.argv[2], None)
print(1024 * (kibibytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("kernels", ["", thorough("xla")])
def test_loading_never_holds_two_copies_of_the_weights(tiny_folder, tmp_path, monkeypatch, kernels):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 32768}
    write_target(tmp_path, num_hidden_layers=20, **sizes)
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, tiny_folder, tmp_path]))
    assert 0.9 < peak / (tmp_path / "model.safetensors").stat().st_size < 1.25
