import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The test runs in a copy of `version_1`."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "copy"))
