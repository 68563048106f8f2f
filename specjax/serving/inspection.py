"""One round of a request, with all that the loop would throw away: `Engine.draft`."""

import functools
import math
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from specjax.core import loop
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Tree, pick
from specjax.errors import NotFiniteError, SpecjaxError
from specjax.layers.placement import place_rows
from specjax.pictures.draft import Draft
from specjax.pictures.nodes import Node
from specjax.serving.compilation.compiler import Call, Seconds
from specjax.serving.detokenize import text_stream
from specjax.serving.programs import Programs
from specjax.serving.request import Request
from specjax.serving.state import FlatModules
from specjax.settings import is_whole
from specjax.text import Tokenizer


class _Inspected(NamedTuple):
    """The target's probabilities are of each node's token, and of the last that was emitted."""

    tree: Tree
    scores: Float[Array, "batch drafts"] | None
    probabilities: Float[Array, "batch nodes"]
    last_probability: Float[Array, " batch"]


@functools.partial(jax.jit, donate_argnames="state")
def _round_program(
    models: FlatModules, sampler: Sampler, stop: Stop, state: loop.State
) -> tuple[loop.State, _Inspected]:
    target, drafter = models.modules()
    state, (tree, path, scores, logits, *_) = loop.run_round(target, drafter, sampler, stop, state)
    chances = jax.nn.softmax(logits)
    rows, end = jnp.arange(len(chances)), pick(path.nodes, path.length[:, None] - 1)[:, 0]
    of_nodes = chances[rows[:, None], tree.parents, tree.tokens]
    seen = _Inspected(tree, scores, of_nodes, chances[rows, end, state.anchor])
    return place_rows(state, target.precision.mesh), seen


def inspect_round(programs: Programs, tokenizer: Tokenizer, request: Request, number: Any) -> Draft:
    """Run a request by itself, up to the end of round `number`."""
    if not is_whole(number, 0, 2**31 - 1):
        raise SpecjaxError(f"round must be a whole number, at least 0, not {reprlib.repr(number)}.")
    options, seconds = request.options, Seconds(float)
    if request.is_guided or options.prompt_logprobs:
        raise SpecjaxError(
            "draft takes neither a grammar, top_logprobs nor prompt_logprobs. Leave them out."
        )
    if number > options.max_new_tokens - 2:
        raise SpecjaxError(
            f"With max_new_tokens of {options.max_new_tokens} there is no round {number}, since "
            "prefill gives the first token and each round at least one. Raise max_new_tokens."
        )
    sampler, stop = options.for_loop([options.seed], programs.vocab_size)
    most = len(request.prompt) + 1 + (number + 1) * (programs.nodes + 1)
    capacity = programs.capacity(min(most, request.max_length))
    sampler, stop, state = programs.prefill(seconds, request.prompt, sampler, stop, capacity)
    text, tokens, seen, before = text_stream(tokenizer, options), [*request.prompt], None, 0

    def read() -> None:
        end = programs.get(state.cache.length)[0] + 1
        if np.isnan(programs.get(state.logprobs)[0, :end]).any():
            raise NotFiniteError
        for token in programs.get(state.tokens)[0, len(tokens) : end]:
            if not text.stopped:
                tokens.append(int(token))
                text.push(tokens[-1])

    read()
    for done in range(number + 1):
        if text.stopped or programs.get(state.done)[0]:
            remedy = f"Choose a round up to {done - 1}" if done else "Try another prompt"
            raise SpecjaxError(
                f"There is no round {number}: the reply ends after {done} "
                f"round{'s' * (done != 1)}. {remedy}, or set min_new_tokens."
            )
        arguments, before = (programs.models, sampler, stop, state), len(tokens)
        state, seen = programs.run(
            seconds, "decode", Call(_round_program, arguments, {}, "a round")
        )
        read()
    seen = jax.tree.map(lambda array: programs.get(array)[0], seen)
    found = list(_nodes(seen, tokens[before:], tokenizer))
    return Draft(found, tokenizer.spell(tokens[: before - 1]), int(number), options.seed)


def _nodes(seen: Any, emitted: list[int], tokenizer: Tokenizer) -> Iterator[Node]:
    """`seen` is one row, on the host. The last token may be a draft, if it ended the reply."""
    tokens, parents = (array[: seen.tree.size].tolist() for array in seen.tree[:2])
    end, due = 0, list(emitted)
    scores = None if seen.scores is None else [0.0, *seen.scores.tolist()]  # of whole paths
    yield Node(tokens[0], tokenizer.piece(tokens[0]), -1, "anchor", None, None)
    for index, (token, parent) in enumerate(zip(tokens[1:], parents[1:], strict=True), 1):
        status = "accepted" if parent == end and due[:1] == [token] else "rejected"
        if status == "accepted":
            end, due = index, due[1:]
        drafted = min(math.exp(scores[index] - scores[parent]), 1.0) if scores else None
        chances = drafted, float(seen.probabilities[index])
        yield Node(token, tokenizer.piece(token), parent, status, *chances)
    for token in due:
        yield Node(token, tokenizer.piece(token), end, "target", None, float(seen.last_probability))
