"""The decoding loop, as pure functions that fit inside any `jax.jit`.

A round is propose, verify, choose, accept, commit, observe. Plain decoding is its one-node case,
and prefill is a chain accepted whole.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.core.budget import Budget, RoundStats
from specjax.core.interfaces import Accepted, Cache, Drafter, Features, Scored, Target
from specjax.core.sampling import Choices, History, Sampler, Stop, choose
from specjax.core.tree import Path, Tree, accept, pick, select_tree, well_formed, write
from specjax.errors import SpecjaxError


class State(NamedTuple):
    """Everything that the loop carries.

    `tokens` holds each row's prompt and then its new tokens, with `logprobs` beside them. The last
    token is the anchor, at `cache.length`. `rounds[:round_count]` is what each round emitted.
    Where the target's logits are not finite, the row ends with a log-probability of NaN.
    """

    tokens: Int[Array, "batch capacity"]
    logprobs: Float[Array, "batch capacity"]
    prompt_length: Int[Array, " batch"]
    rounds: Int[Array, "batch capacity"]
    round_count: Int[Array, " batch"]
    done: Bool[Array, " batch"]
    cache: Cache
    draft: Any

    @property
    def emitted(self) -> Int[Array, " batch"]:
        """The number of new tokens, once prefill has run."""
        return self.cache.length + 1 - self.prompt_length

    @property
    def anchor(self) -> Int[Array, " batch"]:
        return pick(self.tokens, self.cache.length[:, None])[:, 0]

    @property
    def active(self) -> Bool[Array, " batch"]:
        """The rows that have neither ended nor filled the capacity."""
        return ~self.done & (self.cache.length + 1 < self.tokens.shape[1])


class Round(NamedTuple):
    """What a round saw. `scores` are a `Scored` drafter's, for the nodes after the anchor."""

    tree: Tree
    path: Path
    scores: Float[Array, "batch drafts"] | None
    logits: Float[Array, "batch nodes vocabulary"]
    choices: Int[Array, "batch nodes"]
    hidden: Float[Array, "batch nodes hidden"]  # along the path


class Guide(NamedTuple):
    """A tree to verify in place of the drafter's, with a bit for each token that a node allows."""

    tree: Tree
    allowed: UInt32[Array, "batch nodes words"]


def start(
    target: Target,
    drafter: Drafter,
    prompts: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    capacity: int,
) -> State:
    """The state before prefill, for prompts padded on the right, of one token or more each.

    `capacity` bounds prompt and new tokens together. Drafts need no room in it.
    """
    batch, width = prompts.shape
    if width > capacity:
        raise SpecjaxError(
            f"Prompts of {width} tokens exceed the capacity of {capacity}. Raise it."
        )
    return State(
        tokens=jnp.pad(prompts.astype(jnp.int32), ((0, 0), (0, capacity - width))),
        logprobs=jnp.zeros((batch, capacity), jnp.float32),
        prompt_length=lengths.astype(jnp.int32),
        rounds=jnp.zeros((batch, capacity), jnp.int32),
        round_count=jnp.zeros(batch, jnp.int32),
        done=jnp.zeros(batch, bool),
        cache=target.init_cache(batch, capacity),
        draft=drafter.init_state(batch, capacity),
    )


def prefill(
    target: Target, drafter: Drafter, sampler: Sampler, stop: Stop, state: State, chunk: int = 64
) -> State:
    """Feed what the cache lacks of each prompt, `chunk` tokens a pass; choose the first token."""

    def advance(state: State) -> State:
        return feed(target, drafter, sampler, stop, state, state.prompt_length, chunk)[0]

    return lax.while_loop(lambda s: jnp.any(s.cache.length < s.prompt_length), advance, state)


