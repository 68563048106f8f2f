import types

import huggingface_hub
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


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(f'"{name}"')


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub that holds one data set. A file that is not in `cache` yet holds its own name."""
    state = types.SimpleNamespace(repository="owner/set", files=[], card=None, asked=[], fetched=[])

    def dataset_info(repository, revision):
        state.asked.append((repository, revision))
        if repository != state.repository:
            raise OSError("404 Client Error")
        siblings = [types.SimpleNamespace(rfilename=name) for name in state.files]
        card = state.card and huggingface_hub.DatasetCardData(configs=state.card)
        return types.SimpleNamespace(sha="c0ffee", siblings=siblings, card_data=card)

    def hf_hub_download(repository, name, repo_type, revision):
        assert (repository, repo_type, revision) == (state.repository, "dataset", "c0ffee")
        state.fetched.append(name)
        if not (tmp_path / "cache" / name).exists():
            fill(tmp_path / "cache", [name])
        return str(tmp_path / "cache" / name)

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.chdir(tmp_path)
    return state
