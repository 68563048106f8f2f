"""Runs XLA's whole GPU pipeline, through Mosaic to ptxas, and reads back what it made."""

import hashlib
import importlib.metadata
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental.mosaic.gpu import constraints, core, utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.gpu_compile.cards import Card, compile_only_device


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int


class Program(NamedTuple):
    """A compiled program: its optimised HLO, its launches in order, and each kernel's PTX."""

    card: Card
    hlo: str
    thunks: str
    ptx: dict[str, str]
    aliased_bytes: int
    temporary_bytes: int
    argument_bytes: int
    dumps: dict[str, str]

    def launches(self, kernel: str | None = None) -> int:
        """How often one of our kernels, or any kernel, stands in the program."""
        if kernel is None:
            return len(re.findall(r"\d+: k(?:\w*Kernel|CustomCall|Gemm|CublasLt\w+) ", self.thunks))
        return len(re.findall(rf'"mosaic_gpu_v2".*?op_name="[^"]*/{kernel}/mpmd_map"', self.hlo))

    def dump(self, kernel: str, kind: str) -> str:
        """What Mosaic wrote of a kernel, such as its "ptx". The program has one of that name."""
        pattern = rf"{kernel}(_\d+)?\.{kind}"
        (text,) = {text for name, text in self.dumps.items() if re.fullmatch(pattern, name)}
        return text

    def resources(self, kernel: str) -> Resources:
        """What a kernel takes, by Mosaic's and ptxas's own reports."""
        report = self.dump(kernel, "ptxas")
        return Resources(
            int(_first(r"smem_scratch_bytes=(\d+)", self.dump(kernel, "resources.txt"))),
            int(_first(r"Used (\d+) registers", report)),
            int(_first(r"(\d+) bytes spill stores", report)),
        )


def cuda_folder() -> Path:
    """Where pip put ptxas and libdevice. A CUDA toolkit on the machine is never used."""
    package = importlib.metadata.distribution("nvidia-cuda-nvcc")
    folder = Path(str(package.locate_file("nvidia/cu13")))
    for part in ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc"):
        if not (folder / part).exists():
            raise FileNotFoundError(f"{folder / part} is missing. Run `make test-gpu-compile`.")
    return folder


def compile_for(card: Card, jitted, *arguments, shardings=None, inspect=False, **static) -> Program:
    """Compile a jitted function for arguments of these shapes. Nothing is allocated or run.

    With `shardings`, one for each array, it is for a mesh of such cards, and sizes are one card's.
    `inspect` keeps what `Program.resources` reads.
    """
    if shardings is None:
        one = Mesh(np.array([compile_only_device(card)]), ("device",))
        shardings = jax.tree.map(lambda _: NamedSharding(one, PartitionSpec()), arguments)
    mesh = jax.tree.leaves(shardings)[0].mesh
    shapes = jax.tree.map(
        lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), arguments, shardings
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        # With no device, Mosaic assumes Hopper.
        mock.patch.object(utils, "_infer_arch", lambda: card.capability),
        mock.patch.object(core, "_infer_arch", lambda: card.capability, create=True),
        mock.patch.dict(os.environ, {"MOSAIC_GPU_DUMP_TO": f"{folder}/mosaic"} if inspect else {}),
        # Mosaic neither compiles nor dumps a kernel whose hash it has seen.
        mock.patch.object(core, "hashlib", _salted(folder) if inspect else hashlib),
        # To print these takes longer than to compile, and no test reads them.
        mock.patch.object(constraints.ConstraintSystem, "__str__", lambda _: ""),
    ):
        (dumped := Path(folder, "mosaic")).mkdir()
        options = {
            "xla_gpu_cuda_data_dir": str(cuda_folder()),
            "xla_dump_to": folder,
            "xla_dump_emitter_re": "ptx",
        }
        compiled = jitted.lower(*shapes, **static).compile(compiler_options=options)
        (thunks,) = (path.read_text() for path in Path(folder).glob("*.thunk_sequence.txt"))
        modules = [path.read_text() for path in Path(folder).glob("*.ptx")]
        dumps = {path.name: path.read_text() for path in dumped.iterdir() if path.suffix != ".log"}
        graphs = Path(folder).glob("*.thunk_sequence_after_thunk_passes.txt")
        dumps["graphs"] = "".join(path.read_text() for path in graphs)
    ptx = {name: module for module in modules for name in re.findall(r"\.entry (\w+)", module)}
    sizes = compiled.memory_analysis()
    counts = sizes.alias_size_in_bytes, sizes.temp_size_in_bytes, sizes.argument_size_in_bytes
    return Program(card, compiled.as_text(), thunks, ptx, *counts, dumps)


def _salted(salt):
    return mock.Mock(sha256=lambda data: hashlib.sha256(data + salt.encode()))


def _first(pattern, text):
    found = re.search(pattern, text)
    assert found, f"The compiler's output has changed: no {pattern!r} in {text[:300]!r}."
    return found[1]