def feed(
    target: Target,
    drafter: Drafter,
    sampler: Sampler,
    stop: Stop,
    state: State,
    until: Int[Array, " batch"],
    chunk: int,
) -> tuple[State, Float[Array, "batch chunk hidden"]]:
    """One pass of `prefill`, which goes no further than `until`, and its last hidden states."""
    length = state.cache.length
    size = jnp.clip(until - length, 0, chunk)
    slots = length[:, None] + jnp.arange(chunk, dtype=jnp.int32)
    tree = Tree.chain(pick(state.tokens, slots), size)
    with jax.named_scope("verify"):
        features, pending = target(tree, state.cache, drafter.taps)

    is_last = ((size > 0) & (length + size == state.prompt_length)).astype(jnp.int32)
    last = size[:, None] - 1
    logits = target.logits(pick(features.hidden, last), is_last)
    history = History(state.tokens, state.prompt_length, state.prompt_length)
    anchor = Tree.chain(pick(tree.tokens, last), is_last)
    first = choose(sampler, stop, history, anchor, logits, target.precision.implementation)
    state = _emit(stop, state, first, state.prompt_length, is_last)
    # No choice is below -1. Saying so makes the commit wait for the pass, and without that
    # order XLA copies the whole cache for every chunk.
    path = Path(tree.parents + 1, jnp.where(first.tokens[:, 0] < -1, 0, size))
    return _commit(target, drafter, state, features, pending, path), features.hidden


def draft_tree(
    target: Target, drafter: Drafter, sampler: Sampler, state: State, budget: Budget | None = None
) -> tuple[Tree, Float[Array, "batch drafts"] | None]:
    """The next round's tree, which is empty in rows that are not active, and its scores."""
    anchor, scores = state.anchor, None
    # A drafter is shown idle rows as empty, which saves it work.
    given = state.draft, target, state.cache._replace(length=state.cache.length * state.active)
    if budget and not budget.room:
        tree = Tree.chain(anchor[:, None])
    elif isinstance(drafter, Scored):
        found = drafter.candidates(*given, anchor, sampler if drafter.noise_aware else None)
        tree, scores = select_tree(anchor, found, drafter.nodes, drafter.floor)
        tree = budget.cut(tree, scores) if budget else tree
    else:
        tree = drafter.propose(*given, anchor)
    logits = jax.eval_shape(lambda tokens: target.logits(target.embed(tokens)), tree.tokens)
    tree = well_formed(tree, anchor, logits.shape[-1])
    return tree._replace(size=tree.size * state.active), scores


def run_round(
    target: Target,
    drafter: Drafter,
    sampler: Sampler,
    stop: Stop,
    state: State,
    budget: Budget | None = None,
    guide: Guide | None = None,
) -> tuple[State, Round]:
    """The one round that everything runs. Rows that are not active stay exactly as they are.

    A `budget` is for a `Scored` drafter. With no room in it, the drafter only observes.
    """
    length, active = state.cache.length, state.active
    with jax.named_scope("propose"):
        if guide:
            tree, scores = guide.tree._replace(size=guide.tree.size * active), None
        else:
            tree, scores = draft_tree(target, drafter, sampler, state, budget)
    with jax.named_scope("verify"):
        features, pending = target(tree, state.cache, drafter.taps)
        logits = target.logits(features.hidden, tree.size)
    with jax.named_scope("choose"):
        history = History(state.tokens, state.prompt_length, length + 1)
        kernels, allowed = target.precision.implementation, guide.allowed if guide else None
        choices = choose(sampler, stop, history, tree, logits, kernels, allowed)
    with jax.named_scope("accept"):
        path = accept(tree, choices.tokens)
        chosen = Choices(*(pick(array, path.nodes) for array in choices))
        # The path is cut before the commit, because a recurrent state cannot be trimmed later.
        ends = pick(stop.ends, chosen.tokens) | jnp.isnan(chosen.logprobs)
        count = jnp.where(ends.any(axis=1), jnp.argmax(ends, axis=1) + 1, path.length)
        room = jnp.minimum(stop.max_new_tokens - state.emitted, state.tokens.shape[1] - 1 - length)
        count = jnp.clip(jnp.minimum(count, room), 0, path.length).astype(jnp.int32)

    state = _emit(stop, state, chosen, length + 1, count)
    state = state._replace(
        rounds=write(state.rounds, state.round_count, count[:, None], jnp.minimum(count, 1)),
        round_count=state.round_count + (count > 0),
        done=state.done | (active & (count == 0)),
    )
    features = Features(*(pick(array, path.nodes) for array in features))
    path = Path(path.nodes, count)
    state = _commit(target, drafter, state, features, pending, path)
    return state, Round(tree, path, scores, logits, choices.tokens, features.hidden)


