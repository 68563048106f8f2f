"""Building and caching the CPU kernels, and their threads."""

import concurrent.futures
import inspect
import os
import platform
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import pallas_kernels as kernels
from pallas_kernels.cpu import build, threads
from tests.support.thorough import THOROUGH

PRODUCT = """
import numpy as np, jax.numpy as jnp, pallas_kernels as k
k.default_implementation()
name = k.default_implementation()
matrix = k.prepare_matrix([np.ones((640, 3), "f4")], "float32", name)
print(name, k.linear(jnp.ones((1, 2, 3)), matrix).sum())
"""


def start(script=PRODUCT, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes)


@THOROUGH
def test_two_processes_build_once_and_a_cut_library_is_rebuilt(tmp_path):
    compiler, log = tmp_path / "compiler", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho built >> "{log}"\nexec c++ "$@" -O0\n')
    compiler.chmod(0o755)
    environment = {"SPECJAX_CACHE": tmp_path / "a cache", "CXX": compiler}
    answer = f"{build.supported_variants()[0]} 3840.0\n"
    both = [start(**environment) for _ in range(2)]
    assert [process.communicate()[0] for process in both] == [answer, answer]
    assert log.read_text() == "built\n"
    assert start(**environment | {"CXX": "absent"}).communicate()[0] == answer

    (library,) = tmp_path.rglob("*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert start(**environment, SPECJAX_THREADS=5).communicate()[0] == answer
    assert log.read_text() == "built\n" * 2


@pytest.mark.parametrize(("compiler", "cause"), [("absent", "not found"), ("false", "status 1")])
def test_without_a_working_compiler_xla_runs_and_says_so_once(tmp_path, compiler, cause):
    output, errors = start(SPECJAX_CACHE=tmp_path, CXX=compiler).communicate()
    assert output == "xla 3840.0\n"
    assert errors.count("falls back to plain XLA") == 1
    assert cause in errors
    assert not list(tmp_path.rglob("*.so"))


def test_an_old_compiler_gets_the_next_best_variant(monkeypatch, caplog):
    def load(name):
        if name in ("amx", "avx512bf16"):
            raise build.BuildError("unrecognized option.")

    monkeypatch.setattr(build, "supported_variants", lambda: tuple(build.VARIANTS))
    monkeypatch.setattr(build, "load", load)
    assert inspect.unwrap(build.load_best)() == "avx512"
    assert "unrecognized option. Decoding falls back to the avx512 kernels" in caplog.text


def test_instructions_that_the_system_refuses_are_not_used(monkeypatch):
    refusing = types.SimpleNamespace(specjax_request_instructions=lambda: 0)
    monkeypatch.setattr(build, "build", lambda name, instructions: "library")
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: refusing)
    with pytest.raises(build.BuildError, match="does not let this process use the amx"):
        inspect.unwrap(build.load)("amx")


def test_a_read_only_cache_serves_its_kernels_and_is_named_if_it_has_none(monkeypatch, caplog):
    def refuse(folder):
        raise PermissionError("read-only")

    best = build.supported_variants()[0]
    cached = build.build(best, best)
    monkeypatch.setattr(build, "make_writable", refuse)
    monkeypatch.setenv("CXX", "absent")
    assert build.build(best, best) == cached and not caplog.text

    monkeypatch.setattr(build, "_FLAGS", ("-DOTHER",))
    monkeypatch.setenv("CXX", """sh -c 'for last; do :; done; echo built > "$last"' --""")
    elsewhere = build.build(best, best)
    assert elsewhere.read_text() == "built\n" and elsewhere.parent != cached.parent
    assert "SPECJAX_CACHE" in caplog.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("variant", ["amx", "avx512bf16", "avx512"])
@THOROUGH
def test_each_variant_compiles_with_its_own_instructions(variant):
    code = subprocess.check_output(["objdump", "-d", build.build(variant, variant)], text=True)
    assert "zmm31" in code or "zmm23" in code
    assert ("vdpbf16ps" in code) == build.VARIANTS[variant].pairs
    assert ("tdpbf16ps" in code) == build.VARIANTS[variant].matrix


def test_calls_from_several_threads_do_not_disturb_each_other():
    random, variant = np.random.default_rng(0), build.supported_variants()[0]
    matrix = kernels.prepare_matrix([random.standard_normal((512, 96), "f4")], "float32", variant)
    inputs, product = random.standard_normal((600, 1, 9, 96), "f4"), jax.jit(kernels.linear)
    expected = [np.asarray(product(x, matrix)) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: np.asarray(product(x, matrix)), inputs))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread states from /proc")
def test_helper_threads_sleep_when_idle():
    script = f"""{PRODUCT}
import glob, time
def running():
    return sum(") R " in open(path).read() for path in glob.glob("/proc/self/task/*/stat"))
print(any(time.sleep(0.1) or running() == 1 for _ in range(100)))
"""
    assert start(script, SPECJAX_THREADS=4).communicate()[0].endswith("3840.0\nTrue\n")


@pytest.mark.parametrize("value", ["0", "many", "-1", "1000"])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("SPECJAX_THREADS", value)
    with pytest.raises(ValueError, match="SPECJAX_THREADS"):
        threads.thread_count()


@pytest.mark.parametrize(
    ("quota", "expected"), [("max 100000", 4), ("250000 100000", 2), ("1 9", 1)]
)
def test_threads_follow_physical_cores_and_the_containers_quota(monkeypatch, quota, expected):
    files = {
        f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4}"
        for cpu in range(8)
    }
    monkeypatch.delenv("SPECJAX_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "_read", (files | {"/sys/fs/cgroup/cpu.max": quota}).get)
    assert threads.thread_count() == expected
