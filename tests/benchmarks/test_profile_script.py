"""`eval.round_profile`: every operation is counted once, in its own part."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import specjax
from specjax import core
from specjax.serving import programs
from tests.support.checkpoints import write_target


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "eval")
    return importlib.import_module("round_profile")


def test_time_in_which_threads_overlap_is_counted_once(script):
    events = [(12, 20, "b"), (0, 10, "a"), (2, 4, "b"), (8, 13, "c"), (25, 26, "a")]
    assert script.summed(events) == {"a": 11, "b": 7, "c": 3}


def test_a_traced_round_shows_every_part(script, tmp_path):
    engine = specjax.load(write_target(tmp_path), "lookup", nodes=3)
    if engine.kernels not in script.build.VARIANTS:
        pytest.skip("It profiles the CPU kernels.")
    request = core.Sampler.create(), core.Stop.create(engine.vocab_size, 50)
    given = programs.FlatModules.of((engine.target, engine.drafter)), *request
    start = programs.prefill_program(*given, *programs.padded([[5, 6, 7] * 3], 1, 64))
    program = script.Program(programs.decode_program, *given, start, np.int32(4))
    program.measure(*given, start, np.int32(4))
    assert program.count == 4
    assert [part for part in (*script.PARTS, script.BETWEEN) if program.seconds[part] <= 0] == []
    products = list(program.parts.values()).count("Layers' products")
    assert products == 4 * len(engine.target.config.layers)
