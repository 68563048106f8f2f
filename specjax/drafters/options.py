"""The arguments of `load` that shape the drafts."""

import dataclasses
from typing import Annotated, Any, Literal

from specjax.core.interfaces import Drafter
from specjax.core.tree import MAX_NODES
from specjax.settings import ON_OFF, Range, one_of, ranges, real, whole

_COUNT = whole(1, MAX_NODES)
BUDGET = Range(
    f"auto or {_COUNT.words}",
    _COUNT.schema | Literal["auto"],
    int | Literal["auto"],
    "N|auto",
    advice=" For plain decoding, choose no drafter.",
)


@dataclasses.dataclass(frozen=True)
class Drafting:
    """How the draft trees are built."""

    nodes: Annotated[int | str, BUDGET] = "auto"
    """Draft nodes verified per round. The default, auto, follows measured cost and acceptance."""
    width: Annotated[int | None, _COUNT] = None
    """Paths kept per depth; 1 gives a chain."""
    noise_aware: Annotated[bool | None, ON_OFF] = None
    """When sampling, build trees with the sampler's own noise. The text is the same."""
    prior: Annotated[str | None, one_of("uniform", "gate")] = None
    """The prior over an MFD drafter's modes (default: uniform)."""
    mode_switch: Annotated[int | None, _COUNT] = None
    """An MFD-D drafter runs without modes in batches of this many rows or more."""
    sliding: Annotated[str | None, one_of("causal", "window", "full")] = None
    """What a drafter's sliding layers see."""
    confidence: Annotated[float | None, real(0, 1)] = None
    """A token-by-token drafter stops drafting once no path is this likely; 0 is off."""
    quantize_drafter: Annotated[str | None, one_of("int8", "int4", "none")] = None
    """The weights of a smaller model that drafts (default: quantised where that is faster)."""

    def __post_init__(self) -> None:
        for name, allowed in ranges(Drafting).items():
            if (value := getattr(self, name)) is not None or name == "nodes":
                object.__setattr__(self, name, allowed.check(name, value))

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(Drafting, name)]

    @property
    def is_automatic(self) -> bool:
        return self.nodes == "auto"

    def adapts(self, name: Any) -> bool:
        """Whether the engine sizes the trees. A width, or a user's own drafter, fixes them."""
        return self.is_automatic and self.width is None and not isinstance(name, Drafter)
