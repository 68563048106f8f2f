"""The pictures of trees and replies, read back as a browser or a terminal would read them."""

import collections
import dataclasses
import io
import itertools
import re
import types
import unicodedata
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from specjax import Draft, cli
from specjax.pictures.nodes import Node, percent
from specjax.serving import detokenize
from specjax.serving.options import Options
from specjax.serving.request import Request, Update

HOSTILE = [
    "</text><script>alert(1)</script>",
    '"><img src=x>&amp;',
    "\x1b]0;title\x07\x9b2J\r\x00",
    "\u202eevil\u2066\u2028\uffff",
    "[bold red]$x$[/] :smile:",
]


def on_terminal(picture, **settings):
    console = Console(file=io.StringIO(), soft_wrap=True, **settings)
    console.print(picture)
    return console.file.getvalue()


def coloured(picture):
    return on_terminal(picture, force_terminal=True, color_system="standard", no_color=False)


def assert_inert(text):
    text = re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\n", "")
    assert not [c for c in text if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Cn")]


def draft_of(parents, texts, context=""):
    nodes = [
        Node(index, text, parent, "rejected" if index else "anchor", 0.5, 0.25)
        for index, (parent, text) in enumerate(zip(parents, texts, strict=True))
    ]
    return Draft(nodes, context, 0, 0)


def reply_of(text, rounds, stop=()):
    """As an engine makes one, where a token is a byte."""
    tokens, job = list(text.encode()), Request([0], Options(stop=stop))
    assert len(tokens) == 1 + sum(rounds)
    seconds = collections.defaultdict(lambda: 1.0)
    report = Update(0, job, tokens, [0.0] * len(tokens), rounds, True, seconds, None)
    tokenizer = types.SimpleNamespace(decode=lambda ids, **_: bytes(ids).decode(errors="replace"))
    return detokenize.Detokenizer(job, tokenizer).read(report)


def test_the_terminal_picture():
    nodes = [
        Node(5, "The", -1, "anchor", None, None),
        Node(6, " sea", 0, "rejected", 0.5, 0.001),
        Node(7, " sky", 0, "accepted", 0.25, 0.999),
        Node(8, "\n", 1, "rejected", 1.0, 0.1),
        Node(9, "", 2, "target", None, 0.42),
    ]
    draft = Draft(nodes, "Why?\n", 3, 0)
    assert repr(draft).splitlines()[:-1] == [
        "drafter  target",
        "                  Why?\\nThe",
        "    50%     <1%   ├─ ␣sea",
        "   100%     10%   │  └─ \\n",
        "    25%    >99% ✓ └─ ␣sky",
        "            42% +    └─ #9",
        "Round 3: 1 of 3 drafts accepted, 2 tokens from one pass.",
    ]
    assert "\x1b[1;32m␣sky" in coloured(draft)
    console = Console(file=io.TextIOWrapper(io.BytesIO(), "ascii"))
    console.print(draft)
    assert b">99% * `- _sky" in console.file.buffer.getvalue()
    assert [percent(p) for p in (0.004, 0.006, 0.994, 0.996)] == ["<1%", "1%", "99%", ">99%"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 12)), max_size=20))
