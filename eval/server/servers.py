"""Servers of the OpenAI API as processes on the loopback, and the one client that loads them."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from specjax import SpecjaxError


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int

    def send(self, body: Any, path: str = "/v1/completions") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        content = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, content, {"content-type": "application/json"})
        return connection

    def ask(self, body: Any, path: str = "/v1/completions") -> tuple[int, bytes]:
        with contextlib.closing(self.send(body, path)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def load(self, bodies: Sequence[dict[str, Any]], clients: int) -> tuple[int, float]:
        """The new tokens, and the seconds from the first request to the last token."""

        def tokens(body: dict[str, Any]) -> int:
            status, content = self.ask(body)
            if status != 200:
                raise SpecjaxError(f"The server answered with {status}: {content[:300]!r}")
            last = content.rsplit(b"data: ", 2)[-2] if body.get("stream") else content
            return json.loads(last)["usage"]["completion_tokens"]

        with self.awake(), ThreadPoolExecutor(clients) as pool:
            began = time.perf_counter()
            return sum(pool.map(tokens, bodies)), time.perf_counter() - began

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Otherwise the process is stopped, so that it takes no core."""
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGSTOP)


def specjax_command(target: str) -> list[str]:
    return [sys.executable, "-m", "specjax.cli", "serve", "--target", target]


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    whole = [*command, "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(whole, stdout=log, stderr=log, process_group=0)
        server = Server(process, port)
        try:
            while not _is_healthy(server):
                if process.poll() is not None:
                    log.seek(0)
                    raise SpecjaxError(f"{command[0]} has ended: {log.read()[-1500:]!r}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()


def _is_healthy(server: Server) -> bool:
    try:
        return server.ask(None, "/health")[0] == 200
    except OSError:
        return False
