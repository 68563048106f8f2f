"""What identifies a run's target, data and first drafter: their contents, and not their names."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh

from specjax.drafters.checkpoint import DrafterFiles
from specjax.errors import SpecjaxError
from specjax.serving.model import TargetFiles
from specjax.sharding.hosts import check_same, fail_together, gathered, spans_processes
from specjax.text import loading


def digest(paths: Sequence[Path], mesh: Mesh | None = None) -> str:
    """Identifies the files by their contents and their order. A mesh's processes share them out."""
    check_same([path.name for path in paths], "lists of a model's files", mesh)
    rank, count = (jax.process_index(), jax.process_count()) if spans_processes(mesh) else (0, 1)
    with fail_together(mesh):
        own = [_file_digest(path) for path in paths[rank::count]]
    shares = gathered(own, mesh)
    parts = (shares[index % count][index // count] for index in range(len(paths)))
    return hashlib.sha256(bytes.fromhex("".join(parts))).hexdigest()


def target_digest(files: TargetFiles, mesh: Mesh | None = None) -> str:
    """Other programs add files to the hub's cache, so there only the files that are read count."""
    names = ("generation_config.json", *loading.FILES)
    if not (files.checkpoint.revision and files.checkpoint.find("tokenizer.json")):
        names += loading.OLDER_FILES
    return checkpoint_digest(files, names, mesh)


def checkpoint_digest(
    files: TargetFiles | DrafterFiles, more: tuple[str, ...], mesh: Mesh | None
) -> str:
    checkpoint = files.checkpoint
    weights = sorted({tensor.path for tensor in checkpoint.tensors().values()})
    others = [checkpoint.folder / name for name in ("config.json", *more)]
    return digest([*weights, *filter(Path.is_file, others)], mesh)


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read: {error.strerror}. Check it.") from None
