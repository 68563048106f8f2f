"""A mistake is named before anything compiles."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import specjax
from tests.support.checkpoints import edit_json, edit_tensors, write_drafter, write_json


@pytest.fixture
def refused(plain, compilations):
    def check(cause, function, *arguments, **options):
        with pytest.raises(specjax.SpecjaxError, match=cause):
            function(*arguments, **options)
        assert not compilations

    return check


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


LINEAR = {"rope_type": "linear", "factor": 2}
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize("name", [*FILES, "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_cut_file(refused, folder, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: int(kept * len(data))])
    refused(re.escape(name), specjax.load, folder)


@pytest.mark.parametrize("name", FILES[:3])
def test_a_missing_file(refused, folder, name):
    (folder / name).unlink()
    refused(re.escape(name), specjax.load, folder)


def test_weights_that_are_not_safetensors(refused, folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid 1")
    refused("git lfs pull", specjax.load, folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    refused("pickled .* never read", specjax.load, folder)


def test_bad_shards(refused, folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    for shard, cause in (("b.safetensors", "lacks the shard b"), ("../b", "not a file of this")):
        index = {"weight_map": {"x": "a.safetensors", "y": shard}}
        write_json(folder / "model.safetensors.index.json", index)
        refused(cause, specjax.load, folder)


def test_names_that_are_no_folder(refused, folder):
    refused("does not exist", specjax.load, folder / "absent")
    refused("does not exist", specjax.load, "./absent")
    refused("is a file", specjax.load, folder / "config.json")
    refused("hub id or a folder", specjax.load, None)
    refused("not a folder, and the hub", specjax.load, "no such name")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba", "architectures": None}, "architecture mamba .* llama"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor is missing"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "rope_theta is given twice"),
        ({"partial_rotary_factor": 0.5, "rope_scaling": LINEAR}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 1e308}}, "factor must be .* to 1e30"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"hidden_size": "48"}, "hidden_size must be a whole number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"num_hidden_layers": 10**9}, "limit is 1024"),
        ({"num_hidden_layers": 5}, r"Missing tensors: model\.layers\.4"),
        ({"vocab_size": 300}, r"lm_head.weight is \[264, 48\], not \[300, 48\]"),
    ],
)
def test_an_unsupported_or_wrong_configuration(refused, folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    refused(cause, specjax.load, folder)


def test_a_misshapen_table_stored_under_the_heads_name(refused, folder):
    edit_tensors(folder, lambda t: t.pop("model.embed_tokens.weight"))
    edit_json(folder / "config.json", tie_word_embeddings=True, vocab_size=300)
    refused(r"lm_head.weight is \[264, 48\], not \[300, 48\]", specjax.load, folder)


def test_quantised_tensors(refused, folder):
    edit_tensors(folder, lambda t: t.update({"model.norm.weight": np.ones(48, np.int8)}))
    refused("model.norm.weight is I8", specjax.load, folder)


def test_code_in_a_checkpoint_never_runs(folder, tmp_path):
    (folder / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Evil: pass")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "evil.Evil"})
    auto_map = {"AutoTokenizer": ["evil.Evil", "evil.Evil"]}
    edit_json(folder / "tokenizer_config.json", auto_map=auto_map, tokenizer_class="Evil")
    assert specjax.load(folder).encode("hi")
    assert not (tmp_path / "ran").exists()


def draft(**changes):
    return {"dflash_config": {"mask_token_id": 259, "target_layer_ids": [2, 0, 3], **changes}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 320}, "vocab_size is 320 and the target's is 264"),
        ({"hidden_size": 64}, "hidden_size is 64 and the target's is 48"),
        ({"num_target_layers": 6}, "num_target_layers is 6 and the target's is 4"),
        ({"draft_vocab_size": 100}, "draft_vocab_size = 100"),
        (draft(target_layer_ids=[0, 2, 4]), r"\[0, 2, 4\], but the target's 4 layers"),
        (draft(target_layer_ids=[0, 2]), r"fc.weight is \[48, 144\], not \[48, 96\]"),
        (draft(mask_token_id=264), "mask_token_id 264"),
        (draft(mask_token_id=None), "mask_token_id is missing"),
        (draft(block_size=16), "block_size is given twice, as 8 and 16"),
        (draft(num_moods=8), "unsupported settings: num_moods"),
        ({"architectures": ["Eagle3Model"]}, "Eagle3Model is not a supported drafter"),
    ],
)
def test_a_drafter_for_another_target(refused, plain, tmp_path, changes, cause):
    refused(cause, plain.with_drafter, write_drafter(tmp_path, **changes))


def test_a_drafter_with_a_reduced_vocabulary(refused, plain, tmp_path):
    edit_tensors(write_drafter(tmp_path), lambda t: t.update(d2t=np.zeros(8, ml_dtypes.bfloat16)))
    refused("Unexpected tensors: d2t", plain.with_drafter, tmp_path)


def test_target_and_drafter_swapped(refused, drafter_folder):
    refused("this is a drafter", specjax.load, drafter_folder)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"nodes": nodes} for nodes in (0, -1, 1025, 10**12, 2.5, "many", True, None)),
        *({"width": width} for width in (0, 10**6, "1")),
        *({"dtype": dtype} for dtype in ("float16", np.int8, None, 3)),
        *({"max_length": length} for length in (0, 1, 4097, 1e3)),
        *({"drafter": drafter} for drafter in (["lookup", 3], 3)),
    ],
    ids=str,
)
def test_an_argument_out_of_range(refused, tiny_folder, arguments):
    refused(next(iter(arguments)), specjax.load, tiny_folder, **arguments)


@pytest.mark.parametrize(
    ("name", "value"), [("SPECJAX_KERNELS", "fast"), ("SPECJAX_KERNELS", "pallas")]
)
def test_a_bad_environment_variable(refused, tiny_folder, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    refused(f"{name}={value}.*xla", specjax.load, tiny_folder)


BAD_OPTIONS = {
    "max_new_tokens": [0, -1, 2.0, "5", 10**30, 4096],
    "min_new_tokens": [-1, 5000],
    "temperature": [-0.1, float("nan"), float("inf"), "hot", True],
    "top_k": [-1, 0.5],
    "top_p": [-0.1, 1.1],
    "min_p": [2],
    "repetition_penalty": [0, -1],
    "presence_penalty": [float("inf")],
    "eos_token_id": [264, [1, -1], "end"],
    "seed": [-1, 2**64, 0.5],
    "stop": ["", ["a", 1]],
    "logprobs": [5],
    "chat_template_kwargs": [
        "{}",
        {"tokenize": True},
        {"thinking": True},
        {"enable_thinking": False},
    ],
    "suppress_tokens": [[264], "a", list(range(264))],
    "begin_suppress_tokens": [[-1]],
    "skip_special_tokens": ["no"],
    "ignore_settings": [["top_k"]],
    "do_sample": [True],
    "temprature": [1.0],
}


@pytest.mark.parametrize(("name", "value"), [(k, v) for k in BAD_OPTIONS for v in BAD_OPTIONS[k]])
def test_an_option_out_of_range(refused, plain, name, value):
    cause = "new_tokens" if name.endswith("new_tokens") else name
    refused(cause, plain.generate, "hi", **{name: value})
    refused(cause, plain.stream, "hi", **{name: value})


def test_options_that_contradict(refused, plain):
    refused("min_new_tokens .* above", plain.generate, "hi", min_new_tokens=5, max_new_tokens=4)
    refused("token ids", plain.generate, [1], chat_template_kwargs={"think": True})


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        (None, "must be a string"),
        (b"hi", "must be a string"),
        ({"role": "user", "content": "hi"}, "must be a string"),
        ([1, 264], "token id 264"),
        ([-1], "token id -1"),
        ([1.5], "not a token id"),
        (["a", "b"], "generate_many"),
        (np.ones((1, 3), int), "not a token id"),
        ([{"role": "user"}], "Message 1"),
        ([{"role": "tool", "content": "x"}], "no tools here"),
        ("\ud800", "not valid Unicode"),
        ([1] * 4096, "limit of 4096"),
        ([1] * 4097, "4097 tokens, past the limit of 4096"),
        ("x" * 10**7, "characters, past the limit of 4096"),
    ],
    ids=lambda value: json.dumps(str(value)[:20]),
)
def test_a_bad_prompt(refused, plain, prompt, cause):
    refused(cause, plain.generate, prompt)
    refused(f"Prompt 1 .*{cause}", plain.generate_many, ["fine", prompt])


def test_one_string_is_not_many_prompts(refused, plain):
    refused("list of prompts", plain.generate_many, "hi")
