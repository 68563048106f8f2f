"""What the choice of a token depends on, and what it gives."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

FIRST, ALWAYS = 1, 2  # in `Stop.suppressed`


class Sampler(NamedTuple):
    """The sampling options of each row. All are traced, so changing one compiles nothing."""

    seed: UInt32[Array, "batch 2"]
    temperature: Float[Array, " batch"]
    top_k: Int[Array, " batch"]
    top_p: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    repetition_penalty: Float[Array, " batch"]
    presence_penalty: Float[Array, " batch"]
    logprobs: Bool[Array, " batch"]
    frequency_penalty: Float[Array, " batch"] | None = None

    @staticmethod
    def create(
        seeds: Sequence[int] = (0,),
        *,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        logprobs: bool = False,
        frequency_penalty: float = 0.0,
    ) -> "Sampler":
        """One row for each seed, all with the same options. The defaults are greedy."""

        def rows(value: float, dtype: type = np.float32) -> Array:
            return jax.device_put(np.full(len(seeds), value, dtype))

        words = np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32)
        return Sampler(
            jax.device_put(words),
            rows(temperature),
            rows(top_k, np.int32),
            rows(top_p),
            rows(min_p),
            rows(repetition_penalty),
            rows(presence_penalty),
            rows(logprobs, np.bool_),
            rows(frequency_penalty),
        )


class Stop(NamedTuple):
    """When each row ends: at a token marked in `ends`, or at `max_new_tokens`.

    `suppressed` is 1 for a token that cannot begin the reply, and 2 for one that never comes.
    `bias` is added to the logits. `suppresses` marks the rows that use either, to spare a search.
    """

    ends: Bool[Array, "batch vocabulary"]
    min_new_tokens: Int[Array, " batch"]
    max_new_tokens: Int[Array, " batch"]
    suppressed: Int[Array, "batch vocabulary"] | None = None
    suppresses: Bool[Array, " batch"] | None = None
    bias: Float[Array, "batch vocabulary"] | None = None

    @staticmethod
    def create(
        vocab_size: int,
        max_new_tokens: int,
        *,
        eos_token_id: Sequence[int] = (),
        min_new_tokens: int = 0,
        batch: int = 1,
        suppress_tokens: Sequence[int] = (),
        begin_suppress_tokens: Sequence[int] | np.ndarray = (),
        logit_bias: Mapping[int, float] | None = None,
    ) -> "Stop":
        ends, suppressed, bias = (np.zeros((batch, vocab_size), kind) for kind in ("?", "i1", "f4"))
        if logit_bias:
            bias[:, list(logit_bias)] = list(logit_bias.values())
        ends[:, list(eos_token_id)] = True
        suppressed[:, np.fromiter(begin_suppress_tokens, int)] = FIRST
        suppressed[:, list(suppress_tokens)] = ALWAYS
        limits = (np.full(batch, limit, np.int32) for limit in (min_new_tokens, max_new_tokens))
        suppresses = suppressed.any(axis=1) | bool(logit_bias)
        return Stop(*jax.device_put((ends, *limits, suppressed, suppresses, bias)))


class History(NamedTuple):
    """The text above a tree: `length` tokens, of which the last is the anchor."""

    tokens: Int[Array, "batch capacity"]
    prompt_length: Int[Array, " batch"]
    length: Int[Array, " batch"]


class Nodes(NamedTuple):
    """Where in a tree tokens are chosen. `drafts` holds the draft tokens on each node's path, and
    otherwise the size of the vocabulary. `allowed` has a bit for each token, the lowest first."""

    drafts: Int[Array, "batch nodes path"]
    depths: Int[Array, "batch nodes"]
    size: Int[Array, " batch"]
    allowed: UInt32[Array, "batch nodes words"] | None = None


class Choices(NamedTuple):
    """A log-probability is NaN, asked for or not, where the logits are not finite."""

    tokens: Int[Array, "batch nodes"]
    logprobs: Float[Array, "batch nodes"]
