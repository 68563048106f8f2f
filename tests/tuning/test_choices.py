"""The fastest right one of the tiles and XLA runs, and that choice is kept."""

import dataclasses
import json
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pallas_kernels import Trial, Tuner, Verdict, kernel_choices, tune_together, using_tuner
from pallas_kernels.gpu import operation as operations
from pallas_kernels.gpu.operation import variant
from pallas_kernels.tuning import store, tiles
from pallas_kernels.tuning.verdicts import agreed
from specjax import cache
from tests.tuning.planted import COSTS


@pytest.mark.parametrize("updates", [None, 0])
def test_the_fastest_is_chosen_by_the_time_of_one_call(bench, notices, caplog, updates):
    caplog.set_level(logging.INFO)
    tuner = bench.tuner()
    assert bench.choice(bench.operation("slow", "fast", updates=updates), tuner) == "fast"
    (verdict,) = tuner.verdicts.values()
    times = {trial.name.strip("'"): trial.seconds for trial in verdict.trials}
    assert times == pytest.approx({name: COSTS[name] for name in ("slow", "fast", "XLA")})
    assert not notices()
    assert "Check 1 on this card: double of float32[2,3]" in caplog.text


def test_a_slow_kernel_loses_to_xla_without_a_notice(bench, notices):
    assert (bench.choice(bench.operation("slow")), notices()) == ("XLA", [])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("wrong", "disagrees with XLA (by 0.1,"),
        ("nan", "disagrees with XLA (by nan,"),
        ("uncompilable", "does not compile (no such layout"),
        ("greedy", "does not compile (RESOURCE_EXHAUSTED"),
        ("raising", "raises an error"),
    ],
)
def test_a_faulty_kernel_is_set_aside(bench, notices, fault, words):
    operation = bench.operation(fault, "good")
    assert bench.choice(operation) == "good"
    assert (bench.choice(operation), bench.checked) == ("good", set())
    assert [words in notice for notice in notices()] == [True, True]  # one at each start


def test_one_notice_serves_all_shapes(bench, notices):
    operation, tuner = bench.operation("wrong"), bench.tuner()
    assert [bench.choice(operation, tuner, (2, n)) for n in (3, 4)] == ["XLA", "XLA"]
    assert len(notices()) == 1


def test_a_large_result_is_compared_on_the_device(monkeypatch):
    monkeypatch.setattr(operations, "_MOST_ON_HOST", 1)
    wanted = jnp.array([1.0, 4.0])
    assert operations.largest_error(jnp.array([2.0, 4.0]), wanted) == 0.25
    assert not operations.largest_error(jnp.array([jnp.nan, 4.0]), wanted) < 1


def test_a_verdict_holds_only_for_what_was_checked(bench, monkeypatch):
    operation = bench.operation("fast")

    def checks(*arguments, **case):
        return bench.choice(operation, *arguments, **case) == "fast" and bool(bench.checked)

    assert [checks(), checks(), checks(shape=(2, 4)), checks(scale=3)] == [True, False, True, True]
    assert checks(bench.tuner(afresh=True))
    for name, other in (("versions", {"jax": "9"}), ("source_digest", "edited")):
        monkeypatch.setattr(store, name, lambda other=other: other)
        assert checks()


def test_a_damaged_verdict_is_ignored(bench, folder):
    bench.choice(bench.operation("fast"))
    (path,) = folder.iterdir()
    record, good = store.Record(path.stem, ["'fast'"], afresh=False), path.read_text()
    assert record.read().choice == "'fast'"
    assert [(entry.kind, entry.path) for entry in cache.entries()] == [("tuning", path)]
    wrong_time = json.loads(good)
    wrong_time["verdict"][2][0][2] = "soon"
    changed = good.replace('"format": 1', '"format": 0'), good.replace("fast", "other")
    for text in ("", good[:-9], "[]", "[" * 10**5, json.dumps(wrong_time), *changed):
        path.write_text(text)
        assert record.read() is None


def test_a_cache_that_cannot_be_written_is_harmless(bench, folder, notices):
    folder.write_text("a file in the folder's place")
    operation, tuner = bench.operation("fast"), bench.tuner()
    assert (bench.choice(operation, tuner), notices()) == ("fast", [])
    assert (bench.choice(operation, tuner), bench.checked) == ("fast", set())


