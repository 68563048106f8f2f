"""The manual's tables of options, made from their declarations.

`python -m tests.manual.options` writes them into `docs/decoding.md`.
"""

import re

from specjax.drafters.options import Drafting
from specjax.serving.options import Options
from specjax.settings import describe
from tests.manual.pages import ROOT

PAGE = ROOT / "docs/decoding.md"
SECTIONS = {"Options of a request": Options, "Options of the draft tree": Drafting}
# A request fills these in, so the dataclass's defaults never apply.
_FILLED_IN = {"seed": "A fresh one", "eos_token_id": "The model's"}


def table(declared):
    rows = ["| Option | Default | Meaning | Values |", "| --- | --- | --- | --- |"]
    for name, meaning, values in describe(declared):
        default = getattr(declared(), name)
        shown = "" if default in (None, (), {}) else f"`{default}`"
        values = values.replace(str(2**64 - 1), "2^64 - 1")
        rows.append(f"| `{name}` | {_FILLED_IN.get(name, shown)} | {meaning} | {values} |")
    return "\n".join(rows) + "\n"


def with_tables(text):
    """Replaces the first table of each section."""
    for heading, declared in SECTIONS.items():
        found = re.compile(r"(^\|.*\n)+", re.MULTILINE).search(text, text.index(f"## {heading}\n"))
        text = text[: found.start()] + table(declared) + text[found.end() :]
    return text


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text("utf-8")), "utf-8")
