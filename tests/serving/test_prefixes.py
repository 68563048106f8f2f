"""Later prompts continue from earlier requests, and get the replies of an engine without those."""

import gc
import itertools
import weakref

import jax
import numpy as np
import pytest

import specjax
from specjax.engine import Engine
from specjax.serving import memory, programs
from tests.support.checkpoints import edit_json, write_drafter, write_target

SLIDING = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
OPTIONS = {"max_new_tokens": 24, "temperature": 1.0, "seed": 3, "logprobs": True}
# Text of single bytes is tokenized again as it was written.
ASCII = {**OPTIONS, "suppress_tokens": [*range(32), *range(127, 264)], "eos_token_id": []}
SYSTEM = {"role": "system", "content": "Answer in a word, and then be silent."}
# Like Qwen3's, it drops from earlier turns what it put before their replies.
REWRITING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


def write(kind, folder):
    if kind == "hybrid":
        from tests.support.hybrids import write_hybrid

        write_hybrid(folder, "qwen3_5")
    else:
        write_target(folder, num_hidden_layers=2, **(SLIDING if kind == "sliding" else {}))
    return folder


def forgetful(engine):
    """It shares the engine's compiled programs."""
    other = Engine(engine.model._replace(prefix_cache_gb=0), engine.drafter)
    other.scheduler.programs.executables = engine.scheduler.programs.executables
    return other


@pytest.fixture(scope="module", params=["attention", "sliding", "hybrid"])
def loaded(request, tmp_path_factory):
    folder = write(request.param, tmp_path_factory.mktemp(request.param))
    engine = specjax.load(folder, "lookup", dtype="float32", nodes=3)
    return Engine(engine.model._replace(compiles_ahead=False), engine.drafter), request.param


@pytest.fixture
def engine(loaded):
    loaded[0].scheduler.prefixes.trim()
    return loaded[0]


def checked(engine, prompt, **options):
    reply, fresh = (each.generate(prompt, **options) for each in (engine, forgetful(engine)))
    assert (reply.tokens, reply.rounds, fresh.cached_tokens) == (fresh.tokens, fresh.rounds, 0)
    np.testing.assert_allclose(reply.logprobs, fresh.logprobs, atol=2e-4)
    return reply


def chat(engine, turns, **options):
    messages, replies = [SYSTEM], []
    for turn in range(turns):
        messages.append({"role": "user", "content": f"What comes after {turn}, my friend?"})
        replies.append(checked(engine, messages, **options))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def test_a_later_turn_prefills_only_what_is_new(engine, compilations):
    first = chat(engine, 1, **ASCII)
    compilations.clear()
    engine.scheduler.prefixes.trim()
    replies = chat(engine, 3, **ASCII)
    held = [reply.prompt_length + len(reply.tokens) - 1 for reply in replies]
    assert [reply.cached_tokens for reply in replies] == [0, *held[:2]]
    assert first[0].tokens == replies[0].tokens and not compilations


def test_a_template_that_rewrites_turns_loses_only_the_last_reply(engine):
    replies = chat(engine, 3, chat_template_kwargs={"chat_template": REWRITING}, **ASCII)
    cue = len("<think>\n\n</think>\n\n") + len("assistant\n") + 2
    for before, reply in itertools.pairwise(replies):
        assert before.prompt_length - cue <= reply.cached_tokens < before.prompt_length


def test_chats_share_their_system_prompt(engine):
    asked = [[SYSTEM, {"role": "user", "content": text * 9}] for text in ("one ", "two ")]
    first, second = (checked(engine, messages, **OPTIONS) for messages in asked)
    assert first.cached_tokens == 0 and second.cached_tokens >= len(SYSTEM["content"]) + 8


def test_samples_of_one_prompt_prefill_it_once(engine):
    prompts = [list(range(100))] * 4
    found, fresh = (e.generate_many(prompts, **OPTIONS) for e in (engine, forgetful(engine)))
    assert [reply.tokens for reply in found] == [reply.tokens for reply in fresh]
    assert [reply.cached_tokens for reply in found] == [0, 99, 99, 99]
    assert len({tuple(reply.tokens) for reply in found}) == 4


def test_a_reply_that_was_cut_short_is_kept_too(engine):
    prompt = list(range(40, 100))
    stream = engine.stream(prompt, **ASCII)
    next(stream)
    stream.close()
    assert checked(engine, prompt, **OPTIONS).cached_tokens == 59


