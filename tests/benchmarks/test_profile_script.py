"""`eval.round_profile`: every operation is counted once, in its own part."""

import pytest

import specjax
from eval.common.decoding import prefilled
from eval.round_profile import __main__ as script
from pallas_kernels import uses_cpu_kernels
from specjax.serving import programs
from tests.support.checkpoints import write_target
from tests.support.thorough import THOROUGH


def test_time_in_which_threads_overlap_is_counted_once():
    events = [(12, 20, "b"), (0, 10, "a"), (2, 4, "b"), (8, 13, "c"), (25, 26, "a")]
    assert script.summed(events) == {"a": 11, "b": 7, "c": 3}


@THOROUGH
def test_a_traced_round_shows_every_part(tmp_path):
    engine = specjax.load(write_target(tmp_path), "lookup", nodes=3)
    if not uses_cpu_kernels(engine.kernels):
        pytest.skip("It profiles the CPU kernels.")
    call = prefilled(engine, [5, 6, 7] * 3, 64, rounds=4)
    program = script.Program(programs.decode_program, *call)
    program.measure(*call)
    assert program.count == 4
    assert [part for part in (*script.PARTS, script.BETWEEN) if program.seconds[part] <= 0] == []
    products = list(program.parts.values()).count("Layers' products")
    assert products == 4 * len(engine.target.config.layers)
