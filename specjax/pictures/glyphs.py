"""Escapes text so that it cannot act on the page or the terminal that shows it."""

import re
import unicodedata

# Controls, formats (which include those that reorder text), surrogates, and separators of lines.
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS, _NOT_XML = "\u200c\u200d", "\ufffe\uffff"


def visible(text: str, keep: str = "") -> str:
    """Spell out, as Python would, the characters that have no glyph, except for those in `keep`.

    Joiners stay, since emoji and several scripts need them and they act on nothing else.
    """

    def spelled(character: str) -> str:
        is_unseen = unicodedata.category(character) in _UNSEEN or character in _NOT_XML
        if not is_unseen or character in keep or character in _JOINERS:
            return character
        return "\\x0d" if character == "\r" else ascii(character)[1:-1]

    return "".join(map(spelled, text))


def inert(markup: str) -> str:
    """A block that scrolls sideways, and in which Jupyter does not typeset `$...$`."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{markup}</div>'


def code_span(text: str) -> str:
    """Quote text as Markdown code, so that it cannot turn into markup."""
    text = visible(text)
    fence = "`" * (1 + max(map(len, re.findall("`*", text))))
    margin = " " if "`" in text or text != text.strip(" ") else ""
    return f"{fence}{margin}{text}{margin}{fence}"
