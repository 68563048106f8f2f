"""Whether all the hosts of a run see the same folder."""

import contextlib
import secrets
from pathlib import Path

from jax.sharding import Mesh

from specjax.errors import SpecjaxError
from specjax.sharding.hosts import broadcast, gathered, once, spans_processes

PROBE = ".hosts"


def check_shared(folder: Path, setting: str, mesh: Mesh | None) -> None:
    """Refuse a folder in which the other processes do not see what the first one writes."""
    if not spans_processes(mesh):
        return
    word = broadcast(secrets.token_hex(), mesh)
    probe = folder / PROBE / word
    once(lambda: probe.mkdir(parents=True), mesh)
    seen = gathered(probe.exists(), mesh)
    once(lambda: _remove_probe(probe), mesh)
    if not all(seen):
        raise SpecjaxError(
            f"Process {seen.index(False)} does not see what process 0 writes in {folder}. "
            f"Choose as {setting} a folder that all hosts share."
        )


def _remove_probe(probe: Path) -> None:
    probe.rmdir()
    with contextlib.suppress(OSError):  # Another run may have one there.
        probe.parent.rmdir()
