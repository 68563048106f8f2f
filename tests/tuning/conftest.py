import pytest

from pallas_kernels.tuning import tiles, tuner
from tests.tuning.planted import Bench


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECJAX_CACHE", str(tmp_path))
    return tmp_path / "tuning"


@pytest.fixture
def bench(folder, monkeypatch):
    monkeypatch.setattr(tiles, "SWEPT_BYTES", 4096)
    monkeypatch.setattr(tiles, "MOST_CALLS", 2)
    monkeypatch.setattr(tuner, "_SHARED", {})
    return Bench()


@pytest.fixture
def notices(caplog):
    return lambda: [
        x.getMessage()
        for x in caplog.records
        if x.levelname == "WARNING" and "pallas_kernels" in x.name
    ]
