"""What `Engine.draft` returns."""

import dataclasses

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from specjax.pictures.glyphs import inert, visible
from specjax.pictures.nodes import Node
from specjax.pictures.tree_svg import tree_svg
from specjax.pictures.tree_text import tree_text

_CONTEXT = 48


@dataclasses.dataclass(frozen=True, repr=False)
class Draft:
    """One round: its tree, and the target's verdict. It shows itself as a picture."""

    nodes: list[Node]
    """The anchor, the drafts in the drafter's order, and last any token of the target's own."""
    context: str
    """The text before the anchor: the prompt in its template, and the reply so far."""
    round: int
    """Its index in `Reply.rounds`."""
    seed: int
    """The seed that reproduces it."""

    @property
    def tokens(self) -> list[int]:
        """What the round emitted."""
        return [node.token for node in self.nodes if node.status in ("accepted", "target")]

    def svg(self) -> str:
        """The picture as the text of a file, which follows the viewer's light or dark theme."""
        return tree_svg(self.nodes, *self._words(), is_file=True)

    def __repr__(self) -> str:
        return self._text(ascii_only=False).plain

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self._text(ascii_only=options.ascii_only)

    def _repr_html_(self) -> str:
        return inert(tree_svg(self.nodes, *self._words(), is_file=False))

    def _text(self, *, ascii_only: bool) -> Text:
        return tree_text(self.nodes, *self._words(), ascii_only=ascii_only)

    def _words(self) -> tuple[str, str]:
        """The end of the context, and a caption."""
        context = "…" * (len(self.context) > _CONTEXT) + visible(self.context[-_CONTEXT:])
        statuses, count = [node.status for node in self.nodes], len(self.tokens)
        accepted, rejected = statuses.count("accepted"), statuses.count("rejected")
        return context, (
            f"Round {self.round}: {accepted} of {accepted + rejected} drafts accepted, "
            f"{count} token{'s' * (count != 1)} from one pass."
        )
