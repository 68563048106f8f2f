"""The nodes of a verified tree, and what its pictures share: their order and their labels."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from specjax.pictures.glyphs import visible


class Node(NamedTuple):
    """A token in a round. Both probabilities are of the token, given the path above it.

    `parent` is an index into the round's nodes, and -1 at the anchor. `draft_probability` is None
    if the drafter gives no scores. `target_probability` is before temperature and penalties.
    `status` is "anchor", "accepted", "rejected", or "target" for the token that the target adds
    where the tree has no child that it would choose.
    """

    token: int
    text: str
    parent: int
    status: str
    draft_probability: float | None
    target_probability: float | None


class Place(NamedTuple):
    """`forks` says, for each depth from 1 down to the node's, whether a later sibling follows."""

    number: int
    forks: tuple[bool, ...]


def depth_first(nodes: Sequence[Node]) -> Iterator[Place]:
    """Walk the tree depth first. Siblings keep the drafter's order."""
    children = collections.defaultdict(list)
    for number, node in enumerate(nodes):
        children[node.parent].append(number)
    waiting = [Place(0, ())]
    while waiting:
        yield (place := waiting.pop())
        below = children[place.number]
        waiting += [Place(child, (*place.forks, child != below[-1])) for child in below[::-1]]


def label(node: Node) -> str:
    """A token's text, with its spaces and zero-width characters made visible."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in visible(node.text))
    return (text if cell_len(text) else ascii(text)[1:-1]).replace(" ", "␣") or f"#{node.token}"


def percent(probability: float | None) -> str:
    """Format a probability. Only exactly 1 shows as 100%."""
    if probability is None:
        return ""
    if 0.995 <= probability < 1:
        return ">99%"
    return "<1%" if probability < 0.005 else f"{probability:.0%}"
