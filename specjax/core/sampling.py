"""How the target chooses a token at a node.

A sample is the best score after adding Gumbel noise that depends only on the seed, the position
and the token. So the text is a function of the seed alone, whatever trees were proposed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from pallas_kernels import (
    Implementation,
    branches_are_cheap,
    draw_tokens,
    score_cutoff,
    uses_cpu_kernels,
)
from specjax.core.tree import Tree, pick

_BLOCK = 128
_FIRST, _ALWAYS = 1, 2  # in `Stop.suppressed`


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
        )


class Stop(NamedTuple):
    """When each row ends: at a token marked in `ends`, or at `max_new_tokens`.

    `suppressed` is 1 for a token that cannot begin the reply, and 2 for one that never comes.
    """

    ends: Bool[Array, "batch vocabulary"]
    min_new_tokens: Int[Array, " batch"]
    max_new_tokens: Int[Array, " batch"]
    suppressed: Int[Array, "batch vocabulary"] | None = None
    suppresses: Bool[Array, " batch"] | None = None  # spares each round a search of the above

    @staticmethod
    def create(
        vocab_size: int,
        max_new_tokens: int,
        *,
        eos_token_id: Sequence[int] = (),
        min_new_tokens: int = 0,
        batch: int = 1,
        suppress_tokens: Sequence[int] = (),
        begin_suppress_tokens: Sequence[int] = (),
    ) -> "Stop":
        ends, suppressed = (np.zeros((batch, vocab_size), dtype) for dtype in (bool, np.int8))
        ends[:, list(eos_token_id)] = True
        suppressed[:, list(begin_suppress_tokens)] = _FIRST
        suppressed[:, list(suppress_tokens)] = _ALWAYS
        limits = (np.full(batch, limit, np.int32) for limit in (min_new_tokens, max_new_tokens))
        return Stop(*jax.device_put((ends, *limits, suppressed, suppressed.any(axis=1))))


class History(NamedTuple):
    """The text above a tree: `length` tokens, of which the last is the anchor."""

    tokens: Int[Array, "batch capacity"]
    prompt_length: Int[Array, " batch"]
    length: Int[Array, " batch"]


class Choices(NamedTuple):
    """A log-probability is NaN, asked for or not, where the logits are not finite."""

    tokens: Int[Array, "batch nodes"]
    logprobs: Float[Array, "batch nodes"]


def choose(
    sampler: Sampler,
    stop: Stop,
    history: History,
    tree: Tree,
    logits: Float[Array, "batch nodes vocabulary"],
    implementation: Implementation,
) -> Choices:
    """The target's choice at every node that `accept` will visit; at others it is unspecified.

    Where branches are cheap, this follows each row's walk in turn, and works only on the nodes that
    it reaches.
    """
    batch, nodes, vocabulary = logits.shape
    depths = tree.depths()
    is_draft = tree.ancestors() & (jnp.arange(nodes) > 0)
    drafts = jnp.where(is_draft, tree.tokens[:, None], vocabulary)
    if nodes == 1 and uses_cpu_kernels(implementation):
        # The kernel shares the rows among its threads.
        sampler = sampler._replace(temperature=jnp.where(tree.size > 0, sampler.temperature, 0))
        return _choose_at(sampler, stop, history, drafts, depths, logits, implementation)
    if batch * nodes == 1 or not branches_are_cheap(implementation):
        return _choose_at(sampler, stop, history, drafts, depths, logits, implementation)

    def next_row(first: Array | int) -> Array:
        rows = jnp.arange(batch, dtype=jnp.int32)
        return jnp.min(jnp.where((rows >= first) & (tree.size > 0), rows, batch))

    def visit(walk: tuple[Array, Array, Choices]) -> tuple[Array, Array, Choices]:
        row, node, found = walk
        *request, own = jax.tree.map(lambda x: x[row][None], (sampler, stop, history, tree))
        at_node = (array[row, node][None, None] for array in (drafts, depths, logits))
        chosen = _choose_at(*request, *at_node, implementation=implementation)
        found = jax.tree.map(lambda old, new: old.at[row, node].set(new[0, 0]), found, chosen)
        child = own.live() & (own.parents == node) & (own.tokens == chosen.tokens)
        child &= jnp.arange(nodes) > node  # Even a malformed tree cannot make the walk circle.
        below = jnp.argmax(child).astype(jnp.int32)
        return jnp.where(child.any(), row, next_row(row + 1)), below, found

    nothing = Choices(jnp.full((batch, nodes), -1, jnp.int32), jnp.zeros_like(logits[..., 0]))
    return lax.while_loop(
        lambda walk: walk[0] < batch, visit, (next_row(0), jnp.int32(0), nothing)
    )[2]


def gumbel_noise(
    seed: UInt32[Array, "batch 2"], positions: Int[Array, "batch nodes"], vocabulary: int
) -> Float[Array, "batch nodes vocabulary"]:
    """The noise for every token at these positions."""
    return gumbel_noise_for(seed, positions, jnp.arange(vocabulary, dtype=jnp.int32))


def gumbel_noise_for(
    seed: UInt32[Array, "batch 2"],
    positions: Int[Array, "batch nodes"],
    tokens: Int[Array, "*#rows some"],
) -> Float[Array, "batch nodes some"]:
    key = seed[:, 0, None, None], seed[:, 1, None, None]
    bits = threefry(key, (positions[..., None].astype(jnp.uint32), tokens.astype(jnp.uint32)))
    # Small draws give the large noise that lets a rare token win, and keep all their 32 bits.
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-32
    return -jnp.log(-jnp.log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


def threefry(key: tuple[Array, Array], counter: tuple[Array, Array]) -> UInt32[Array, "*shape"]:
    """The first word of Threefry-2x32, the generator behind `jax.random`.

    JAX's own is a loop over whole arrays on a CPU. Written out, it fuses and runs twice as fast.
    """
    words = (*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    first, second = counter[0] + words[0], counter[1] + words[1]
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            first += second
            second = (second << bits | second >> (32 - bits)) ^ first
        first += words[group % 3]
        second += words[(group + 1) % 3] + np.uint32(group)
    return first


def _choose_at(
    sampler: Sampler,
    stop: Stop,
    history: History,
    drafts: Int[Array, "batch rows nodes"],
    depths: Int[Array, "batch rows"],
    logits: Float[Array, "batch rows vocabulary"],
    implementation: Implementation,
) -> Choices:
    """Choose at some nodes, given the draft tokens on each one's path, padded out of range."""

    def when(needed: Array, stage: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        # Every stage leaves the rows that do not need it as they are.
        if branches_are_cheap(implementation):
            return lax.cond(needed.any(), stage, otherwise)
        return stage()

    positions = history.length[:, None] + depths
    emitted = positions - history.prompt_length[:, None]
    too_early = emitted < stop.min_new_tokens[:, None]
    suppressed = jnp.zeros_like(stop.ends) if stop.suppressed is None else stop.suppressed

    def processed() -> Array:
        barred = suppressed[:, None] >= jnp.where(emitted == 0, _FIRST, _ALWAYS)[..., None]
        barred |= too_early[..., None] & stop.ends[:, None]
        return jnp.where(barred, -jnp.inf, _penalise(sampler, history, drafts, logits))

    penalised = (sampler.repetition_penalty != 1) | (sampler.presence_penalty != 0)
    bars_some = too_early.any(axis=1) | (
        suppressed.any(axis=1) if stop.suppresses is None else stop.suppresses
    )
    scores = when(penalised | bars_some, processed, lambda: logits)
    if uses_cpu_kernels(implementation):
        filters = sampler.temperature, sampler.top_k, sampler.top_p, sampler.min_p
        tokens = draw_tokens(scores, sampler.seed, positions, *filters, implementation)
    else:
        tokens = when(
            sampler.temperature > 0,
            lambda: _best(_perturb(sampler, positions, scores, implementation)),
            lambda: _best(scores),
        )

    def logprobs() -> Array:
        chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0]
        found = chosen - jax.nn.logsumexp(logits, axis=-1)
        return jnp.where(
            jnp.isfinite(found), jnp.where(sampler.logprobs[:, None], found, 0), np.nan
        )

    needed = sampler.logprobs | ~jnp.isfinite(logits.sum())
    return Choices(tokens, when(needed, logprobs, lambda: jnp.zeros_like(logits[..., 0])))


