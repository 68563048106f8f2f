"""The package as a user installs it: outside the checkout, and without PyTorch."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


def test_from_a_wheel_and_from_git(tmp_path, tiny_folder, plain, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # A user's programs are optimised.

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(sys.executable, "-m", "venv", "user")
    python, command = tmp_path / "user/bin/python", tmp_path / "user/bin/specjax"
    pip = python, "-m", "pip", "--quiet"
    run(*pip, "wheel", "--no-deps", ROOT)
    (wheel,) = tmp_path.glob("specjax-*-py3-none-any.whl")
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in folders if "dist-info" not in name} == {"specjax", "pallas_kernels"}
    assert any(name.endswith("/model.safetensors") for name in zipfile.ZipFile(wheel).namelist())

    expected = plain.generate("hi", max_new_tokens=8).tokens
    model = "--target", tiny_folder, "--dtype", "float32", "--max-new-tokens", "8", "--json"
    (tmp_path / "prompts.txt").write_text("hi\n")
    for source in (wheel, f"git+{ROOT.as_uri()}"):
        run(*pip, "install", "--no-compile", source)
        assert json.loads(run(command, "generate", "hi", *model))["tokens"] == expected
        if source is wheel:
            report = json.loads(run(command, "eval", "--prompts", "prompts.txt", *model))
            assert (report["same_as_plain"], report["kernels"]) == (1, plain.kernels)
        run(*pip, "uninstall", "--yes", "specjax")
    assert b"\ntorch==" not in run(python, "-m", "pip", "freeze")
