"""A verified tree in a terminal. It reads without colours too."""

from collections.abc import Sequence

from rich.text import Text

from specjax.pictures.nodes import Node, depth_first, label, percent

_MARKS = {"anchor": " ", "accepted": "✓", "rejected": " ", "target": "+"}
_STYLES = {"anchor": "bold", "accepted": "bold green", "rejected": "", "target": "bold blue"}
_ASCII = str.maketrans("│├└─✓␣…", "||`-*_~")


def tree_text(nodes: Sequence[Node], context: str, caption: str, *, ascii_only: bool) -> Text:
    """Draw the tree. Numbers come first, so that no token's width or direction moves them."""

    def drawn(text: str) -> str:
        return text.translate(_ASCII) if ascii_only else text

    lines = [Text("drafter  target", "dim")]
    for number, forks in depth_first(nodes):
        node, style = nodes[number], _STYLES[nodes[number].status]
        drafter, target = percent(node.draft_probability), percent(node.target_probability)
        guides = "".join("│  " if fork else "   " for fork in forks[:-1])
        guides += ("├─ " if forks[-1] else "└─ ") if forks else context
        line = Text()
        line.append(drawn(f"{drafter:>7} {target:>7} {_MARKS[node.status]} "), style)
        line.append(drawn(guides), "dim")
        line.append(drawn(label(node)), style)
        lines.append(line)
    lines += [Text(caption), Text(drawn("✓ accepted, + the target's own token"), "dim")]
    return Text("\n", no_wrap=True, overflow="ignore").join(lines)
