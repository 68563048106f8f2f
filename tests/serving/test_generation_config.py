"""A checkpoint's generation settings are applied or refused, and its logits must be finite."""

import json
import shutil

import numpy as np
import pytest

import specjax
from specjax import SpecjaxError
from specjax.cli import main
from specjax.serving.options import NOT_IMPLEMENTED
from tests.support.checkpoints import END, edit_json, edit_tensors, write_json
from tests.support.oracle import knowing


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.fixture
def configured(folder):
    def load(**settings):
        write_json(folder / "generation_config.json", {"eos_token_id": [], **settings})
        return specjax.load(folder, None, dtype="float32")

    return load


@pytest.mark.parametrize(
    "name",
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "min_length", "max_length"],
)
def test_a_setting_gives_transformers_tokens(configured, plain, folder, name):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    usual = plain.generate([1, 2], max_new_tokens=22).tokens
    settings = {
        "bad_words_ids": {name: [[usual[3]], [usual[9]]]},
        "min_length": {name: 10, "eos_token_id": usual[4]},
        "max_length": {name: 9},
    }.get(name, {name: usual[:6]})
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    engine = configured(**{"max_length": 24} | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.update(eos_token_id=settings.get("eos_token_id"), pad_token_id=0)
    expected = model.generate(torch.tensor([[1, 2]]))[0, 2:].tolist()
    assert engine.generate([1, 2]).tokens == expected != usual
    assert knowing(engine, [1, 2, *usual]).generate([1, 2]).tokens == expected
    assert knowing(engine, [1, 2, *expected]).generate([1, 2]).tokens == expected


def test_a_suppressed_token_is_never_sampled(plain):
    options = {"max_new_tokens": 50, "temperature": 2.0, "suppress_tokens": [*range(2, 264)]}
    assert set(plain.generate([1], **options).tokens) == {0, 1}


@pytest.mark.parametrize(
    "settings",
    [
        *({"no_repeat_ngram_size": 3}, {"bad_words_ids": [[1, 2]]}, {"force_words_ids": [[1]]}),
        *({"token_healing": True}, {"dola_layers": "high"}, {"num_beams": 2}, {"typical_p": 0.5}),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_until_it_is_turned_off(configured, settings):
    (name,), engine = settings, configured(do_sample=True, **settings)
    with pytest.raises(SpecjaxError, match=f"sets {name} = .*--ignore-settings {name}"):
        engine.generate("hi")
    assert engine.encode([1], ignore_settings=name) == [1]


def test_settings_that_change_nothing_are_not_refused(configured):
    transformers = pytest.importorskip("transformers")
    neutral = transformers.GenerationConfig._get_default_generation_params()
    assert configured(**neutral | {"typical_p": 0.5}).encode(list(range(30))) == list(range(30))


def test_every_setting_of_transformers_is_accounted_for():
    known = pytest.importorskip("transformers").GenerationConfig().to_dict()
    applied = {*vars(specjax.serving.options.Options()), "do_sample", "stop_strings"}
    applied |= {"min_length", "max_length"}
    # These concern speed, what is returned, beams or encoders.
    idle = ("assistant", "cache", "compile", "output_", "return_", "lookup", "beam", "_token_id")
    rest = {name for name in known.keys() - applied - NOT_IMPLEMENTED.keys()}
    assert {name for name in rest if not any(part in name for part in idle)} == {
        *("_from_model_config", "transformers_version", "continuous_batching_config", "use_mtp"),
        *("low_memory", "prefill_chunk_size", "speculation_type", "max_matching_ngram_size"),
        *("target_lookbehind", "diversity_penalty", "early_stopping", "length_penalty"),
        *("remove_invalid_values", "renormalize_logits"),
    }


@pytest.fixture
def writes(folder):
    """Makes the model write one token for ever."""

    def edit(token):
        def change(tensors):
            tensors["model.embed_tokens.weight"][:, 0] = 1000
            tensors["model.norm.weight"][0], tensors["lm_head.weight"][token, 0] = 1, 100

        edit_tensors(folder, change)

    return edit


def test_a_reply_ends_where_its_template_ends_a_turn(configured, writes):
    writes(END)
    engine = configured(eos_token_id=256, max_new_tokens=3)
    assert (engine.generate("hi").tokens, engine.generate("hi").finish_reason) == ([END], "stop")
    assert engine.generate("hi", eos_token_id=256).tokens == [END] * 3
    assert engine.generate("hi", skip_special_tokens=False).text == "<|end|>"
    assert engine.generate("hi").text == ""


@pytest.mark.parametrize("mark", ["<tool_call>", "</think>", "[TOOL_CALLS]", "<|python_tag|>"])
def test_the_marks_of_tools_and_thoughts_stay_in_the_text(configured, folder, writes, mark):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(
        folder / "tokenizer.json", added_tokens=[*added, added[0] | {"id": 260, "content": mark}]
    )
    writes(260)
    assert configured(max_new_tokens=2).generate("hi").text == mark * 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("kernels", ["", "xla", "interpret"])
def test_one_logit_that_is_not_finite_is_an_error(folder, monkeypatch, value, kernels):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)
    edit_json(folder / "config.json", num_hidden_layers=1)
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"][200, :2].fill(value))
    engine = specjax.load(folder, None, dtype="float32")
    for temperature in (0, 1):
        with pytest.raises(SpecjaxError, match="logits are not finite"):
            engine.generate([1], temperature=temperature)
    with pytest.raises(SpecjaxError, match="logits are not finite"):
        engine.logits([1])


def test_logits_that_stop_being_finite_end_every_kind_of_request(folder, plain, tmp_path, capsys):
    usual = plain.generate([1], max_new_tokens=12).tokens
    edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][usual[5]].fill(np.nan))
    engine = knowing(specjax.load(folder, None, dtype="float32"), [1, *usual], right=0)
    for request in (lambda: list(engine.stream([1])), lambda: engine.generate_many([[1]])):
        with pytest.raises(SpecjaxError, match="logits are not finite"):
            request()
    (prompts := tmp_path / "p.jsonl").write_text("[1]")
    model = ["--target", str(folder), "--dtype", "float32"]
    for command in (
        ["generate", "--prompts", str(prompts), "--drafter", "none", "--json", "--logprobs"],
        ["eval", "--prompts", str(prompts), "--drafter", "none"],
        ["train", "--data", str(prompts), "--out", f"{tmp_path}/o", "--store", f"{tmp_path}/s"],
    ):
        assert main([*command, *model]) == 2
        output, errors = capsys.readouterr()
        assert not output and "logits are not finite" in errors
