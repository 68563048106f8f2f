"""A kernel that takes its process with it is set aside at the next start, and no other."""

import gc
import shutil
import signal
import threading

import pytest

from pallas_kernels.tuning import contest, store
from specjax import cache


def die_in(bench, folder, operation, tuner):
    """Leave the folder as a process would that ended while the first tile ran."""
    remains = folder.with_name("remains")

    def copy(name):
        if name == "fast" and not remains.exists():
            shutil.copytree(folder, remains)

    bench.on_run = copy
    bench.choice(operation, tuner)
    bench.on_run = lambda name: None
    shutil.rmtree(folder)
    remains.rename(folder)


def test_a_fatal_kernel_is_set_aside_until_a_fresh_check_clears_it(bench, folder, notices):
    operation = bench.operation("fast", "good")
    die_in(bench, folder, operation, bench.tuner())
    assert {entry.path for entry in cache.entries()} == set(folder.iterdir())
    assert (bench.choice(operation), bench.checked) == ("good", {"good", "XLA"})
    assert ["ended the process" in notice for notice in notices()] == [True]
    assert bench.choice(operation, bench.tuner(afresh=True)) == "fast"
    assert (bench.choice(operation), bench.checked) == ("fast", set())


def test_a_fresh_check_does_not_die_twice_and_overrules_a_stored_verdict(bench, folder):
    operation = bench.operation("fast")
    assert bench.choice(operation) == "fast"
    die_in(bench, folder, operation, bench.tuner(afresh=True))
    for afresh in (False, True):
        assert (bench.choice(operation, bench.tuner(afresh=afresh)), bench.checked) == (
            "XLA",
            {"XLA"},
        )


def test_the_mark_of_a_check_that_goes_on_is_no_crash(folder):
    first, second = (store.Record("0" * 24, ["a", "b"], afresh=False) for _ in range(2))
    with first.marked("b") as keep:
        assert second.fatal() == []
        keep()
    assert second.fatal() == ["b"]


def test_one_end_while_compiling_may_be_an_accident(folder):
    record = store.Record("0" * 24, ["a"], afresh=False)
    for fatal in ([], ["a"]):
        with record.marked("a", compiling=True) as keep:
            keep()
        assert record.fatal() == fatal
    assert {entry.path for entry in cache.entries()} == set(folder.iterdir())


def test_ctrl_c_leaves_no_mark(bench, folder):
    def interrupt(name):
        if name == "fast" and not ended.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            ended.wait()

    ended, bench.on_run = threading.Event(), interrupt
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Hypothesis has a callback of the collector, which would swallow the interrupt.
    try:
        with pytest.raises(KeyboardInterrupt):
            bench.choice(bench.operation("fast"))
        assert not list(folder.iterdir())
    finally:
        gc.enable()
        ended.set()
        signal.signal(signal.SIGINT, usual)


def test_a_kernel_that_breaks_the_context_takes_the_blame_alone(bench, monkeypatch):
    def broken():
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    operation = bench.operation("raising", "good")
    with monkeypatch.context() as patch:
        patch.setattr(contest, "probe_card", broken)
        with pytest.raises(RuntimeError, match=r"double with 'raising' has broken.*Start again"):
            bench.choice(operation)
    bench.ran.clear()
    assert (bench.choice(operation), bench.checked) == ("good", {"good", "XLA"})


def test_a_kernel_that_hangs_keeps_its_mark(bench, folder, monkeypatch):
    ended = threading.Event()
    bench.on_run = lambda name: name == "fast" and ended.wait()
    monkeypatch.setattr(contest, "PATIENCE", 0.0)
    try:
        with pytest.raises(RuntimeError, match="hangs"):
            bench.choice(bench.operation("fast"))
    finally:
        ended.set()
    assert len(list(folder.glob("*.mark"))) == 1
