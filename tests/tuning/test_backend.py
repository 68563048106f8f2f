"""Where the GPU kernels cannot run, XLA does, and the user is told why."""

from types import SimpleNamespace

import jax
import pytest

from pallas_kernels import default_implementation
from pallas_kernels.common import backend


@pytest.fixture
def machine(monkeypatch):
    def set_up(capability, version):
        card = SimpleNamespace(device_kind="Some card", compute_capability=capability)
        monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
        monkeypatch.setattr(jax, "__version_info__", version)

    monkeypatch.setattr(backend, "_default_platform", lambda: "gpu")
    monkeypatch.delenv("SPECJAX_KERNELS", raising=False)
    backend._notice.cache_clear()
    return set_up


def test_the_kernels_are_the_default_from_ampere_and_jax_0_11_2_on(machine, notices):
    machine("8.0", (0, 11, 2))
    assert (default_implementation(), notices()) == ("pallas", [])


@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [
        ("9.0", (0, 11, 1), "Python 3.12 or later"),
        ("7.5", (0, 12, 1), "Ampere on, and this is Some card"),
        ("gfx942", (0, 10, 2), "an NVIDIA card"),
    ],
)
def test_elsewhere_xla_runs(machine, monkeypatch, notices, capability, version, cause):
    machine(capability, version)
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    assert (default_implementation(), notices()) == ("xla", [])
    monkeypatch.delenv("SPECJAX_KERNELS")
    assert default_implementation() == default_implementation() == "xla"
    assert [cause in notice for notice in notices()] == [True]
    monkeypatch.setenv("SPECJAX_KERNELS", "pallas")
    with pytest.raises(ValueError, match=cause):
        default_implementation()


def test_an_old_jax_cannot_interpret_them_either(machine, monkeypatch):
    machine("9.0", (0, 10, 2))
    monkeypatch.setenv("SPECJAX_KERNELS", "interpret")
    with pytest.raises(ValueError, match=r"interpret cannot run.*jax 0\.11\.2"):
        default_implementation()
