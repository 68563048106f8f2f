"""These tests need the CUDA compiler, so they are collected only under their `make` targets.

Mosaic assembles all the kernels of a process for the card that it met first. So a run is for the
one card that `SPECJAX_GPU_COMPILE` names, and a test without a `card` is for the H100.
"""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("SPECJAX_GPU_COMPILE") else ["*"]


@pytest.fixture
def report(request):
    """Adds a line to the figures that end the run."""
    return lambda figures: request.node.user_properties.append(("compiled", figures))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        card = item.callspec.params.get("card") if hasattr(item, "callspec") else None
        return (card or "h100") == os.environ["SPECJAX_GPU_COMPILE"]

    if not collect_ignore_glob:
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for result in terminalreporter.getreports(outcome):
            for name, figures in result.user_properties:
                if name == "compiled":
                    terminalreporter.write_line(f"{result.head_line}: {figures}")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of `make test-gpu-compile-quick`")
