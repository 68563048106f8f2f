"""Prompts are prefilled together, and in passes between the rounds of running requests."""

import pytest

import specjax
from specjax.serving import programs
from tests.support.checkpoints import write_target

OPTIONS = {"max_new_tokens": 40, "temperature": 1.0, "seed": 0}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_target(tmp_path_factory.mktemp("small"), num_hidden_layers=1)
    return specjax.load(folder, None, dtype="float32", prefix_cache_gb=0, max_length=1024)


@pytest.fixture
def passes(monkeypatch):
    """For each pass of prefill, how far it takes each row."""
    seen, feed = [], programs.Programs.feed
    monkeypatch.setattr(
        programs.Programs, "feed", lambda *x: seen.append(x[3].tolist()) or feed(*x)
    )
    return seen


def finish(scheduler):
    found = {}
    while not scheduler.is_idle:
        found |= {update.id: update.tokens for update in scheduler.step()}
    return found


def test_short_prompts_share_their_passes(engine, passes):
    prompts = [[1] * 70, [2] * 5, [3] * 64]
    found = engine.generate_many(prompts, **OPTIONS)
    assert passes == [[64, 5, 64, 0], [70, 5, 64, 0]]
    solo = [engine.generate(p, **OPTIONS | {"seed": i}) for i, p in enumerate(prompts)]
    assert [reply.tokens for reply in found] == [reply.tokens for reply in solo]


def test_a_long_prompt_neither_stops_a_reply_nor_holds_up_a_short_prompt(engine, passes):
    prompts, own = [[1], list(range(200)) * 4, [2, 3]], engine.scheduler
    expected = [engine.generate(prompt, **OPTIONS).tokens for prompt in prompts]
    running, long, short = (engine.request(prompt, OPTIONS) for prompt in prompts)
    running.streamed = True
    ids = [own.add(running)]
    own.step()
    passes.clear()
    ids.append(own.add(long))
    assert [[len(u.tokens) for u in own.step()] for _ in range(6)] == [[], [2], [], [3], [], [4]]
    assert passes == [[64], [128], [192]]
    ids.append(own.add(short))
    assert ids[2] in [update.id for _ in range(4) for update in own.step()]
    assert max(passes) < [800]
    assert finish(own) == dict(zip(ids, expected, strict=True))


def test_a_request_may_leave_in_the_middle_of_its_prefill(engine, passes):
    own, expected = engine.scheduler, engine.generate([1], **OPTIONS).tokens
    kept = own.add(engine.request([1], OPTIONS))
    own.step()
    leaving = own.add(engine.request([2] * 900, OPTIONS))
    own.step()
    own.cancel(leaving)
    assert finish(own) == {kept: expected} and passes[-1] == [64]


def test_requests_that_end_at_once_leave_turns_to_one_that_goes_on(engine):
    own, ended = engine.scheduler, set()
    longer = own.add(engine.request([1], {"max_new_tokens": 4}))
    for _ in range(12):
        ended |= {update.id for update in own.step() if update.done}
        own.add(engine.request([2], {"max_new_tokens": 1}))
    finish(own)
    assert longer in ended