def test_past_the_budget_only_the_likeliest_tile_is_checked(bench):
    operation, tuner = bench.operation("good", "fast"), bench.tuner(budget=0.01)
    assert bench.choice(operation, tuner) == "fast"
    assert (bench.choice(operation, tuner, scale=3), bench.checked) == ("good", {"good", "XLA"})
    assert bench.choice(bench.operation("wrong", "fast", name="other"), tuner) == "XLA"
    bench.now += 3600
    assert bench.choice(operation, tuner, scale=4) == "fast"


@pytest.mark.parametrize("where", ["fast", "XLA"])
def test_running_out_of_memory_leaves_no_verdict(bench, folder, notices, where):
    def run_out(name):
        if name == where and not failed:
            failed.append(name)
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    operation, bench.on_run, failed = bench.operation("fast"), run_out, []
    assert bench.choice(operation) == "XLA"
    assert ["XLA runs for now" in notice for notice in notices()] == [True]
    assert not list(folder.iterdir())
    assert bench.choice(operation) == "fast"


def test_nothing_is_checked_without_a_local_card_or_for_shapes_alone(bench):
    operation = bench.operation("slow", "fast")
    assert (bench.choice(operation, Tuner(platform="none")), bench.checked) == ("slow", set())
    with using_tuner(None):
        operation("pallas", jnp.ones((2, 3)), scale=2).block_until_ready()
    assert bench.ran == ["XLA"]


def test_the_choices_show_a_change(bench, monkeypatch):
    def choices():
        bench.choice(bench.operation("good"), tuner := bench.tuner(afresh=True))
        with using_tuner(tuner):
            return kernel_choices()

    first = choices()
    assert choices() == first
    monkeypatch.setitem(COSTS, "good", 1.0)
    assert (second := choices()).keys() == first.keys() and second != first


def test_a_mesh_agrees_even_on_a_known_case_and_others_do_not_wait(bench, notices):
    def gather(own):
        """The other process found the fastest tile wrong."""
        asked.append(other := json.loads(json.dumps(own)))
        other[2][0][2:] = None, "disagrees elsewhere"
        return [json.loads(json.dumps(own)), other]

    mesh, asked = Mesh(np.array(jax.devices()[:1]), ("model",)), []
    operation, tuner = bench.operation("fast", "good"), bench.tuner()
    tune_together(mesh, gather)
    assert (bench.choice(operation, tuner), asked) == ("fast", [])

    def on_mesh(*given, scale):
        def shard(x):
            return operation("pallas", x, scale=scale)

        return jax.shard_map(shard, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(
            given[1]
        )

    assert (bench.choice(on_mesh, tuner), len(asked)) == ("good", 1)
    assert ["disagrees elsewhere" in notice for notice in notices()] == [True]


def test_a_tile_that_one_process_has_not_checked_runs_in_none():
    xla, first, second = Trial("XLA", None, 9.0), Trial("a", 0.0, 2.0), Trial("b", 0.0, 1.0)
    thorough, hurried = (Verdict("", "", x) for x in ((first, second, xla), (first, xla)))
    assert agreed([thorough, hurried]).choice == agreed([hurried, thorough]).choice == "a"
    assert agreed([thorough, Verdict("", "", unchecked="no memory")]).choice == "XLA"


def test_every_example_is_compared(bench):
    def example(key, x, scale):
        return (jnp.full(x.shape, variant(key), x.dtype),)

    def kernel(x, scale, card, tiles):
        return sound.kernel(x, scale, card, tiles) + (x == 0)  # wrong in the first example alone

    sound = bench.operation("fast")
    assert bench.choice(dataclasses.replace(sound, example=example, kernel=kernel)) == "XLA"


def test_shapes_that_are_checked_alike_share_a_verdict(bench):
    small = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    operation = bench.operation("fast", checked_at=lambda x: (small,))
    assert (bench.choice(operation, shape=(9, 3)), bench.checked) == ("fast", {"fast", "XLA"})
    assert (bench.choice(operation, shape=(7, 3)), bench.checked) == ("fast", set())


def test_a_timed_call_gets_what_the_last_one_handed_on():
    program = tiles.repeated(lambda x: (2 * x, x), None, lambda result, x: (result[0],))
    _, [(doubled, _)] = program(3, jnp.zeros(1, int), [(jnp.ones(()),)])
    assert doubled == 16