def _penalise(
    sampler: Sampler,
    history: History,
    drafts: Int[Array, "batch rows nodes"],
    logits: Float[Array, "batch rows vocabulary"],
) -> Float[Array, "batch rows vocabulary"]:
    """Repetition counts the prompt too, as in transformers; presence only the new tokens."""
    vocabulary = logits.shape[-1]

    def marks(tokens: Array) -> Array:
        empty = jnp.zeros((*tokens.shape[:-1], vocabulary), bool)
        return jnp.put_along_axis(empty, tokens, True, axis=-1, inplace=False, mode="drop")

    slots = jnp.arange(history.tokens.shape[1])
    text = jnp.where(slots < history.length[:, None], history.tokens, vocabulary)
    is_prompt = slots < history.prompt_length[:, None]
    generated = marks(jnp.where(is_prompt, vocabulary, text))[:, None] | marks(drafts)
    seen = generated | marks(text)[:, None]
    repetition = sampler.repetition_penalty[:, None, None]
    scores = jnp.where(
        seen, jnp.where(logits > 0, logits / repetition, logits * repetition), logits
    )
    return scores - generated * sampler.presence_penalty[:, None, None]


def _perturb(
    sampler: Sampler,
    positions: Int[Array, "batch rows"],
    scores: Float[Array, "batch rows vocabulary"],
    implementation: Implementation,
) -> Float[Array, "batch rows vocabulary"]:
    """Temperature, top-k, top-p and min-p, in transformers' order, and then the noise."""
    batch, rows, vocabulary = scores.shape
    samples = sampler.temperature > 0
    temperature = jnp.where(samples, sampler.temperature, 1)[:, None, None]
    scores = (scores - scores.max(axis=-1, keepdims=True)) / temperature
    cutoff = score_cutoff(
        scores.reshape(-1, vocabulary),
        jnp.repeat(jnp.where(samples, sampler.top_k, 0), rows),
        jnp.repeat(jnp.where(samples, sampler.top_p, 1), rows),
        implementation=implementation,
    )
    cutoff = jnp.maximum(cutoff.reshape(batch, rows), jnp.log(sampler.min_p)[:, None])
    noise = gumbel_noise(sampler.seed, positions, vocabulary) * samples[:, None, None]
    return jnp.where(scores >= cutoff[..., None], scores + noise, -jnp.inf)


def _best(scores: Float[Array, "batch rows vocabulary"]) -> Int[Array, "batch rows"]:
    """`argmax`, through the maxima of blocks, which is ten times faster on a CPU."""
    batch, rows, vocabulary = scores.shape
    padding = ((0, 0), (0, 0), (0, -vocabulary % _BLOCK))
    blocks = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(batch * rows, -1, _BLOCK)
    block = jnp.argmax(blocks.max(axis=-1), axis=-1, keepdims=True)
    best = block * _BLOCK + jnp.argmax(pick(blocks, block), axis=-1)
    return best.reshape(batch, rows).astype(jnp.int32)
