"""The manual's pages, and their blocks of code.

Every Python block runs, unless the line above it is `<!-- not run: REASON -->`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
_ALIASES = {"py": "python", "python3": "python", "bash": "sh", "shell": "sh"}


class Block(NamedTuple):
    language: str
    code: str
    is_excused: bool


def name_of(path):
    return path.name


def tokens(text):
    return MarkdownIt().enable("table").parse(text)


def blocks(text):
    above = ["", *text.splitlines()]
    return [
        Block(
            _ALIASES.get(language := token.info.partition(" ")[0], language),
            token.content,
            bool(re.fullmatch(r"\s*<!-- not run: .+ -->", above[token.map[0]])),
        )
        for token in tokens(text)
        if token.type == "fence"
    ]


def examples(page):
    found = blocks(page.read_text("utf-8"))
    return [block.code for block in found if block.language == "python" and not block.is_excused]
