"""A whole loop becomes one CUDA graph only if that is right and faster."""

import dataclasses
import json

import numpy as np
import pytest

from pallas_kernels import compile_loop, using_tuner
from pallas_kernels.tuning import loops
from specjax.serving.auto import costs
from specjax.serving.compilation import compiler


class Lowered:
    """Its programs return what they were compiled with."""

    def __init__(self, bench, graph):
        self.bench, self.graph, self.compiled = bench, graph, []

    def compile(self, options=None):
        name = self.graph if options == loops.GRAPH_OPTIONS else "usual"
        self.compiled.append(name)
        if name == "refused":
            raise ValueError("No such compile option")

        def program():
            if name == "uncapturable":
                raise RuntimeError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
            self.bench.now += {"usual": 2.0, "slow": 3.0}.get(name, 1.0)
            return np.array([7, name == "wrong"]), name

        program.memory_analysis = lambda: None
        return program

    def choice(self, tuner, facts=""):
        with using_tuner(tuner):
            return compile_loop(self, "steps", facts, tuple, lambda result: result[0])()[1]


@pytest.mark.parametrize("graph", ["fast", "slow", "wrong", "refused", "uncapturable"])
def test_the_graph_must_be_right_and_faster(bench, notices, graph):
    expected = "fast" if graph == "fast" else "usual"
    first, later = Lowered(bench, graph), Lowered(bench, graph)
    assert (first.choice(bench.tuner()), len(first.compiled)) == (expected, 2)
    assert len(notices()) == (graph not in ("fast", "slow"))
    assert (later.choice(bench.tuner()), later.compiled) == (expected, [expected])


@pytest.mark.parametrize("graph", ["refused", "uncapturable"])
def test_a_graph_that_fails_at_other_shapes_falls_back(bench, notices, graph):
    tuner = bench.tuner()
    assert Lowered(bench, "fast").choice(tuner) == "fast"
    assert (Lowered(bench, graph).choice(tuner), len(notices())) == ("usual", 1)
    assert Lowered(bench, "wrong").choice(tuner, "another kind") == "usual"


def test_an_engine_tries_its_loops_on_a_copy_and_counts_that_as_compilation(plain, request):
    expected = plain.generate("abc abc ab", max_new_tokens=12).tokens
    engine, bench = plain.with_drafter("lookup"), request.getfixturevalue("bench")
    patch, own = request.getfixturevalue("monkeypatch"), engine.scheduler.programs

    def clock():
        bench.now += 1
        return bench.now

    own.row_shapes(1024)
    # Only the choice of the loop is told that this is a GPU.
    own.target = dataclasses.make_dataclass("Target", ["precision", "config"])(
        dataclasses.replace(own.target.precision, implementation="pallas"), own.target.config
    )
    patch.setattr(costs, "grid_for", lambda *_: costs.CostGrid((1,), ((0, 0), (3, 3))))
    patch.setattr(compiler, "time", dataclasses.make_dataclass("Time", ["perf_counter"])(clock))
    own.target.is_shape_invariant = False
    tuner = dataclasses.replace(bench.tuner(), clock=clock)
    with using_tuner(tuner):
        reply = engine.generate("abc abc ab", max_new_tokens=12)
    assert reply.tokens == expected
    found = [(x.shapes, x.trials[0].error, x.faults) for x in tuner.verdicts.values()]
    assert found == [("plain steps", 0, []), ("drafted rounds", 0, [])]
    assert reply.compile_seconds > 40 > reply.decode_seconds


def test_costs_do_not_outlive_a_changed_choice(tmp_path, monkeypatch):
    grid, path, times = costs.CostGrid((1,), ((0, 0),)), tmp_path / "costs.json", [[2.0, 1.0]]
    path.write_text(
        json.dumps(
            {"format": costs.FORMAT, "seconds": times, "steady": True, "choices": {"a": "1"}}
        )
    )
    for now, expected in (({"a": "1", "b": "2"}, times), ({"a": "2"}, None)):
        monkeypatch.setattr(costs, "kernel_choices", now.copy)
        assert costs._read(path, grid)[0] == expected
