"""Slow cases that add little to their neighbours, and would take CI past its time."""

import os

import pytest

THOROUGH = pytest.mark.skipif(
    not os.environ.get("SPECJAX_THOROUGH"), reason="more cases of the same; set SPECJAX_THOROUGH=1"
)


def thorough(*values):
    return pytest.param(*values, marks=THOROUGH)
