"""What identifies a run's target, data and first drafter: their contents, and not their names."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.sharding import Mesh

from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.sources import ADAPTER_CONFIG, CONFIG
from specjax.drafters.checkpoint import DrafterFiles
from specjax.errors import SpecjaxError
from specjax.serving.model import TargetFiles
from specjax.sharding.hosts import check_same, fail_together, gathered, spans_processes
from specjax.text import loading

_GENERATION = "generation_config.json"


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
    checkpoint, names = files.checkpoint, loading.FILES
    if checkpoint.base:
        folder = files.tokenizer_folder
        names += () if (folder / "tokenizer.json").is_file() else loading.OLDER_FILES
        others = [checkpoint.find(_GENERATION), *(folder / name for name in names)]
        paths = [*_model_files(checkpoint), *filter(Path.is_file, filter(None, others))]
        return digest(paths, mesh)
    if not (checkpoint.revision and checkpoint.find("tokenizer.json")):
        names += loading.OLDER_FILES
    return checkpoint_digest(files, (_GENERATION, *names), mesh)


def checkpoint_digest(
    files: TargetFiles | DrafterFiles, more: tuple[str, ...], mesh: Mesh | None
) -> str:
    others = [files.checkpoint.folder / name for name in more]
    return digest([*_model_files(files.checkpoint), *filter(Path.is_file, others)], mesh)


def _model_files(checkpoint: Checkpoint) -> list[Path]:
    """The weights and their settings. An adapter's follow its base's."""
    if checkpoint.base and checkpoint.adapter:
        own = checkpoint.adapter.path, checkpoint.folder / ADAPTER_CONFIG
        return [*_model_files(checkpoint.base), *own]
    weights = sorted({tensor.path for tensor in checkpoint.tensors().values()})
    return [*weights, checkpoint.folder / CONFIG]


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SpecjaxError(f"{path} cannot be read: {error.strerror}. Check it.") from None
