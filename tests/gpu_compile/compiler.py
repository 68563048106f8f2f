"""Runs XLA's whole GPU pipeline, through Triton to ptxas, and reads back what it made."""

import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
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

    def launches(self, kernel: str = r"\w+") -> int:
        """How often a kernel, or any kernel, appears in the launch sequence."""
        return len(self._launch_lines(kernel))

    def resources(self, kernel: str) -> Resources:
        """What a kernel takes, by XLA's and ptxas's own reports."""
        ptx = self.ptx[kernel]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx)
            target = _first(r"\.target (\w+)", ptx)
            command = [cuda_folder() / "bin/ptxas", "-v", f"-arch={target}", "kernel.ptx"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        report = done.stderr[done.stderr.index(f"entry function '{kernel}'") :]
        return Resources(
            int(_first(r"(?:shared_memory: |shmem_bytes=)(\d+)", self._launch_lines(kernel)[0])),
            int(_first(r"Used (\d+) registers", report)),
            int(_first(r"(\d+) bytes spill stores", report)),
        )

    def _launch_lines(self, kernel):
        return re.findall(rf"k\w*Kernel +\[.*?\] +(?:kernel=)?{kernel}(?:_+\d+)*\b.*", self.thunks)


def cuda_folder() -> Path:
    """Where pip put ptxas and libdevice. A CUDA toolkit on the machine is never used."""
    package = importlib.metadata.distribution("nvidia-cuda-nvcc")
    folder = Path(str(package.locate_file("nvidia/cu13")))
    for part in ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc"):
        if not (folder / part).exists():
            raise FileNotFoundError(f"{folder / part} is missing. Run `make test-gpu-compile`.")
    return folder


def compile_for(card: Card, jitted, *arguments, shardings=None, **static) -> Program:
    """Compile a jitted function for arguments of these shapes. Nothing is allocated or run.

    With `shardings`, one for each array, it is for a mesh of such cards, and sizes are one card's.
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
    ):
        options = {
            "xla_gpu_cuda_data_dir": str(cuda_folder()),
            "xla_dump_to": folder,
            "xla_dump_emitter_re": "ptx",
        }
        compiled = jitted.lower(*shapes, **static).compile(compiler_options=options)
        (thunks,) = (path.read_text() for path in Path(folder).glob("*.thunk_sequence.txt"))
        modules = [path.read_text() for path in Path(folder).glob("*.ptx")]
    ptx = {name: module for module in modules for name in re.findall(r"\.entry (\w+)", module)}
    sizes = compiled.memory_analysis()
    counts = sizes.alias_size_in_bytes, sizes.temp_size_in_bytes, sizes.argument_size_in_bytes
    return Program(card, compiled.as_text(), thunks, ptx, *counts)


def _first(pattern, text):
    found = re.search(pattern, text)
    assert found, f"The compiler's output has changed: no {pattern!r} in {text[:300]!r}."
    return found[1]
