"""The likeliest tokens at each position, from the hidden states that a pass leaves."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.core.loop import State
from specjax.core.tree import pick
from specjax.drafters.search import top_tokens
from specjax.layers.placement import place_rows
from specjax.serving.compilation.compiler import Call, Seconds
from specjax.serving.options import MAX_TOP_LOGPROBS
from specjax.serving.programs import Programs
from specjax.serving.request import Ranked, Slot
from specjax.serving.state import FlatModules


@jax.jit
def _rank_program(
    models: FlatModules,
    hidden: Float[Array, "batch nodes hidden"],
    text: Int[Array, "batch capacity"],
    start: Int[Array, " batch"],
    size: Int[Array, " batch"],
) -> tuple[
    Float[Array, "batch nodes"], Float[Array, "batch nodes top"], Int[Array, "batch nodes top"]
]:
    target, _ = models.modules()
    logits = target.logits(hidden, size)
    total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    following = pick(text, start[:, None] + 1 + jnp.arange(hidden.shape[1], dtype=jnp.int32))
    own = jnp.take_along_axis(logits, following[..., None], axis=-1) - total
    best, tokens = top_tokens(logits, min(MAX_TOP_LOGPROBS, logits.shape[-1]))
    return place_rows((own[..., 0], best - total, tokens), target.precision.mesh)


def rank(
    programs: Programs,
    seconds: Seconds,
    phase: str,
    slots: Mapping[int, Slot],
    state: State,
    hidden: Float[Array, "batch nodes hidden"],
    span: tuple[Sequence[int] | np.ndarray, Sequence[int] | np.ndarray],
) -> dict[int, list[Ranked]]:
    """For each of these rows, the tokens that follow the positions in its `span`."""
    start, end = np.array(span, np.int32)
    size = (end - start) * np.isin(np.arange(len(hidden)), list(slots))
    arguments = programs.models, hidden, state.tokens, *programs.pass_on((start, size))
    found = programs.run(seconds, phase, Call(_rank_program, arguments))
    own, best, tokens = (programs.get(array) for array in found)

    def ranked(row: int, node: int) -> Ranked:
        top = (x[row, node, : slots[row].request.options.top_logprobs] for x in (tokens, best))
        return Ranked(float(own[row, node]), dict(zip(*(x.tolist() for x in top), strict=True)))

    return {row: [ranked(row, node) for node in range(size[row])] for row in slots}


def rank_prompts(
    programs: Programs,
    seconds: Seconds,
    slots: Mapping[int, Slot],
    state: State,
    hidden: Float[Array, "batch nodes hidden"],
    start: Int[np.ndarray, " batch"],
    end: Int[np.ndarray, " batch"],
) -> None:
    """After a pass of prefill, note what its requests want of their prompts and first tokens."""
    is_last = {row: end[row] == len(slot.request.prompt) for row, slot in slots.items()}
    asking = {
        row: slot
        for row, slot in slots.items()
        if slot.request.options.prompt_logprobs
        or (is_last[row] and slot.request.options.top_logprobs)
    }
    if not asking:
        return
    for row, found in rank(
        programs, seconds, "prefill", asking, state, hidden, (start, end)
    ).items():
        if is_last[row]:
            slots[row].ranks.append(found.pop())
        if slots[row].request.options.prompt_logprobs:
            slots[row].prompt_ranks += found
