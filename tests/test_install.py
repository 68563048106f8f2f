"""The package as a user installs it: outside the checkout, unpinned, and without PyTorch."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.pythons import pythons

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]


# The version that runs the tests was installed for them, and counts only if there is no other.
_FOUND = pythons()
PYTHONS = {f"3.{n}": _FOUND[n] for n in sorted(_FOUND.keys() - {sys.version_info.minor} or _FOUND)}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", ROOT]
    subprocess.run(build, cwd=folder, check=True)
    (path,) = folder.glob("specjax-*-py3-none-any.whl")
    return path


def test_the_wheel_holds_the_packages_and_the_drafter(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    folders = {name.partition("/")[0] for name in names}
    assert {name for name in folders if "dist-info" not in name} == {"specjax", "pallas_kernels"}
    assert any(name.endswith("/model.safetensors") for name in names)


@pytest.mark.parametrize("version", PYTHONS)
def test_a_fresh_environment_decodes(version, wheel, tmp_path, tiny_folder, plain, monkeypatch):
    """Each Python resolves the dependencies in its own way. The newest also installs from git."""
    monkeypatch.delenv("XLA_FLAGS")  # A user's programs are optimised.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run(PYTHONS[version], "-m", "venv", "user")
    python, command = tmp_path / "user/bin/python", tmp_path / "user/bin/specjax"
    pip = python, "-m", "pip", "--quiet"
    model = "--target", tiny_folder, "--dtype", "float32", "--max-new-tokens", "8", "--json"
    expected = plain.generate("hi", max_new_tokens=8).tokens

    run(*pip, "install", "--no-compile", wheel)
    assert b"\ntorch==" not in run(python, "-m", "pip", "freeze")
    run(python, "-c", "import specjax.training")
    (tmp_path / "prompts.txt").write_text("hi\n")
    report = json.loads(run(command, "eval", "--prompts", "prompts.txt", "--nodes", "3", *model))
    assert (report["same_as_plain"], report["kernels"]) == (1, plain.kernels)
    if version == [*PYTHONS][-1]:
        run(*pip, "uninstall", "--yes", "specjax")
        run(*pip, "install", "--no-compile", f"git+{ROOT.as_uri()}")
        assert json.loads(run(command, "generate", "hi", *model))["tokens"] == expected