def test_both_pictures_give_back_the_tree(choices):
    parents = [-1, *(choice % (index + 1) for index, (choice, _) in enumerate(choices))]
    texts = ["n0", *(f"n{i}" + "字" * size for i, (_, size) in enumerate(choices, 1))]
    draft, found, above = draft_of(parents, texts), {}, {-1: -1}
    for line in repr(draft).splitlines()[1:-2]:
        depth, index = (line.index("n") - 18) // 3, int(re.search(r"n(\d+)", line)[1])
        above[depth], found[index] = index, above[depth - 1]
    assert found == dict(enumerate(parents))

    svg = ElementTree.fromstring(draft.svg())
    sides = "x", "y", "width", "height"
    boxes = [[int(box.get(side)) for side in sides] for box in svg.iterfind("{*}g/{*}rect")]
    assert len({(x, y) for x, y, *_ in boxes}) == len(parents)
    for (x, y, width, height), (other_x, other_y, *_) in itertools.permutations(boxes, 2):
        assert not (x <= other_x <= x + width and y <= other_y <= y + height)
        assert x + width < int(svg.get("width")) and y + height < int(svg.get("height"))
    edges = set()
    for path in svg.iterfind("{*}path"):
        x, y, drop, end = re.fullmatch(r"M(\d+) (\d+)(?:.*v(\d+).*)?H(\d+)", path.get("d")).groups()
        edges.add((int(x), int(y), int(end), int(y) + (int(drop) + 12 if drop else 0)))
    ends = [(x, x + width, y + height // 2) for x, y, width, height in boxes]
    assert edges == {(*ends[p][1:], *ends[i][::2]) for i, p in enumerate(parents) if i}


def test_a_chain_as_deep_as_the_largest_tree_is_drawn():
    draft = draft_of(range(-1, 1024), ["x"] * 1025)
    assert repr(draft).count("└─ x") == draft.svg().count('class="rejected"') == 1024


@pytest.mark.parametrize("text", HOSTILE)
def test_a_models_text_stays_text(text):
    def shape(markup):
        return [(node.tag, *node.attrib) for node in ElementTree.fromstring(markup).iter()]

    draft, tame = (draft_of([-1, 0], [t, t], t) for t in (text, "x"))
    reply, calm = (reply_of(f"a{t}", [len(t.encode())]) for t in (text, "x"))
    pages = draft.svg(), draft._repr_html_(), reply._repr_html_()
    for page, other in zip(
        pages, (tame.svg(), tame._repr_html_(), calm._repr_html_()), strict=True
    ):
        assert shape(page) == shape(other)
    read = ["".join(ElementTree.fromstring(page).itertext()) for page in pages]
    for shown in (*read, repr(draft), coloured(draft), coloured(reply)):
        assert_inert(shown)
        assert text in shown or not text.isprintable()
    assert all("mathjax_ignore" in ElementTree.fromstring(page).get("class") for page in pages[1:])


def test_a_token_without_width_is_spelled():
    lines = repr(draft_of([-1, 0, 0, 0], ["a", "\u0301", "\u200d", "\xa0é"])).splitlines()
    assert [line[21:] for line in lines[2:5]] == ["\\u0301", "\\u200d", "\\xa0é"]


@pytest.mark.parametrize(
    ("text", "rounds", "stop", "expected"),
    [
        ("abcdef", [2, 3], (), ["a", "bc", "def"]),
        ("a", [], (), ["a"]),
        ("é字😀!", [2, 3, 1, 3], (), ["", "é", "字", "", "😀!"]),
        ("abcdefg", [2, 1, 3], ("cde",), ["a", "b", "", ""]),
        ("abcdefg", [2, 4], ("f",), ["a", "bc", "de"]),
    ],
)
def test_text_belongs_to_the_round_that_completes_it(text, rounds, stop, expected):
    reply = reply_of(text, rounds, stop)
    assert reply.text_by_round == expected and "".join(expected) == reply.text
    spans = list(ElementTree.fromstring(reply._repr_html_()).iter("span"))
    assert [span.text for span in spans] == list(filter(None, expected))
    tints = [re.search("#.{6}", span.get("style"))[0] for span in spans]
    assert all(first != second for first, second in itertools.pairwise(tints))
    assert on_terminal(reply, color_system=None) == "│".join(filter(None, expected)) + "\n"
    assert re.findall(r"\x1b\[[\d;]+m([^\x1b]+)\x1b\[0m", coloured(reply)) == [
        s.text for s in spans
    ]


def test_a_reply_that_no_engine_made_is_shown_without_rounds():
    reply = reply_of("abcdef", [2, 3])
    bare = dataclasses.replace(reply, text_by_round=None)
    assert (bare, repr(bare)) == (reply, repr(reply))
    assert bare._repr_html_() is None and on_terminal(bare) == "abcdef\n"


def test_generate_by_round(plain, tiny_folder, capsys):
    command = ["generate", "hi", "--target", str(tiny_folder), "--dtype", "float32", "--by-round"]
    assert cli.main([*command, "--drafter", "none", "--max-new-tokens", "12"]) == 0
    expected = plain.generate("hi", max_new_tokens=12)
    assert capsys.readouterr().out == on_terminal(expected) and "│" in on_terminal(expected)
    assert cli.main([*command, "--json"]) == 2
