import pytest

from specjax.data import read_prompts


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def write(data, name="prompts.jsonl"):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return folder / name

    return write


@pytest.fixture(scope="module")
def read(write):
    def read(data, name="prompts.jsonl", tally=None):
        return [row.prompt for row in read_prompts(write(data, name), tally)]

    return read
