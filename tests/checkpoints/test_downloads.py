"""Models from a hub on the loopback interface, which fails on demand."""

import json
import shutil

import pytest
from huggingface_hub import constants

import specjax
from specjax import SpecjaxError, machine
from specjax.cli import process
from specjax.serving import model as loading
from tests.checkpoints.conftest import COMMIT


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json"])
def test_a_file_is_asked_for_again_and_never_passed_over(hub, name, status):
    (hub.files / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    hub.failures[name] = [status] * 100
    with pytest.raises(SpecjaxError, match=f"{name} is not cached, .*{status}"):
        specjax.load("someone/model", None)
    hub.failures[name] = [status] * 2
    assert specjax.load("someone/model", None).encode("a") == [*b"a!"]


def test_offline_only_a_file_that_may_exist_is_missed(hub, tmp_path, monkeypatch, caplog):
    specjax.load("someone/model", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    specjax.load("someone/model", None)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]

    repository = tmp_path / "cache/models--someone--model"
    shutil.rmtree(repository / ".no_exist")
    with pytest.raises(SpecjaxError, match=r"special_tokens_map\.json is not cached"):
        specjax.load("someone/model", None)
    listed = {path.name: {"size": 1, "blob_id": "0"} for path in hub.files.iterdir()}
    (repository / "trees").mkdir()  # as `hf download` leaves it
    (repository / f"trees/{COMMIT}.json").write_text(
        json.dumps({"format_version": 1, "files": listed})
    )
    specjax.load("someone/model", None)
    (repository / "snapshots" / COMMIT / "generation_config.json").unlink()
    with pytest.raises(SpecjaxError, match=r"generation_config\.json is not cached"):
        specjax.load("someone/model", None)


def test_weights_that_cannot_fit_are_refused_before_their_download(hub, monkeypatch):
    monkeypatch.setattr(loading, "room_for_weights", lambda: 300_000)
    with pytest.raises(SpecjaxError, match=r"need 0.4 MB in float32, .* 0.3 MB .* bfloat16"):
        specjax.load("someone/model", None, dtype="float32")
    assert "model.safetensors" not in hub.asked
    assert specjax.load("someone/model", None).dtype == "bfloat16"


def test_a_released_drafter_that_was_trained_without_thinking_says_so(
    hub, plain, drafter_folder, caplog
):
    shutil.copytree(drafter_folder, hub.files, dirs_exist_ok=True)
    engine = plain.with_drafter("z-lab/Qwen3-4B-DFlash-b16")
    switch = {"chat_template": "{{ enable_thinking }}{{ messages[0].content }}"}
    engine.encode("a", chat_template_kwargs=switch | {"enable_thinking": False})
    assert not caplog.text
    engine.encode("a", chat_template_kwargs=switch)
    assert "trained with chat_template_kwargs {'enable_thinking': False}" in caplog.text


@pytest.mark.parametrize(("driver", "extra"), [("550.54.15", "cuda12"), ("580.82.07", "cuda")])
def test_a_card_that_jax_does_not_see_is_named(tmp_path, monkeypatch, caplog, driver, extra):
    (version := tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX x86_64  {driver}  Tue")
    monkeypatch.setattr(machine, "_NVIDIA_DRIVER", version)
    monkeypatch.setattr(machine.jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(machine, "_NVIDIA_DEVICES", [version])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    machine.notice_unseen_card.__wrapped__()
    assert not caplog.text
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    machine.notice_unseen_card.__wrapped__()
    assert f'pip install ".[{extra}]"' in caplog.text


@pytest.mark.parametrize("own", [{}, {"XLA_CLIENT_MEM_FRACTION": "0.5"}])
def test_commands_may_fill_the_card_unless_the_user_has_set_a_share(monkeypatch, own):
    monkeypatch.setattr(process.os, "environ", environment := dict(own))
    process.take_memory_as_needed()
    ours = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert environment == (own or ours)
