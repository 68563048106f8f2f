"""Programs are kept between runs and compiled ahead, and a wait shows."""

import io
import json
import os
import subprocess
import sys
import threading

import jax

import specjax
from pallas_kernels import cache_folder
from specjax.serving import programs, progress
from specjax.serving.compilation import store
from tests.support.checkpoints import write_target
from tests.support.oracle import oracle

RUN = """
import json, sys, jax, specjax
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.numpy.ones(3) + 1  # A notebook has used JAX before.
events.clear()
engine = specjax.load(sys.argv[1], "lookup", dtype=sys.argv[2], nodes=3)
engine.logits([1])  # It runs through JAX's own cache.
replies = [engine.generate("a" * 30, max_new_tokens=9, temperature=1, seed=0) for _ in range(2)]
stored = [type(x).__name__ == "Stored" for x in engine.scheduler.programs.executables.values()]
misses = events.count("/jax/compilation_cache/cache_misses")
facts = stored, misses, jax.config.jax_compilation_cache_dir, "transformers" in sys.modules
print(json.dumps([[reply.tokens for reply in replies], *facts]))
"""


def test_a_second_run_compiles_nothing_unless_something_changed(tmp_path):
    model, cache = write_target(tmp_path / "model", num_hidden_layers=1), tmp_path / "cache"
    cache.mkdir()
    specjax.load(model, None)  # It builds the kernels, which the runs share.
    (cache / "kernels").symlink_to(cache_folder("kernels"))

    def run(**more):
        own = {"SPECJAX_CACHE": str(cache), "JAX_ENABLE_COMPILATION_CACHE": "true", **more}
        command = [sys.executable, "-c", RUN, model, "float32"]
        done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
        assert not done.stderr
        return json.loads(done.stdout)

    tokens, stored, misses, folder, _ = run()
    assert tokens[0] == tokens[1] and misses and not any(stored) and folder.startswith(str(cache))
    assert run() == [tokens, [True] * len(stored), 0, folder, False]

    # What is damaged is made again.
    for path in [*cache.glob("programs/*"), *cache.glob("tokenizers/*")]:
        path.write_bytes(path.read_bytes()[:-9])
    assert run()[:2] == [tokens, stored]


def test_a_cache_that_the_user_has_set_is_left_alone(tmp_path):
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": str(tmp_path)}
    before = {name: jax.config.values[name] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        with store.keeping_programs():
            assert jax.config.jax_compilation_cache_dir == str(tmp_path)
            assert store.path_of(lambda: "models") is None
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def test_a_stored_program_is_named_after_all_that_is_static(tmp_path, plain):
    def described(drafter="lookup", nodes=3, dtype="float32", **config):
        folder = write_target(tmp_path, **{"num_hidden_layers": 1, **config})
        engine = specjax.load(folder, drafter, nodes=nodes, dtype=dtype)
        return store.describe((engine.target, engine.drafter))

    changes = [{"nodes": 4}, {"dtype": "bfloat16"}, {"rope_theta": 10001.0}, {"rms_norm_eps": 2e-6}]
    found = [described(), *(described(**change) for change in changes)]
    assert described() == found[0] and len(set(found) - {None}) == len(found)
    assert store.describe((plain.target, oracle([[1]], [1]))) is None


def test_the_next_capacity_is_compiled_before_a_chat_reaches_it(tmp_path):
    engine = specjax.load(write_target(tmp_path, num_hidden_layers=1), "lookup", dtype="float32")
    own, text = engine.scheduler.programs, list(range(200)) * 6
    for length in (600, 700):
        assert [shape for shape, _ in own.compiled(programs.feed_program)] in ([], [(1, 1024, 1)])
        engine.generate(text[:length], max_new_tokens=3)
        own.wait()
    before = set(own.executables)
    reply = engine.generate(text, max_new_tokens=3)
    assert reply.cached_tokens >= 699 and set(own.executables) == before


def test_a_wait_shows_at_the_cursor_of_a_terminal_and_is_rubbed_out(monkeypatch):
    shown = threading.Event()

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def flush(self):
            shown.set()

    monkeypatch.setattr(progress, "_TICK", 0.01)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.waiting(lambda: "outer"), progress.waiting(lambda: "inner"):
        assert shown.wait(60)
    note = " [outer, 0 s]"
    assert terminal.getvalue().startswith(note) and "inner" not in terminal.getvalue()
    assert terminal.getvalue().endswith(" " * len(note) + "\b" * len(note))
