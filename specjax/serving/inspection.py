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
from specjax.core.interfaces import Drafter, Target
from specjax.core.sampling import Sampler, Stop
from specjax.core.tree import Tree, pick
from specjax.drafters import Lookup, Union
from specjax.drafters.base import Trained
from specjax.drafters.search import Candidates
from specjax.drafters.union import candidates_of
from specjax.errors import NotFiniteError, SpecjaxError
from specjax.layers.placement import place_rows
from specjax.pictures.draft import Draft
from specjax.pictures.nodes import Node
from specjax.serving.detokenize import text_stream
from specjax.serving.programs import FlatModules, Seconds
from specjax.serving.scheduler import Request, Scheduler
from specjax.settings import is_whole
from specjax.text import Tokenizer


class Seen(NamedTuple):
    """The target's probabilities are of each node's token, and of the last that was emitted."""

    tree: Tree
    found: Candidates | None
    probabilities: Float[Array, "batch nodes"]
    last_probability: Float[Array, " batch"]


@functools.partial(jax.jit, donate_argnames="state")
def _round_program(
    models: FlatModules, sampler: Sampler, stop: Stop, state: loop.State
) -> tuple[loop.State, Seen]:
    """The tree and the path are the loop's own. The scores are computed again beside them."""
    target, drafter = models.modules()
    tree = loop.draft_tree(target, drafter, sampler, state)
    found = _candidates(target, drafter, sampler, state)
    features, _ = target(tree, state.cache, drafter.taps)
    chances = jax.nn.softmax(target.logits(features.hidden, tree.size))
    state, path = loop.advance(target, drafter, sampler, stop, state, tree)
    rows, end = jnp.arange(len(chances)), pick(path.nodes, path.length[:, None] - 1)[:, 0]
    of_nodes = chances[rows[:, None], tree.parents, tree.tokens]
    seen = Seen(tree, found, of_nodes, chances[rows, end, state.anchor])
    return place_rows(state, target.precision.mesh), seen


def _candidates(
    target: Target, drafter: Drafter, sampler: Sampler, state: loop.State
) -> Candidates | None:
    """None from plain decoding and from a user's own drafter, which give no scores."""
    if not isinstance(drafter, Trained | Lookup | Union):
        return None
    return candidates_of(drafter, sampler, state.draft, target, state.cache, state.anchor)


def inspect_round(scheduler: Scheduler, tokenizer: Tokenizer, job: Request, number: Any) -> Draft:
    """Run a job by itself, up to the end of round `number`."""
    if not is_whole(number, 0, 2**31 - 1):
        raise SpecjaxError(f"round must be a whole number, at least 0, not {reprlib.repr(number)}.")
    runner, options, seconds = scheduler.programs, job.options, Seconds(float)
    if number > options.max_new_tokens - 2:
        raise SpecjaxError(
            f"With max_new_tokens of {options.max_new_tokens} there is no round {number}, since "
            "prefill gives the first token and each round at least one. Raise max_new_tokens."
        )
    request = options.for_loop([options.seed], scheduler.vocab_size)
    most = len(job.prompt) + 1 + (number + 1) * (scheduler.nodes + 1)
    capacity = runner.capacity(min(most, job.most))
    sampler, stop, state = runner.prefill(seconds, job.prompt, *request, capacity)
    text, tokens, seen, before = text_stream(tokenizer, options), [*job.prompt], None, 0

    def read() -> None:
        end = runner.get(state.cache.length)[0] + 1
        if np.isnan(runner.get(state.logprobs)[0, :end]).any():
            raise NotFiniteError
        for token in runner.get(state.tokens)[0, len(tokens) : end]:
            if not text.stopped:
                tokens.append(int(token))
                text.push(tokens[-1])

    read()
    for done in range(number + 1):
        if text.stopped or runner.get(state.done)[0]:
            remedy = f"Choose a round up to {done - 1}" if done else "Try another prompt"
            raise SpecjaxError(
                f"There is no round {number}: the reply ends after {done} "
                f"round{'s' * (done != 1)}. {remedy}, or set min_new_tokens."
            )
        arguments, before = (runner.models, sampler, stop, state), len(tokens)
        state, seen = runner.call(seconds, "decode", _round_program, (1, capacity), *arguments)
        read()
    seen = jax.tree.map(lambda array: runner.get(array)[0], seen)
    found = list(_nodes(seen, tokens[before:], tokenizer))
    return Draft(found, tokenizer.spell(tokens[: before - 1]), int(number), options.seed)


def _nodes(seen: Any, emitted: list[int], tokenizer: Tokenizer) -> Iterator[Node]:
    """`seen` is one row, on the host. The last token may be a draft, if it ended the reply."""
    tokens, parents = (array[: seen.tree.size].tolist() for array in seen.tree[:2])
    end, due = 0, list(emitted)
    drafted = _draft_probabilities(tokens, parents, seen.found)
    yield Node(tokens[0], tokenizer.piece(tokens[0]), -1, "anchor", None, None)
    for index, (token, parent) in enumerate(zip(tokens[1:], parents[1:], strict=True), 1):
        status = "accepted" if parent == end and due[:1] == [token] else "rejected"
        if status == "accepted":
            end, due = index, due[1:]
        chances = drafted[index], float(seen.probabilities[index])
        yield Node(token, tokenizer.piece(token), parent, status, *chances)
    for token in due:
        yield Node(token, tokenizer.piece(token), end, "target", None, float(seen.last_probability))


def _draft_probabilities(tokens: list[int], parents: list[int], found: Any) -> list[float | None]:
    """Find each node's path among a row's candidates, whose scores are of whole paths."""
    probabilities: list[float | None] = [None] * len(tokens)
    if found is None:
        return probabilities
    places = {0: (0, 0, 0.0)}  # the depth, the place in it, the score
    for index, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if parent in places and places[parent][0] < len(found.tokens):
            depth, above, start = places[parent]
            offered, prefixes, scores = (array[depth] for array in found)
            is_same = (offered == token) & ((prefixes == above) | (depth == 0))
            place = int(np.argmax(scores := np.where(is_same, scores, -np.inf)))
            if (score := float(scores[place])) > -math.inf:
                places[index] = depth + 1, place, score
                probabilities[index] = min(math.exp(score - start), 1.0)
    return probabilities
