"""The arguments of `load` that shape the drafts."""

import dataclasses
import reprlib
from numbers import Real
from typing import Any

from specjax.core.interfaces import Drafter
from specjax.core.tree import MAX_NODES
from specjax.errors import SpecjaxError
from specjax.settings import is_whole


@dataclasses.dataclass(frozen=True)
class Drafting:
    """The arguments of `load` that shape the drafts."""

    nodes: Any = "auto"
    width: Any = None
    noise_aware: Any = None
    prior: Any = None
    mode_switch: Any = None
    sliding: Any = None
    confidence: Any = None

    def __post_init__(self) -> None:
        if not self.is_automatic and not is_whole(self.nodes, 1, MAX_NODES):
            raise SpecjaxError(
                f"nodes must be auto or a whole number from 1 to {MAX_NODES}, not {self.nodes!r}. "
                "For plain decoding, choose no drafter."
            )
        for name in ("width", "mode_switch"):
            if (value := getattr(self, name)) is not None and not is_whole(value, 1, MAX_NODES):
                raise SpecjaxError(
                    f"{name} must be a whole number from 1 to {MAX_NODES}, not {value!r}."
                )
        if self.confidence is not None and not (
            isinstance(self.confidence, Real)
            and not isinstance(self.confidence, bool)
            and 0 <= float(self.confidence) <= 1
        ):
            raise SpecjaxError(
                "confidence must be a number from 0 (off) to 1, "
                f"not {reprlib.repr(self.confidence)}."
            )
        for name, choices in (
            ("noise_aware", (True, False)),
            ("prior", ("uniform", "gate")),
            ("sliding", ("causal", "window", "full")),
        ):
            value = getattr(self, name)
            if value is not None and not (type(value) is type(choices[0]) and value in choices):
                words = " or ".join(map(str, choices))
                raise SpecjaxError(f"{name} must be {words}, not {reprlib.repr(value)}.")

    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value != getattr(Drafting, name)]

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.nodes, str) and self.nodes == "auto"

    def adapts(self, name: Any) -> bool:
        """Whether a controller cuts the trees. A width, or an object, settles their shape."""
        return self.is_automatic and self.width is None and not isinstance(name, Drafter)
