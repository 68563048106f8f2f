"""Two real processes, joined on the loopback interface, each with devices of its own."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PRELUDE = """
import functools, importlib.util, os, sys
import jax
from jax._src.lib import _jax

# The tokenizer would import PyTorch if it found it, which takes seconds.
find = importlib.util.find_spec
importlib.util.find_spec = lambda name, *rest: None if name == "torch" else find(name, *rest)
RANK = int(os.environ["SPECJAX_HOSTS"][-1])
# Nothing listens beyond this machine, and a lost process is given up sooner.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize = functools.partial(
    jax.distributed.initialize,
    coordinator_bind_address=os.environ["SPECJAX_HOSTS"].split(",")[0],
    heartbeat_timeout_seconds=20,
)
from specjax.cli import main
"""

DIES_IN_SECOND_SAVE = """
from orbax.checkpoint import StandardCheckpointHandler as Handler

saves, save = [], Handler.async_save

async def dying(*arguments, **named):
    saves.append(None)
    if len(saves) == 2 and RANK == {rank}:
        os.kill(os.getpid(), 9)
    return await save(*arguments, **named)

Handler.async_save = dying
sys.exit(main(sys.argv[1:]))
"""


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def in_two_processes(code, *arguments, devices=1):
    """Run `code`, which knows its `RANK` and the command line's `main`, to its end in both."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    inherited = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
    inherited |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    with contextlib.ExitStack() as stack:
        started = []
        for rank in range(2):
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2))
            process = subprocess.Popen(
                [sys.executable, "-c", PRELUDE + code, *map(str, arguments)],
                env=inherited | {"SPECJAX_HOSTS": f"127.0.0.1:{port},2,{rank}"},
                cwd=Path(__file__).parents[2],
                stdout=out,
                stderr=err,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append((process, out, err))
        return [Ended(process.wait(900), *map(_text, files)) for process, *files in started]


def _text(file):
    file.seek(0)
    return file.read()
