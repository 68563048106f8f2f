"""What the manual shows and CI cannot run is held to the real names, flags and files."""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import shlex
import urllib.parse

import pytest
import tyro

import specjax
from specjax import cli
from specjax.serving.options import Options
from specjax.training import train
from specjax.training.recipe import Recipe
from tests.manual.pages import NOTEBOOKS, PAGES, ROOT, blocks, name_of, tokens


class Parsed(Exception):
    pass


@pytest.fixture(autouse=True)
def commands_stop_once_parsed(monkeypatch):
    def parse_only(*arguments, parse=tyro.cli, **settings):
        parse(*arguments, **settings)
        raise Parsed

    monkeypatch.setattr(tyro, "cli", parse_only)


def python_faults(code):
    """In `from specjax...`, and in calls of those names, of `specjax.X` and of `engine.X`."""
    known = {"specjax": specjax, "engine": specjax.Engine}

    def resolve(node):
        if isinstance(node, ast.Attribute) and (owner := resolve(node.value)):
            return getattr(owner, node.attr)
        return known.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(ast.parse(code)):
        try:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("specjax"):
                module = importlib.import_module(node.module)
                known |= {
                    each.asname or each.name: getattr(module, each.name) for each in node.names
                }
            elif isinstance(node, ast.Call) and (function := resolve(node.func)):
                allowed = keywords_of(function)
                yield from (word.arg for word in node.keywords if word.arg not in (None, *allowed))
        except (AttributeError, ImportError) as error:
            yield str(error)


def keywords_of(function):
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return list(parameters)
    if function is specjax.Engine.generate_many:
        return keywords_of(specjax.Engine.generate_each)
    rest = dataclasses.fields(Recipe if function is train else Options)
    return [*parameters, *(field.name for field in rest)]


def shell_faults(code):
    targets = "".join(p.read_text() for p in (ROOT / "Makefile", *ROOT.glob("tests/*/rules.mk")))
    for line in code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        paths = (w for w in words if re.fullmatch(r"(configs|eval|train|tests)/\S+\.(py|toml)", w))
        yield from (path for path in paths if not list(ROOT.glob(path)))
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        end = next((i for i, w in enumerate(words) if re.match(r"\d?[|<>&;]", w)), None)
        program, *arguments = words[:end] or [""]
        if program == "make":
            named = (word for word in arguments if "=" not in word)
            yield from (word for word in named if f"\n{word}:" not in targets)
        elif program == "python" and arguments[:1] == ["-m"]:
            yield from module_faults(arguments[1])
        elif program == "specjax" and not is_parsed(arguments):
            yield line


def module_faults(name):
    path = ROOT / name.replace(".", "/")
    if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
        yield name


def path_faults(text):
    """Code within a sentence that names a file of the repository, or runs a module."""
    inline = (child for token in tokens(text) for child in token.children or [])
    for code in (each.content for each in inline if each.type == "code_inline"):
        for module in re.findall(r"python -m (\S+)", code):
            yield from module_faults(module)
        for path in re.findall(r"(?<!\S)(?:\w+/)+[\w.-]*(?:\.(?:py|toml|h|jsonl))(?!\S)", code):
            if not any((ROOT / top / path).exists() for top in ("", "specjax", "specjax/drafters")):
                yield path


def is_parsed(arguments):
    try:
        return cli.main(arguments) == 0
    except Parsed:
        return True
    except SystemExit as error:
        return error.code == 0


def link_faults(text, page):
    inline = (child for token in tokens(text) for child in token.children or [])
    for link in filter(None, (each.attrGet("href") or each.attrGet("src") for each in inline)):
        address = urllib.parse.urlsplit(link)
        path = page.parent / address.path if address.path else page
        if not address.scheme and not (path.exists() and address.fragment in anchors(path)):
            yield link


def anchors(path):
    """As GitHub makes them of the headings."""
    found = tokens(path.read_text("utf-8")) if path.suffix == ".md" else []
    titles = (found[i + 1].content for i, each in enumerate(found) if each.type == "heading_open")
    return ["", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)]


def faults(text, page):
    found = [*link_faults(text, page), *path_faults(text)]
    for language, code, is_excused in blocks(text):
        if is_excused and language == "python":
            found += python_faults(code)
        elif language == "sh":
            found += shell_faults(code)
    return found


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=name_of)
def test_a_page_names_only_what_exists(page):
    text = page.read_text("utf-8")
    if page in NOTEBOOKS:
        cells = (cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    assert faults(text, page) == []


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("[a]({})", "docs/training.md#stop-and-resume", "docs/training.md#resume"),
        ("![a]({})", "docs/tree.svg", "tree.svg"),
        ("```sh\nA=1 specjax generate 'Hi' \\\n {} 3 > out  # note\n```", "--nodes", "--knots"),
        ("```sh\nspecjax {} --json\n```", "train", "fit"),
        ("```sh\nmake {} PYTHON=python3\n```", "test", "tests"),
        ("```bash\npython {}\n```", "eval/demo.py", "eval/absent.py"),
        ("```sh\npython -m {}\n```", "eval.demo", "eval.absent"),
        ("Run `python -m {} --help`.", "eval.demo", "eval.absent"),
        ("See `{}`.", "core/loop.py", "core/leap.py"),
        ("<!-- not run: big -->\n```python\nspecjax.load('a', {}=1)\n```", "nodes", "knots"),
        ("<!-- not run: big -->\n```python\nengine.{}('a', seed=1)\n```", "stream", "flow"),
        ("<!-- not run: big -->\n```python\nengine.generate_many([], {}=1)\n```", "top_k", "k"),
        ("<!-- not run: big -->\n```python\nfrom specjax.core import {}\n```", "step", "leap"),
    ],
)
def test_a_planted_mistake_is_found(form, right, wrong):
    assert not faults(form.format(right), ROOT / "README.md")
    assert len(faults(form.format(wrong), ROOT / "README.md")) == 1
