"""The manual lists every public name and option, as it is declared, and no other."""

import inspect
import re

import pytest

import specjax
from specjax import core, training
from specjax.pictures.nodes import Node
from specjax.serving.reply import Stream
from tests.manual import options
from tests.manual.pages import ROOT


def listed(heading, page="api.md"):
    """The code in the first column of a section's tables."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    section = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return {code for cell in cells for code in re.findall("`(.+?)`", cell)}


def entry(name, value):
    """A function's has its arguments and their defaults. So has a named tuple's."""
    if not (inspect.isfunction(value) or hasattr(value, "_fields")):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def members(kind, instance=None):
    names = {
        *vars(kind),
        *vars(kind).get("__annotations__", ()),
        *getattr(instance, "__dict__", ()),
    }
    return {entry(name, getattr(kind, name, None)) for name in names if not name.startswith("_")}


def exported(module):
    """Without an `__all__`, a module exports the public functions and classes that it defines."""
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


@pytest.mark.parametrize("module", [specjax, core, training], ids=lambda module: module.__name__)
def test_a_module(module):
    expected = {entry(name, getattr(module, name)) for name in exported(module)}
    for name in core.__all__ if module is core else ():
        if inspect.isclass(kind := getattr(core, name)):
            own = members(kind) - set(getattr(kind, "_fields", ()))
            expected |= {f"{name}.{member}" for member in own}
    assert listed(f"`{module.__name__}`") == expected


CLASSES = [kind for name in specjax.__all__ if inspect.isclass(kind := getattr(specjax, name))]


@pytest.mark.parametrize("kind", [*CLASSES, Stream, Node], ids=lambda kind: kind.__name__)
def test_a_class(kind, plain):
    instance = plain if kind is specjax.Engine else Stream(iter(())) if kind is Stream else None
    assert listed(f"`{kind.__name__}`") == members(kind, instance)


def test_the_tables_of_options_are_their_declarations():
    text = options.PAGE.read_text("utf-8")
    assert text == options.with_tables(text), "Run python -m tests.manual.options."
    stale = text.replace("| `top_k` | `0` |", "| `top_k` | `50` |")
    assert stale != text and options.with_tables(stale) == text


def test_every_argument_of_load_is_explained():
    sections = ("Options of an engine", "Options of the draft tree")
    explained = {name for heading in sections for name in listed(heading, "decoding.md")}
    assert explained == set(inspect.signature(specjax.load).parameters)
