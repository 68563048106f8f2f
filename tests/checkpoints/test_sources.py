"""Revisions, and the names that hold no model that can be read."""

import shutil

import pytest

from specjax import SpecjaxError
from specjax.checkpoints.files import Checkpoint
from tests.support.checkpoints import edit_json


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1"])
def test_every_file_comes_from_the_revision(hub, tmp_path, revision):
    name = f"someone/model@{revision}"
    hub.folders[name] = folder = shutil.copytree(hub.files, tmp_path / "revised")
    edit_json(folder / "generation_config.json", top_k=7)
    assert Checkpoint(name).settings("generation_config.json").get("top_k") == 7
    assert Checkpoint(name).repository == "someone/model"
    assert "top_k" not in Checkpoint("someone/model").settings("generation_config.json")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a/b@absent", "the revision"), ("a/b@", "no revision"), ("./a@b", "does not exist")],
)
def test_a_bad_revision_is_refused(hub, name, message):
    with pytest.raises(SpecjaxError, match=message):
        Checkpoint(name)


def test_a_folder_with_an_at_sign_is_a_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.files.rename("model@v2")
    assert Checkpoint("model@v2").tensors()
    assert not hub.asked


@pytest.mark.parametrize("has_config", [False, True])
def test_gguf_is_named(hub, tmp_path, has_config):
    hub.folders["someone/small"] = folder = tmp_path / "small"
    folder.mkdir()
    for name in ("q4.gguf", "sha256-0"):
        (folder / name).write_bytes(b"GGUF\3\0\0\0")
    if has_config:
        shutil.copy(hub.files / "config.json", folder)
    for name in (folder, folder / "q4.gguf", folder / "sha256-0", "someone/small", "a/b/q4.gguf"):
        with pytest.raises(SpecjaxError, match=r"GGUF.* converted from"):
            Checkpoint(name).tensors()