def run_rounds(
    target: Target,
    drafter: Drafter,
    sampler: Sampler,
    stop: Stop,
    state: State,
    max_rounds: int | Int[Array, ""],
    min_active: int | Int[Array, ""],
    budget: Budget | None = None,
) -> tuple[State, RoundStats]:
    """`generate`, within a budget. With room in that, at most `MAX_RECORDED_ROUNDS` may run."""

    def goes_on(carry: tuple[State, RoundStats]) -> Bool[Array, ""]:
        return (carry[1].rounds < max_rounds) & (carry[0].active.sum() >= min_active)

    def advance(carry: tuple[State, RoundStats]) -> tuple[State, RoundStats]:
        state, seen = run_round(target, drafter, sampler, stop, carry[0], budget)
        return state, carry[1].after(seen.tree, seen.scores, seen.choices, seen.path.length)

    drafts = drafter.nodes if budget and budget.room and isinstance(drafter, Scored) else 0
    return lax.while_loop(goes_on, advance, (state, RoundStats.empty(len(state.done), drafts)))


def step(target: Target, drafter: Drafter, sampler: Sampler, stop: Stop, state: State) -> State:
    """One round. Rows that are not active stay exactly as they are."""
    return run_round(target, drafter, sampler, stop, state)[0]


def generate(
    target: Target,
    drafter: Drafter,
    sampler: Sampler,
    stop: Stop,
    state: State,
    max_rounds: int | Int[Array, ""] = 2**31 - 1,
    min_active: int | Int[Array, ""] = 1,
) -> State:
    """Run up to `max_rounds` rounds on a prefilled state, while `min_active` rows are active."""
    return run_rounds(target, drafter, sampler, stop, state, max_rounds, min_active)[0]


def _emit(
    stop: Stop,
    state: State,
    chosen: Choices,
    position: Int[Array, " batch"],
    count: Int[Array, " batch"],
) -> State:
    """Append `count` chosen tokens at `position`, and mark the rows that they end."""
    last = Choices(*(pick(array, count[:, None] - 1) for array in chosen))
    is_end = (pick(stop.ends, last.tokens) | jnp.isnan(last.logprobs))[:, 0]
    at_limit = position + count - state.prompt_length >= stop.max_new_tokens
    return state._replace(
        tokens=write(state.tokens, position, chosen.tokens, count),
        logprobs=write(state.logprobs, position, chosen.logprobs, count),
        done=state.done | ((count > 0) & (is_end | at_limit)),
    )


def _commit(
    target: Target,
    drafter: Drafter,
    state: State,
    features: Features,
    pending: tuple[Any, ...],
    path: Path,
) -> State:
    """Commit a path, whose tokens and successors are in the state and `features` in its order."""
    length = state.cache.length
    slots = length[:, None] + jnp.arange(path.nodes.shape[1], dtype=jnp.int32)
    tokens, successors = pick(state.tokens, slots), pick(state.tokens, slots + 1)
    with jax.named_scope("commit"):
        cache = target.commit(state.cache, pending, path)
    with jax.named_scope("observe"):
        accepted = Accepted(tokens, successors, features, length, path.length)
        draft = drafter.observe(state.draft, target, accepted)
    return state._replace(cache=cache, draft=draft)
