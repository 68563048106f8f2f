"""`json_schema` and `regex`, through llguidance: the tokens that may follow each node of a tree."""

import functools
import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import UInt32

from specjax.errors import SpecjaxError
from specjax.serving.options import Options
from specjax.text import Tokenizer

# As `json.dumps` writes. With free white space, a model may write nothing else until its limit.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Fitted(NamedTuple):
    """A node. `origin` is its number in the drafter's tree, or -1 if only the grammar has it."""

    token: int
    parent: int
    origin: int
    allowed: UInt32[np.ndarray, " words"]


class Grammar:
    """A request's constraint. Its reply ends with an end token, and only where the text matches."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, options: Options) -> None:
        self.name = "regex" if options.json_schema is None else "json_schema"
        tokenizer.require(self.name)
        self._ends, self._vocab_size = options.eos_token_id, vocab_size
        source = json.dumps(options.json_schema) if options.regex is None else options.regex
        self._start = _compiled(tokenizer, vocab_size, min(self._ends), self.name, source)
        bits = self.matcher().allowed().view(np.uint8)
        is_allowed = np.unpackbits(bits, count=vocab_size, bitorder="little")
        self.barred_at_first = np.flatnonzero(is_allowed == 0)

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self.name, self._ends, self._vocab_size)


class Matcher:
    """Follows one reply. It stands at the anchor, or at the end of a path below that."""

    def __init__(self, parser: Any, name: str, ends: Sequence[int], vocab_size: int) -> None:
        self._parser, self._name, self._ends = parser, name, set(ends)
        is_end = np.isin(np.arange(vocab_size + -vocab_size % 32), ends)
        is_other = ~is_end & (np.arange(len(is_end)) < vocab_size)
        self._end_bits, self._other_bits = (
            np.packbits(marks, bitorder="little").view(np.uint32) for marks in (is_end, is_other)
        )
        self._followed, self._path = 0, []

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        bits = np.frombuffer(self._parser.compute_bitmask(), np.uint32, len(self._end_bits))
        return bits & self._other_bits | self._end_bits * np.uint32(self._parser.is_accepting())

    def follow(self, reply: Sequence[int]) -> SpecjaxError | None:
        """Move the anchor to the end of the reply so far. Returns the error, if it cannot."""
        new, ended = list(reply[self._followed :]), reply[-1] in self._ends
        self._go(new[: len(new) - ended])
        self._followed, self._path = len(reply), []
        if self._parser.is_error() or (ended and not self._parser.is_accepting()):
            cause = self._parser.get_error().strip().partition("\n")[0] or "it ended early"
            return SpecjaxError(
                f"The reply could not follow {self._name} ({cause}). Simplify it, or take the "
                "tokens that it needs out of suppress_tokens and eos_token_id."
            )
        return None

    def fit(self, tokens: Sequence[int], parents: Sequence[int], most: int) -> list[Fitted]:
        """A drafter's tree without what the grammar bars, and with the tokens that it forces."""
        self._go([])
        nodes, paths = [Fitted(tokens[0], -1, 0, self.allowed())], [[]]
        children: dict[tuple[int, int], int] = {}

        def add(parent: int, token: int) -> int | None:
            if (parent, token) in children or len(nodes) == most or token in self._ends:
                return children.get((parent, token))
            if not nodes[parent].allowed[token >> 5] >> (token & 31) & 1:
                return None
            paths.append([*paths[parent], token])
            self._go(paths[-1])
            children[parent, token] = len(nodes)
            nodes.append(Fitted(token, parent, -1, self.allowed()))
            return len(nodes) - 1

        def force(node: int | None) -> None:
            while node is not None and np.bitwise_count(bits := nodes[node].allowed).sum() == 1:
                word = int(bits.argmax())
                node = add(node, 32 * word + int(bits[word]).bit_length() - 1)

        force(0)
        places = {0: 0}
        for origin, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
            if parent in places and (node := add(places[parent], token)) is not None:
                places[origin], nodes[node] = node, nodes[node]._replace(origin=origin)
                force(node)
        return nodes

    def _go(self, path: list[int]) -> None:
        same = sum(itertools.takewhile(bool, map(operator.eq, self._path, path)))
        if back := len(self._path) - same:
            self._parser.rollback(back)
        if path[same:]:
            self._parser.consume_tokens(path[same:])
        self._path = path


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int, end: int) -> Any:
    import llguidance

    pipeline = tokenizer.pipeline("a grammar")
    size = max(vocab_size, max(pipeline.get_vocab().values()) + 1)
    try:
        return llguidance.LLTokenizer(pipeline.to_str(), n_vocab=size, eos_token=end)
    except ValueError as error:
        raise SpecjaxError(f"This tokenizer cannot follow a grammar ({error}).") from None


@functools.lru_cache(maxsize=32)
def _compiled(tokenizer: Tokenizer, vocab_size: int, end: int, name: str, source: str) -> Any:
    from llguidance import LLMatcher

    vocabulary = _vocabulary(tokenizer, vocab_size, end)
    if name == "regex":
        grammar = LLMatcher.grammar_from_regex(source)
    else:
        try:
            grammar = LLMatcher.grammar_from_json_schema(source, _LAYOUT)
        except ValueError as error:
            raise _refusal(name, str(error)) from None
    parser = LLMatcher(vocabulary, grammar, log_level=0)
    parser.compute_bitmask()
    if parser.is_error():
        raise _refusal(name, parser.get_error())
    return parser


def _refusal(name: str, cause: str) -> SpecjaxError:
    cause = " ".join(cause.split())[:300]
    return SpecjaxError(f"{name} cannot be enforced ({cause}). Correct or simplify it.")
