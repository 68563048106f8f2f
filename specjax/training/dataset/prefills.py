"""The features of passes, for a run that keeps none: the target prefills many sequences at once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int, UInt

from specjax.core.tree import pick
from specjax.layers.placement import place_rows
from specjax.training.dataset.answers import Rollout
from specjax.training.dataset.batches import Layout
from specjax.training.dataset.store import TokenRow
from specjax.training.plan import Plan

SORTED_PREFILLS = 2
"""The prefills' worth of passes whose sequences are sorted by length, and then wait in memory."""

_NOTHING = TokenRow(np.zeros(0, np.int32), 0)


def prefill_depth(plan: Plan, devices: int) -> int:
    """The sequences in a prefill, for each row of a pass."""
    batch, length = plan.at_once(devices), plan.max_prompt_tokens + plan.max_new_tokens
    most = min(plan.prefill_tokens * devices // (batch * length), -(-plan.sequences // batch))
    return 1 << max(most.bit_length() - 1, 0)


def prefilled(
    rollout: Rollout, layouts: Iterable[Layout], depth: int, capacity: int, mesh: Mesh | None
) -> Iterator[UInt[Array, "batch _ width"]]:
    """Each pass's features. A sequence is prefilled on the devices that will train on it."""
    layouts = iter(layouts)
    while some := list(itertools.islice(layouts, SORTED_PREFILLS * depth)):
        lanes = [_by_length(some, row) for row in range(len(some[0].rows))]
        found: list[Array | None] = [None] * len(some)
        for first in range(0, max(map(len, lanes)), depth):
            texts, sources = [_NOTHING] * (len(lanes) * depth), {}
            for row, lane in enumerate(lanes):
                for slot, (index, start, text) in enumerate(lane[first : first + depth]):
                    texts[row * depth + slot], steps = text, np.arange(len(text.tokens))
                    shape = len(lanes), some[index].capacity
                    source = sources.setdefault(index, np.full(shape, -1, np.int32))
                    source[row, start + steps] = slot * capacity + steps
            bits = rollout.features(texts, len(texts), capacity)
            for index, source in sources.items():
                found[index] = _copy(found[index], bits, source, mesh)
        while found:
            yield found.pop(0)  # pyright: ignore[reportReturnType]


def _by_length(layouts: Sequence[Layout], row: int) -> list[tuple[int, int, TokenRow]]:
    """This row's sequences in all the passes, longest first, each with its pass and its start."""
    placed = [
        (index, each.start, each.text)
        for index, layout in enumerate(layouts)
        for each in layout.rows[row]
    ]
    return sorted(placed, key=lambda each: -len(each[2].tokens))


def _copied(
    old: UInt[Array, "batch tokens width"] | None,
    bits: UInt[Array, "sequences capacity width"],
    source: Int[Array, "batch tokens"],
    mesh: Mesh | None,
) -> UInt[Array, "batch tokens width"]:
    new = pick(bits.reshape(len(source), -1, bits.shape[-1]), source)
    return place_rows(jnp.where(source[..., None] < 0, 0 if old is None else old, new), mesh)


_copy = jax.jit(_copied, static_argnames="mesh", donate_argnames="old")
