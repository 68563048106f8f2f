"""`eval.gpu` is kept alive here, since CI has no GPU to run it on."""

import importlib.util
import os
import re

import jax
import pytest

from eval.gpu.__main__ import main
from specjax import SpecjaxError
from specjax.doctor import limits
from tests.support.thorough import THOROUGH

ROW = r"^ *(toy\S*) +(\w+) +[\d.]+ +\d+% +([\d.]+) +(\S+) +\S+$"


@pytest.fixture(autouse=True)
def small_probe_and_own_environment(monkeypatch):
    monkeypatch.setattr(limits, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(os, "environ", os.environ.copy())


@THOROUGH
def test_without_pytorch_it_times_specjax_alone(monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda *x: None if "torch" in x else find(*x))
    main(tiny=True, models=("toy",))
    output = capsys.readouterr().out
    step, drafted = re.findall(ROW, output, re.M)
    assert (step, drafted[:2]) == (("toy", "plain", "1.00", "-"), ("toy", "dflash"))
    assert "needs PyTorch" in output


@THOROUGH
def test_every_row_has_the_time_of_transformers(capsys):
    pytest.importorskip("torch")
    main(tiny=True)
    rows = re.findall(ROW, capsys.readouterr().out, re.M)
    assert [row[1] for row in rows] == ["plain", "dflash", "plain", "assistant"]
    assert "-" not in [row[3] for row in rows]


def test_it_says_what_to_do(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SpecjaxError, match="NVIDIA card"):
        main()
    with pytest.raises(SpecjaxError, match="Did you mean Qwen3-4B"):
        main(models=("Qwen3-4",))
