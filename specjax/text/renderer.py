"""Chat templates run in a process of their own, with limits on time and memory.

A template is a program from the checkpoint. Jinja's sandbox keeps it from the system, but not from
looping for ever or from filling the memory in one operation, and only a process can be stopped in
the middle of that. This file is also the worker's script, so it imports nothing of specjax's.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

MOST_SECONDS = 3
MOST_BYTES = 2**28
"""The memory that a template may use beyond the copies that it makes of its messages."""
_COPIES = 32


class TemplateFailure(Exception):
    """What the template raised."""


class TemplateLimit(Exception):
    """The template took too much time or memory."""


class Renderer:
    """The worker starts on demand, serves every thread, and ends when its input closes."""

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns at once, so the worker's imports can overlap the caller's."""
        with self._lock:
            if self._worker is None or self._worker.poll() is not None:
                self._stop()
                self._worker = subprocess.Popen(
                    [sys.executable, "-P", __file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                )
            return self._worker

    def render(self, arguments: dict[str, Any], plain: Callable[[Any], Any]) -> str:
        """transformers' `render_jinja_template`. `plain` converts what JSON cannot hold."""
        request = json.dumps(arguments, default=plain).encode() + b"\n"
        with self._lock:
            worker = self.start()
            assert worker.stdin and worker.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    worker.stdin.write(request)
                    worker.stdin.flush()
                has_begun, line = worker.stdout.readline(), worker.stdout.readline()
            except BaseException:  # After Ctrl-C, its answer would go to the next caller.
                self._stop()
                raise
            if not line:
                self._stop()
        if not has_begun:
            raise OSError(f"{sys.executable} could not be started to run the chat template")
        answer = json.loads(line) if line else {"limit": f"ran for over {MOST_SECONDS} seconds"}
        if "text" in answer:
            return answer["text"]
        if "limit" in answer:
            raise TemplateLimit(answer["limit"])
        raise TemplateFailure(answer["error"])

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._worker: subprocess.Popen[bytes] | None = None

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with contextlib.suppress(OSError), worker:
                worker.kill()


RENDERER = Renderer()


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer.
    sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]  It takes seconds to import.
    import psutil
    from transformers.utils.chat_template_utils import render_jinja_template

    baseline = psutil.Process().memory_info().vms
    for request in sys.stdin.buffer:
        print(flush=True)
        faulthandler.dump_traceback_later(MOST_SECONDS + len(request) / 1e7, exit=True)
        _limit_memory(baseline + MOST_BYTES + _COPIES * len(request))
        try:
            answer = json.dumps({"text": render_jinja_template(**json.loads(request))[0][0]})
        except MemoryError:
            answer = json.dumps({"limit": f"took over {MOST_BYTES >> 20} MB"})
        except Exception as error:  # A template may raise anything.
            answer = json.dumps({"error": str(error)[:1000] or type(error).__name__})
        faulthandler.cancel_dump_traceback_later()
        _limit_memory(None)
        print(answer, flush=True)


def _limit_memory(size: int | None) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # Only Linux is sure to allow it.
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (hard if size is None else size, hard))


if __name__ == "__main__":
    _serve()
