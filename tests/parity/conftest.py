import functools

import pytest

import specjax

PROMPTS = ["abc abc abc ab", "Why?"]


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """On tiny models, PyTorch's other threads only spin."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def saved(tiny_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("reference") / "tiny.safetensors"
    specjax.save_reference(tiny_folder, path, PROMPTS, max_new_tokens=24)
    return path


@pytest.fixture(scope="package")
def engines(tiny_folder):
    @functools.cache
    def engine(dtype, drafter="lookup"):
        return specjax.load(tiny_folder, drafter, dtype=dtype)

    return engine


def failed(comparison):
    return {(check.against, check.name) for check in comparison.checks if not check.passed}


def named(comparison, name):
    """Against transformers, if that check ran."""
    return next(check for check in comparison.checks if check.name == name)