def test_any_history_gives_the_fresh_reply(engine, loaded):
    """Prompts branch off earlier texts anywhere, alone and in batches, at several capacities."""
    random, texts, reused = np.random.default_rng(0), [list(range(70))], 0
    for turn in range(12):
        prompts = []
        for _ in range(3 if turn % 4 == 3 else 1):
            text = texts[random.integers(len(texts))]
            kept = text[: random.choice([len(text), random.integers(1, len(text))])]
            more = 900 if turn == 8 else random.integers(40)
            prompts.append(kept + random.integers(256, size=more).tolist())
        found, fresh = (e.generate_many(prompts, **OPTIONS) for e in (engine, forgetful(engine)))
        for prompt, reply, wanted in zip(prompts, found, fresh, strict=True):
            assert (reply.tokens, reply.rounds) == (wanted.tokens, wanted.rounds)
            assert reply.cached_tokens < len(prompt)
            texts.append(prompt + reply.tokens)
            reused += reply.cached_tokens > 0
    assert reused >= (16 if loaded[1] == "attention" else 8)


@pytest.mark.parametrize("kind", ["dflash", "sliding dflash", "mtp"])
def test_a_drafter_resumes_in_the_state_that_it_would_compute(kind, tmp_path, monkeypatch):
    if kind == "sliding dflash":  # Under the CPU kernels it would have no ring.
        monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    folder = write_target(tmp_path / "target", num_hidden_layers=1)
    drafter = tmp_path / "drafter"
    if kind == "mtp":
        from tests.support.mtp import write_with_head

        write_with_head(folder := tmp_path / "hybrid", "qwen3_5")
        drafter = "mtp"
    else:
        taps = {"mask_token_id": 259, "target_layer_ids": [0, 0, 0]}
        window = {
            "layer_types": ["sliding_attention"],
            "sliding_window": 8,
            "use_sliding_window": True,
        }
        own = {"num_target_layers": 1, "num_hidden_layers": 1, "dflash_config": taps}
        write_drafter(drafter, **own, **(window if "sliding" in kind else {}))
    engine = specjax.load(folder, drafter, dtype="float32", nodes=3, max_length=256)
    assert engine.drafter.rewinds == (kind != "sliding dflash")
    trees, decode = [], programs.Programs.decode

    def watched(self, seconds, rows, *limits):
        state = rows.state
        trees.append(propose(self.drafter, self.target, state.draft, state.cache, state.anchor))
        return decode(self, seconds, rows, *limits)

    propose = jax.jit(lambda d, t, draft, cache, anchor: d.candidates(draft, t, cache, anchor))
    asked = [[SYSTEM, {"role": "user", "content": text * 9}] for text in ("one ", "two ")]
    engine.generate(asked[0], **OPTIONS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs.Programs, "decode", watched)
        assert checked(engine, asked[1], **OPTIONS).cached_tokens > 40
    resumed, fresh = trees
    np.testing.assert_array_equal(resumed.tokens, fresh.tokens)
    np.testing.assert_allclose(resumed.scores, fresh.scores, atol=1e-4)


def test_where_shapes_round_differently_a_resumed_prompt_has_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECJAX_KERNELS", "xla")
    engine = specjax.load(write("sliding", tmp_path), None, dtype="bfloat16", max_length=512)
    prompt = list(range(150))
    first = engine.generate(prompt, **OPTIONS)
    for later in (prompt, prompt + first.tokens + [1] * 30):
        reply, fresh = (each.generate(later, **OPTIONS) for each in (engine, forgetful(engine)))
        assert (reply.cached_tokens, reply.logprobs) == (128, fresh.logprobs)


def test_memory_is_bounded_and_yields_to_requests(tmp_path, monkeypatch):
    """A row of 1,024 tokens takes 274 kB."""
    folder = write_target(tmp_path, num_hidden_layers=1)
    edit_json(folder / "generation_config.json", max_new_tokens=2)
    engine = specjax.load(folder, None, dtype="float32", prefix_cache_gb=0.0006)
    cached = [engine.generate([first] * 30).cached_tokens for first in (1, 2, 1, 3, 1, 2)]
    assert cached == [0, 0, 29, 0, 29, 0]
    assert 500_000 < engine.scheduler.prefixes.size <= 600_000
    monkeypatch.setattr(memory, "free_bytes", lambda: 0)
    assert engine.generate([1] * 30).cached_tokens == 0
    with pytest.raises(specjax.SpecjaxError, match="prefix_cache_gb must be"):
        specjax.load(folder, prefix_cache_gb=-1)


def test_a_small_limit_still_holds_a_short_chat_and_nothing_outlives_the_engine(tmp_path):
    folder = write_target(tmp_path, num_hidden_layers=1)
    engine = specjax.load(folder, None, dtype="float32", prefix_cache_gb=0.0001)
    assert [engine.generate([1] * 30, **OPTIONS).cached_tokens for _ in range(2)] == [0, 29]
    stream = engine.stream([2] * 30, **ASCII)
    next(stream)
    stream.close()
    assert engine.scheduler.footprint.reclaimable() == engine.scheduler.prefixes.size < 100_000
    gc.disable()
    try:
        held = weakref.ref(engine.scheduler.programs)
        del engine, stream
        assert held() is None
    finally:
        gc.enable()
