"""Many requests at once: slots, memory, threads and interrupts."""

import gc
import itertools
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import specjax
from specjax import machine
from specjax.engine import Engine
from specjax.serving import memory, programs, scheduler, state
from tests.support.checkpoints import edit_json, edit_tensors, write_target
from tests.support.oracle import Library, oracle
from tests.support.thorough import THOROUGH

PROMPTS = [[7], list(range(17)), list(range(200, 0, -1)), [9, 9], [3] * 70, [8, 1], [4, 5, 6]]
RIGHT = [0, 3, 15, 15, 2, 15, 7]
OPTIONS = [
    {"max_new_tokens": 20, "temperature": 0.8},
    {"max_new_tokens": 21, "temperature": 1.5, "top_k": 9, "seed": 77},
    {"max_new_tokens": 33, "repetition_penalty": 1.4},
    {"max_new_tokens": 2},
    {"max_new_tokens": 1, "temperature": 1.0},
    {"max_new_tokens": 60, "temperature": 1.0, "eos_token_id": list(range(0, 264, 9))},
    {"max_new_tokens": 40, "temperature": 1.0, "top_p": 0.9, "stop": list("aeioubcdfg0123456789")},
]
SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
POISON = 255


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One layer, whose embedding of `POISON` is not a number."""
    folder = write_target(tmp_path_factory.mktemp("small"), num_hidden_layers=1)
    edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][POISON].fill(np.nan))
    return specjax.load(folder, None, dtype="float32", prefix_cache_gb=0)


def tokens(replies):
    return [reply.tokens for reply in replies]


def elsewhere(call, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call, *arguments, **options).result(120)


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.mark.parametrize("kind", ["attention", "sliding", "hybrid", "gemma"])
@pytest.mark.cases(2)
def test_each_request_of_a_mixed_batch_equals_its_solo_run(kind, tmp_path, compilations):
    if kind == "hybrid":
        from tests.support.hybrids import write_hybrid

        write_hybrid(tmp_path, "qwen3_5")
    elif kind == "gemma":  # Rings, which some layers borrow.
        from tests.support.gemma import write_gemma

        write_gemma(tmp_path, "edge")
        edit_json(tmp_path / "generation_config.json", eos_token_id=[])
    else:
        write_target(tmp_path, num_hidden_layers=2, **(SLIDING if kind == "sliding" else {}))
    plain = specjax.load(tmp_path, None, dtype="float32", max_length=256)
    each = [{"seed": i, "logprobs": True, **own} for i, own in enumerate(OPTIONS)]
    solo = [plain.generate(prompt, **own) for prompt, own in zip(PROMPTS, each, strict=True)]
    assert [reply.finish_reason for reply in solo] == ["length"] * 5 + ["stop"] * 2
    texts = [prompt + reply.tokens for prompt, reply in zip(PROMPTS, solo, strict=True)]
    engine = Engine(plain.model, Library(oracle(texts, RIGHT, width=256)))

    def check(order, replies):
        for i, reply in zip(order, replies, strict=True):
            assert (reply.tokens, reply.text) == (solo[i].tokens, solo[i].text)
            assert (reply.finish_reason, reply.seed) == (solo[i].finish_reason, solo[i].seed)
            np.testing.assert_allclose(reply.logprobs, solo[i].logprobs, atol=1e-4)
            whole, rest = divmod(len(reply.tokens) - 1, RIGHT[i] + 1)
            assert reply.rounds == [RIGHT[i] + 1] * whole + [rest] * (rest > 0)

    shared = {"batch_size": 3, "seed": 0, "logprobs": True}
    check(range(7), engine.generate_many(PROMPTS, per_prompt=OPTIONS, **shared))
    compilations.clear()
    for order in ([6, 5, 4, 3, 2, 1, 0], [2, 2, 6, 0, 3, 6, 1, 5]):
        prompts, options = ([given[i] for i in order] for given in (PROMPTS, each))
        check(order, engine.generate_many(prompts, per_prompt=options, batch_size=3))
    assert not compilations


def test_a_block_drafters_state_moves_into_a_batch_that_grows(
    tiny_folder, drafter_folder, monkeypatch
):
    """The second request makes the batch grow as it enters, and the fourth as it decodes."""
    monkeypatch.setattr(programs, "FIRST_BUCKET", 32)
    monkeypatch.setattr("specjax.serving.request._FIRST_ROOM", 4)
    engine = specjax.load(tiny_folder, drafter_folder, dtype="float32", nodes=3)
    prompts, limits = [[1, 2], list(range(40)), [3], [4] * 9], [20, 9, 5, 70]
    jobs = [engine.request(p, {"max_new_tokens": n}) for p, n in zip(prompts, limits, strict=True)]
    reports = scheduler.Scheduler(engine.scheduler.programs, keeps_draft=True).run(jobs, 2)
    ended = sorted((report for report in reports if report.done), key=lambda r: r.id)
    assert [shape for (shape,) in engine.scheduler.programs.compiled(programs.decode_program)] == [
        (2, 64),
        (2, 128),
    ]
    fresh = scheduler.Scheduler(
        programs.Programs(engine.target, engine.drafter, 128, fixed=True), keeps_draft=True
    )
    for report in ended:
        *_, solo = fresh.run([report.request])
        assert (report.tokens, report.rounds) == (solo.tokens, solo.rounds)
        for found, expected in zip(*map(jax.tree.leaves, (report.draft, solo.draft)), strict=True):
            np.testing.assert_allclose(found, expected[:, : found.shape[1]], atol=1e-4)


def test_a_free_slot_is_refilled_at_once(small):
    """The short requests pass through one slot while the long one keeps the other."""
    own = scheduler.Scheduler(small.scheduler.programs)
    for count in [20, 4, 4, 4, 4, 4, 4]:
        own.add(small.request([1], {"max_new_tokens": count}), batch_size=2)
    ended = []
    while not own.is_idle:
        ended += [(update.id, len(update.tokens)) for update in own.step() if update.done]
    assert ended == [*((number, 4) for number in range(1, 7)), (0, 20)]
    assert own.step() == []


def test_requests_join_and_leave_a_running_batch(small):
    options = {"max_new_tokens": 12, "temperature": 1.0, "eos_token_id": POISON}
    requests = [small.request([i], {"seed": i, **options}) for i in range(4)]
    expected = [small.generate([i], seed=i, **options).tokens for i in range(4)]
    requests[0].streamed, own, found = True, small.scheduler, {}
    first = own.add(requests[0])
    assert [len(own.step()[0].tokens) for _ in range(3)] == [1, 2, 3]
    second, seated = map(own.add, requests[1:3])
    assert [update.id for update in own.step()] == [second, seated]
    waiting = own.add(requests[3])
    own.cancel(seated)
    own.cancel(waiting)
    while not own.is_idle:
        found |= {update.id: update.tokens for update in own.step()}
    assert found == {first: expected[0], second: expected[1]}


def test_a_request_waits_for_a_batch_that_has_no_memory_for_it(small, monkeypatch):
    own, order = small.scheduler, []
    ids = [own.add(small.request([1], {"max_new_tokens": 3})) for _ in range(2)]
    monkeypatch.setattr(memory, "free_bytes", lambda: 400_000)
    while not own.is_idle:
        order += [update.id for update in own.step()]
    assert order == [ids[0], ids[0], ids[1], ids[1]]


def test_a_reader_that_falls_behind_still_ends_at_its_stop_string(small):
    options = {"max_new_tokens": 30, "temperature": 1.0, "seed": 0, "eos_token_id": POISON}
    stop = next(c for c in small.generate([1], **options).text[8:] if c.isascii() and c.isalnum())
    expected = small.generate([1], stop=stop, **options)
    stream = small.stream([1], stop=stop, **options)
    start = next(stream)
    elsewhere(small.generate, [1], **options)
    assert start + "".join(stream) == expected.text and stream.reply.rounds == expected.rounds


def test_a_bad_request_is_named_and_loses_no_other(small):
    prompts = [[1], [], [2], [3], [POISON, 4], [5], [6]]
    own = [{}, {}, {}, {"top_p": 7}, {"max_new_tokens": 2}, {}, {}]
    options = {"max_new_tokens": 6, "temperature": 1.0, "eos_token_id": POISON}
    found = small.generate_many(
        prompts, per_prompt=own, return_errors=True, batch_size=2, seed=0, **options
    )
    assert "Prompt 1 (counting from 0): The prompt is empty" in str(found[1])
    assert isinstance(found[3], specjax.SpecjaxError) and "Prompt 3" in str(found[3])
    assert "logits are not finite" in str(found[4])
    for i in (0, 2, 5, 6):  # One of them takes over the slot that is full of NaN.
        assert found[i].tokens == small.generate(prompts[i], seed=i, **options).tokens


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"per_prompt": [{}]}, "list of 2 dictionaries"),
        ({"per_prompt": [{}, {"temprature": 1}]}, "Prompt 1 .*Did you mean temperature"),
        ({"return_errors": "yes"}, "True or False"),
    ],
)
def test_a_bad_argument_is_refused_before_the_first_reply_is_asked_for(small, given, cause):
    with pytest.raises(specjax.SpecjaxError, match=cause):
        small.generate_each([[1], [2]], **given)


def test_a_request_that_cannot_fit_is_refused_with_its_need(small, monkeypatch, compilations):
    """A token takes 256 bytes in the cache and 12 beside it. Growing holds two caches at once."""
    monkeypatch.setattr(memory, "free_bytes", lambda: 1_500_000)
    assert small.encode([1] * 4000, max_new_tokens=9)
    with pytest.raises(specjax.SpecjaxError, match=r"need 1\.6 MB .* 4096 tokens, and 1\.5 MB is"):
        small.stream([1], max_new_tokens=4000)
    with pytest.raises(
        specjax.SpecjaxError, match=r"batch of 8 .* needs 2\.5 MB.* Lower batch_size"
    ):
        small.generate_each([[1]] * 8, batch_size=8, max_new_tokens=2)
    assert not compilations


def test_the_batch_follows_from_free_memory_and_a_long_request_runs_apart(small, monkeypatch):
    prompts = [[1], [2] * 1500, [3], [4], [5]]
    expected = tokens(small.generate(prompt, max_new_tokens=3) for prompt in prompts)
    shapes, decode = set(), programs.Programs.decode
    monkeypatch.setattr(
        programs.Programs,
        "decode",
        lambda *given: shapes.add(given[2].state.tokens.shape) or decode(*given),
    )
    monkeypatch.setattr(memory, "free_bytes", lambda: 1_500_000)
    assert tokens(small.generate_many(prompts, max_new_tokens=3)) == expected
    assert shapes == {(2, 1024), (1, 2048)}
    assert tokens(small.generate_many(prompts, max_new_tokens=3, batch_size=2)) == expected
    assert shapes == {(2, 1024), (1, 2048)}


def test_a_containers_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUPS", [(tmp_path, *machine._CGROUPS[0][1:])])
    (tmp_path / "memory.current").write_text("700\n")
    (tmp_path / "memory.stat").write_text("anon 500\ninactive_file 200\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert machine.free_bytes() == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert machine.free_bytes() > 1e6


@THOROUGH
def test_memory_stays_flat_over_many_requests(small):
    """`eval.serving many` runs ten thousand."""
    replies = small.generate_each([[i % 200] for i in range(160)], max_new_tokens=2, batch_size=2)

    def after(count):
        assert sum(len(reply.tokens) for reply in itertools.islice(replies, count)) == 2 * count
        return device_bytes(), tracemalloc.get_traced_memory()[0]

    after(10)
    tracemalloc.start()
    try:
        device, host = zip(*(after(30) for _ in range(5)), strict=True)
    finally:
        tracemalloc.stop()
    # A leak shows in every stretch. JAX's tables grow in the first few, and may be rebuilt in any.
    assert device[-1] <= device[0] and np.diff(host).min() < 30 * 400


def test_threads_share_a_batch(small, monkeypatch):
    options = {"max_new_tokens": 30, "temperature": 1.0, "eos_token_id": POISON}
    expected = [small.generate(f"{i}", seed=i, **options).text for i in range(12)]
    assert all(expected[:4])
    arrived, rows, decode = threading.Semaphore(0), [], programs.Programs.decode
    add, step = small.scheduler._add, small.scheduler._step

    def first_step():  # It waits for four requests, however the threads are scheduled.
        assert all(arrived.acquire(timeout=60) for _ in range(4))
        monkeypatch.setattr(small.scheduler, "_step", step)
        return step()

    def ask(i):
        if i % 2:
            return "".join(small.stream(f"{i}", seed=i, **options))
        return small.generate(f"{i}", seed=i, **options).text

    monkeypatch.setattr(small.scheduler, "_add", lambda entry: (add(entry), arrived.release())[0])
    monkeypatch.setattr(small.scheduler, "_step", first_step)
    monkeypatch.setattr(programs.Programs, "decode", lambda *x: rows.append(x[4]) or decode(*x))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(12))) == expected
    assert max(rows) == 4 and small.scheduler.is_idle


def test_an_interrupt_costs_the_other_requests_of_the_batch_nothing(small, monkeypatch):
    options = {"max_new_tokens": 30, "temperature": 1.0, "seed": 0, "eos_token_id": POISON}
    expected, stream = small.generate([1], **options), small.stream([1], **options)
    start = next(stream) + next(stream)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(programs.Programs, "decode", interrupt)
        elsewhere(small.generate, [2], **options)
    assert start + "".join(stream) == expected.text


def test_a_stream_that_is_left_unread_does_not_join_its_threads_next_call(small, monkeypatch):
    options = {"max_new_tokens": 30, "temperature": 1.0, "seed": 0, "eos_token_id": POISON}
    stream, shapes, decode = small.stream([1], **options), set(), programs.Programs.decode
    start = next(stream)
    monkeypatch.setattr(
        programs.Programs, "decode", lambda *x: shapes.add(len(x[2].state.done)) or decode(*x)
    )
    assert small.generate([1], **options).text == start + "".join(stream)
    assert shapes == {1}


def test_an_added_request_keeps_its_reply_and_its_error_to_itself(small, monkeypatch):
    own, feed, options = small.scheduler, programs.Programs.feed, {"max_new_tokens": 3}

    def failing(self, seconds, rows, until):
        if rows.state.tokens[0, 0] == 9:
            raise MemoryError
        return feed(self, seconds, rows, until)

    monkeypatch.setattr(programs.Programs, "feed", failing)
    good, _ = (own.add(small.request(prompt, options)) for prompt in ([1], [9] * 300))
    expected = small.generate([1], max_new_tokens=9).tokens[:3]
    with pytest.raises(MemoryError):
        own.step()
    assert [(update.id, update.tokens) for update in own.step()] == [(good, expected)]
    assert own.is_idle


def test_abandoned_requests_free_their_memory_and_leave_the_engine_usable(small):
    options = {"max_new_tokens": 30, "temperature": 1.0, "seed": 0}
    expected = small.generate([1], **options)
    before = device_bytes()
    first, second = small.stream([1], **options), small.stream([1], **options)
    many = small.generate_each([[1]] * 5, batch_size=2, **options)
    start, _, _ = next(first), next(second), next(many)
    assert device_bytes() > before
    assert small.generate([1], **options).tokens == expected.tokens
    assert start + "".join(first) == expected.text
    second.close()
    del many
    assert device_bytes() <= before


@pytest.mark.parametrize("fatal", range(6))
@pytest.mark.cases(2)
def test_an_interrupt_after_a_buffer_was_donated_leaves_the_engine_usable(
    small, monkeypatch, fatal
):
    """The traceback stays alive, as in a notebook."""
    prompts, options = [[1], [2], [3]], {"max_new_tokens": 40, "batch_size": 2}
    expected = tokens(small.generate_many(prompts, **options))
    before, calls = device_bytes(), itertools.count()

    def interrupted(program):
        def call(*arguments):
            result = program(*arguments)
            if next(calls) == fatal:
                raise KeyboardInterrupt
            return result

        return call

    programs = {
        key: interrupted(program) for key, program in small.scheduler.programs.executables.items()
    }
    monkeypatch.setattr(small.scheduler.programs, "executables", programs)
    with pytest.raises(KeyboardInterrupt) as kept:
        small.generate_many(prompts, **options)
    assert kept.tb and device_bytes() <= before
    with ThreadPoolExecutor(1) as pool:  # No lock is still held.
        assert tokens(pool.submit(small.generate_many, prompts, **options).result(60)) == expected


def test_a_slot_of_a_bfloat16_batch_is_filled_without_converting_the_others():
    rows, row = (np.arange(n * 6.0).reshape(n, 6).astype("bfloat16") for n in (5, 1))
    given = (
        state.BatchState(rows, None, None),
        state.BatchState(row[:, :4], None, None),
        np.int32(2),
    )
    program = state.place_program.lower(*given, mesh=None).compile()
    assert "f32[5,6]" not in program.as_text()
    rows = rows.copy()
    rows[2] = [0, 1, 2, 3, 0, 0]
    np.testing.assert_array_equal(program(*given)[0], rows)
