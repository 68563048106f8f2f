"""The command, its exit statuses, the saved file, and how a result prints."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import specjax
from specjax import SpecjaxError, cli, parity
from specjax.parity import Check, Difference
from tests.parity.conftest import PROMPTS
from tests.support.checkpoints import edit_json, edit_tensors, write_target

QUICK = "--dtype", "float32", "--drafter", "none", "--samples", 0


@pytest.fixture
def run(tiny_folder, capsys):
    def run(*arguments):
        status = cli.main(["compare", "--target", str(tiny_folder), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def no_pytorch(monkeypatch):
    def remove():
        monkeypatch.delattr(parity, "pytorch", raising=False)
        monkeypatch.delitem(sys.modules, "specjax.parity.pytorch", raising=False)
        monkeypatch.setitem(sys.modules, "torch", None)

    return remove


def test_it_needs_no_prompts_and_prints_json(run):
    status, output, _ = run(*QUICK, "--max-new-tokens", 3, "--json")
    found = json.loads(output)
    assert (status, found["passed"], found["setup"]["prompts"]) == (0, True, 4)
    stages = [stage["name"] for stage in found["checks"][0]["stages"]]
    assert stages == ["embedding", "layer 0", "layer 1", "layer 2", "layer 3", "head"]


def test_a_saved_reference_needs_no_pytorch(run, tmp_path, tiny_folder, no_pytorch):
    (prompts := tmp_path / "prompts.csv").write_text("prompt\none\ntwo\nthree\n")
    path, asked = tmp_path / "saved", ("--prompts", prompts, "--limit", 2, "--max-new-tokens", 5)
    assert run("--save", path, *asked)[:2] == (0, "")
    assert path.stat().st_mode == prompts.stat().st_mode
    live = run(*QUICK, *asked)[1]
    no_pytorch()
    status, output, _ = run(*QUICK, "--against", path)
    assert (status, output.split("\n")[:-3]) == (0, live.split("\n")[:-3])
    assert "10 of 10 equal" in output
    assert run(*QUICK, "--against", "plain", *asked)[0] == 0
    for arguments in (QUICK, ("--save", path)):
        status, _, errors = run(*arguments)
        assert (status, "pip install torch" in errors, "Loading" in errors) == (2, True, False)

    damaged = shutil.copytree(tiny_folder, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].fill(0))
    status, output, _ = run(*QUICK, "--against", path, "--target", damaged)
    assert (status, "diverges from transformers at layer 2" in output) == (1, True)


def test_a_crash_is_not_a_mismatch(run, monkeypatch):
    monkeypatch.setattr(specjax.Engine, "compare", lambda *_, **__: 1 / 0)
    status, _, errors = run(*QUICK)
    assert (status, "ZeroDivisionError" in errors) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--against missing.safetensors", "is none of these"),
        ("--against {folder}/model.safetensors", "not a saved reference"),
        ("--against {saved} --max-new-tokens 3", "its own max_new_tokens"),
        ("--against {saved} --max-length 40", "Raise max_length"),
        ("--against plain --torch-device cpu", "only against transformers"),
        ("--torch-device abacus", "cannot use the device"),
        ("--limit 3", "--prompts FILE"),
        ("--samples -1", "samples must be"),
        ("--samples 0 --top-k 3", "top_k applies to the test of sampling"),
        ("--stop x", "no use for stop"),
        ("--max-new-tokens 5000", "past the limit"),
        ("--save {saved} --dtype float32", "no use for --dtype"),
        ("--save {folder}/model.safetensors", "exists and is no reference"),
        ("--save {folder}/missing/file", "cannot be written"),
    ],
)
def test_a_mistake_exits_with_2(run, tiny_folder, saved, arguments, message):
    status, output, errors = run(*arguments.format(folder=tiny_folder, saved=saved).split())
    assert (status, output) == (2, "")
    assert message in errors
    assert "Compiling" not in errors


def test_mistakes_in_python(plain, saved, tmp_path):
    shallow = specjax.load(write_target(tmp_path, num_hidden_layers=1), None)
    for arguments, message in (
        ((PROMPTS,), "prompts go in `prompts`"),
        (("plain", "one"), "in a list"),
        (("plain", []), "empty"),
        (("plain", ["one", [999]]), "Prompt 1"),
        ((saved, PROMPTS), "its own prompts"),
        ((shallow,), "Load one model in both"),
    ):
        with pytest.raises(SpecjaxError, match=message):
            plain.compare(*arguments)


def test_another_models_file_is_refused(saved, tmp_path):
    def tune(tensors):
        for name in [name for name in tensors if re.search("[qv]_proj", name)]:
            tensors[name] = tensors[name] * 1.1

    edit_tensors(tuned := write_target(tmp_path / "tuned"), tune)
    for folder in (tuned, write_target(tmp_path / "wider", vocab_size=300)):
        with pytest.raises(SpecjaxError, match="belongs to another model"):
            specjax.load(folder, None).compare(saved)


def test_a_damaged_or_newer_file_is_refused(plain, saved, tmp_path):
    path, arrays = tmp_path / "copy", load_file(saved)
    with safe_open(saved, "numpy") as file:
        header = json.loads(file.metadata()["specjax_reference"])
    for new, changes, message in (
        ({}, {"format": 2}, "Upgrade specjax"),
        ({}, {"limits": [1, 2, 3]}, "damaged"),
        ({}, {"digests": 5}, "damaged"),
        ({"0.logits": np.zeros_like(arrays["0.logits"])}, {}, "checksum"),
    ):
        save_file(arrays | new, path, {"specjax_reference": json.dumps(header | changes)})
        with pytest.raises(SpecjaxError, match=message):
            plain.compare(path)
    path.write_bytes(saved.read_bytes()[:-9])
    with pytest.raises(SpecjaxError, match="is cut"):
        plain.compare(path)


def test_a_checkpoints_code_never_runs(run, tmp_path, monkeypatch):
    from specjax.parity.pytorch import transformers

    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(write_target(tmp_path) / "config.json", auto_map=classes)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    arguments = *QUICK, "--target", tmp_path, "--max-new-tokens", 1
    assert run(*arguments)[0] == 0
    monkeypatch.setattr(transformers, "CONFIG_MAPPING", {})
    status, _, errors = run(*arguments)
    assert (status, "has no family qwen3" in errors, "--against plain" in errors) == (2, True, True)
    assert not (tmp_path / "ran").exists()


def test_a_tokens_text_stays_text(plain):
    found = plain.compare("plain", [[1]], max_new_tokens=1, samples=0)
    assert found
    difference = Difference(0, 4, 7, 8, "<script>", "\x1b[2J", 2.5, "fault")
    found.checks.append(Check.of_tokens("greedy tokens", "plain decoding", 5, [difference], 0.1))
    found.setup["target"] = "<i>\x1b"
    assert not found
    assert "token 4: '<script>' (7) for '\\x1b[2J' (8), margin 2.5: fault" in str(found)
    assert "\x1b" not in str(found)
    assert "&lt;script&gt;" in found._repr_html_()
    assert not re.search("<script|<i>", found._repr_html_())
