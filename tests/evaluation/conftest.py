import jax.numpy as jnp
import pytest

import specjax
from specjax import Engine, Reply
from specjax.cli import evaluate
from specjax.core.sampling import gumbel_noise
from specjax.core.tree import Candidates
from specjax.drafters import Plain
from specjax.drafters.search import ScoredDrafter, Search
from specjax.evaluation import measure, recording
from specjax.serving import detokenize
from tests.support.checkpoints import DRAFTER, write_drafter, write_target

# With few tokens to choose from, even a random drafter is often right.
SMALL = {"vocab_size": 12, "num_hidden_layers": 3}
PROMPTS = [[1], [3, 1, 4, 1, 5, 9, 2, 6] * 9, [7, 7, 2], [0, 10] * 8, [5, 8, 9, 7, 9]]
TAPS = (0, 1, 2)


class NoiseChain(ScoredDrafter, Plain):
    """Drafts what a flat distribution would sample."""

    nodes: int = 20
    noise_aware: bool = True
    search: Search = Search(20)

    def candidates(self, state, target, cache, anchor, sampler=None):
        positions = cache.length[:, None] + jnp.arange(1, self.nodes + 1)
        tokens = gumbel_noise(sampler.seed, positions, 12).argmax(-1).astype(jnp.int32)[..., None]
        return Candidates(tokens, jnp.zeros_like(tokens), jnp.zeros(tokens.shape))


@pytest.fixture(autouse=True)
def uneven_batches(monkeypatch):
    monkeypatch.setattr(recording, "_BATCH", 2)


@pytest.fixture(scope="package")
def small_target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="package")
def small_drafter(tmp_path_factory):
    return write_drafter(
        tmp_path_factory.mktemp("small_drafter"),
        **{**SMALL, "num_hidden_layers": 1, "num_target_layers": 3},
        dflash_config={
            **DRAFTER["dflash_config"],
            "mask_token_id": 11,
            "target_layer_ids": [2, 1, 2],
        },
    )


@pytest.fixture(scope="package")
def engine(small_target, small_drafter):
    return specjax.load(small_target, small_drafter, dtype="float32", nodes=15)


@pytest.fixture(scope="package")
def reader(engine):
    return specjax.Engine(engine.model, NoiseChain())


@pytest.fixture(scope="package")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1)


@pytest.fixture
def answered(monkeypatch):
    """The nodes and the prompt of each request, but for warm-ups. Drafts double the speed."""
    seen = []

    def answer(scheduler, jobs, *_, **__):
        for job in jobs:
            seen.extend([(scheduler.programs.nodes, job.prompt)] * (job.prompt != [0]))
            rounds = [2] * 20 if scheduler.programs.nodes else [1] * 40
            seconds = 0.0, 1.0, len(rounds) / 10
            yield Reply([7] * 41, "A", "length", None, rounds, 0.0, 0.0, 1, 0, *seconds)

    monkeypatch.setattr(detokenize, "replies", answer)
    monkeypatch.setattr(
        Engine, "generate", lambda self, prompt, **x: self.generate_many([prompt], **x)[0]
    )
    monkeypatch.setattr(evaluate, "publish", lambda *_: None)
    monkeypatch.setattr(measure, "memory_by_width", lambda *_: [])
    return seen
