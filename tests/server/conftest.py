import contextlib
import threading

import openai
import pytest

import specjax
from specjax.server import app, run
from tests.support.checkpoints import write_target


@contextlib.contextmanager
def serving(engine, api_key=None, max_requests=16):
    """A client of a real server on a free port of the loopback."""
    with run.bind("127.0.0.1", 0, has_key=False) as bound:
        server = run.make_server(app.Service(engine, "tiny", api_key, max_requests, 100_000))
        bound.listen()
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=api_key or "-", max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = write_target(tmp_path_factory.mktemp("served"), num_hidden_layers=1)
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("raise_exception('no tools here')", "''"))
    return folder


@pytest.fixture(scope="package")
def engine(folder):
    return specjax.load(folder, "lookup", dtype="float32", nodes=3, max_length=1024)


@pytest.fixture(scope="package")
def client(engine):
    with serving(engine) as client:
        yield client
