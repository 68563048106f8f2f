"""These tests need the CUDA compiler, so they are collected only under their `make` targets."""

import os

import pytest

collect_ignore_glob = [] if os.environ.get("SPECJAX_GPU_COMPILE") else ["*"]


@pytest.fixture
def report(request):
    """Adds a line to the figures that end the run."""
    return lambda figures: request.node.user_properties.append(("compiled", figures))


def pytest_terminal_summary(terminalreporter):
    for outcome in ("passed", "failed"):
        for result in terminalreporter.getreports(outcome):
            for name, figures in result.user_properties:
                if name == "compiled":
                    terminalreporter.write_line(f"{result.head_line}: {figures}")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of `make test-gpu-compile-quick`")
