"""The race's processes, on Linux. A process that waits is stopped, so that it takes no core."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eval.race.entries import PLAIN, Entry
from specjax import SpecjaxError

_ATTEMPTS = 4


class Request(NamedTuple):
    prompt: list[int]
    max_new_tokens: int
    temperature: float
    seed: int


class Lap(NamedTuple):
    """One answer. After its prefill, it `decoded` some of its tokens in `rounds` passes.

    The entry times those two itself. `whole_seconds` is taken from outside its process.
    """

    tokens: list[int]
    decoded: int
    rounds: int
    prefill_seconds: float
    decode_seconds: float
    has_compiled: bool = False
    whole_seconds: float = 0.0


class Result(NamedTuple):
    entry: Entry
    laps: list[Lap]
    peak_bytes: int
    start_seconds: float


class RunnerError(SpecjaxError):
    """A process failed. The message ends with its last output."""


class Runner:
    """An entry's process. Settings in capitals are environment variables.

    `start_seconds` run from the start of the process to its first token.
    """

    def __init__(self, settings: dict[str, Any], first: Request) -> None:
        self._folder, began = tempfile.TemporaryDirectory(), time.perf_counter()
        self._log, pipe = Path(self._folder.name, "log"), subprocess.PIPE
        own = {name: value for name, value in settings.items() if not name.isupper()}
        variables = os.environ | {name: str(settings[name]) for name in settings.keys() - own}
        with self._log.open("w") as log:
            # In the script's own group, a stopped process would be hung up when the shell ends.
            self._process = subprocess.Popen(
                self._command(own),
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                text=True,
                env=variables,
                process_group=0,
            )
        try:
            self.run(first._replace(max_new_tokens=1))
        except BaseException:
            self.close()
            raise
        self.start_seconds = time.perf_counter() - began

    def run(self, request: Request) -> Lap:
        self._process.send_signal(signal.SIGCONT)
        try:
            began = time.perf_counter()
            return self._answer(request)._replace(whole_seconds=time.perf_counter() - began)
        except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
            output = self._log.read_text(errors="replace")[-1500:]
            raise RunnerError(f"{error!r}\n{output}") from error
        finally:
            self._process.send_signal(signal.SIGSTOP)

    def lap(self, request: Request) -> Lap:
        """A run in which nothing had to be compiled."""
        for _ in range(_ATTEMPTS):
            if not (lap := self.run(request)).has_compiled:
                return lap
        raise RunnerError(f"It compiled in each of {_ATTEMPTS} runs of one prompt.")

    def peak_bytes(self) -> int:
        """Resident, with the pages of mapped files."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _command(self, settings: dict[str, Any]) -> list[str]:
        raise NotImplementedError

    def _answer(self, request: Request) -> Lap:
        raise NotImplementedError


class Worker(Runner):
    def _command(self, settings: dict[str, Any]) -> list[str]:
        script, own = Path(__file__).with_name("worker.py"), dict(settings)
        return [sys.executable, str(script), own.pop("library"), json.dumps(own)]

    def _answer(self, request: Request) -> Lap:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request._asdict()), file=self._process.stdin, flush=True)
        return Lap(**json.loads(self._process.stdout.readline()))


class LlamaServer(Runner):
    """llama.cpp's server, which has all its kinds of speculation. The times are its own."""

    def _command(self, settings: dict[str, Any]) -> list[str]:
        self._socket, own = str(Path(self._folder.name, "llama.sock")), dict(settings)
        command = [own.pop("program"), "--host", self._socket, "--parallel", "1", "--offline"]
        flags = ((f"--{name}", str(value)) for name, value in own.items() if value is not None)
        return command + [word for flag in flags for word in flag]

    def _answer(self, request: Request) -> Lap:
        body = {
            **{"prompt": request.prompt, "n_predict": request.max_new_tokens, "seed": request.seed},
            **{"temperature": request.temperature, "cache_prompt": False, "return_tokens": True},
            # Keeping one token is much quicker than a temperature of 0 over the whole vocabulary.
            **({"samplers": ["temperature"]} if request.temperature else {"top_k": 1}),
        }
        while (reply := self._post(body)) is None:
            time.sleep(0.02)
        times = reply["timings"]
        decoded = max(times["predicted_n"] - 1, 0)
        rounds = decoded - times.get("draft_n_accepted", 0)
        seconds = times["prompt_ms"] / 1e3, times["predicted_ms"] / 1e3
        return Lap(reply["tokens"], decoded, rounds, *seconds)

    def _post(self, body: dict[str, Any]) -> Any:
        """None while the server starts."""
        with socket.socket(socket.AF_UNIX) as stream:
            if stream.connect_ex(self._socket):
                if self._process.poll() is not None:
                    raise OSError(f"The server has ended, with status {self._process.returncode}.")
                return None
            connection = http.client.HTTPConnection("llama")
            connection.sock = stream
            connection.request("POST", "/completion", json.dumps(body))
            response = connection.getresponse()
            text = response.read()
        if response.status not in (http.HTTPStatus.OK, http.HTTPStatus.SERVICE_UNAVAILABLE):
            raise ValueError(text.decode(errors="replace"))
        return json.loads(text) if response.status == http.HTTPStatus.OK else None


def warmed(
    stack: contextlib.ExitStack, settings: dict[str, Any], requests: Sequence[Request]
) -> Runner:
    """A runner that has answered once."""
    first = min(requests, key=lambda request: len(request.prompt))
    # Backwards, so that a drafter which remembers text learns nothing of the race.
    first = first._replace(prompt=first.prompt[::-1])
    kind = Worker if "library" in settings else LlamaServer
    runner = stack.enter_context(contextlib.closing(kind(settings, first)))
    runner.run(first if kind is Worker else first._replace(max_new_tokens=4))
    return runner


def run_in_turns(
    entries: Sequence[Entry], requests: Sequence[Request], between: Callable[[], None] | None = None
) -> list[Result]:
    """Every entry answers each request, in rotating order. A peer that fails has no result."""
    runners: dict[int, Runner] = {}
    laps: list[list[Lap]] = [[] for _ in entries]

    @contextlib.contextmanager
    def may_fail(index: int) -> Iterator[None]:
        try:
            yield
        except RunnerError as error:
            if entries[index].name == PLAIN:
                raise
            print(f"  failed  {entries[index].name}: {error}")
            runners.pop(index, None)

    with contextlib.ExitStack() as stack:
        for index, entry in enumerate(entries):
            with may_fail(index):
                runners[index] = warmed(stack, entry.settings, requests)
        for number, request in enumerate(requests):
            order = list(runners)
            for turn in range(len(order)):
                with may_fail(index := order[(number + turn) % len(order)]):
                    laps[index].append(runners[index].lap(request))
            if between:
                between()
            print(f"Prompt {number + 1} of {len(requests)}", end="\r", flush=True)
        return [
            Result(entries[index], laps[index], runner.peak_bytes(), runner.start_seconds)
            for index, runner in runners.items()
        ]
