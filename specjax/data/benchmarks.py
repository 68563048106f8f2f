"""The papers' benchmarks by name: where each lies on the hub, and how its prompts are worded.

Acceptance depends on the wording, so it is to the letter that of DFlash's harness, which the DDTree
and MFD papers took over. LongBench-v2 has its authors' zero-shot prompt.
"""

import os
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from specjax.data import hub
from specjax.data.messages import fields_of, parsed
from specjax.data.reader import at_least_one, read_files
from specjax.data.rows import Layout, Row, category_of
from specjax.data.sources import data_files
from specjax.data.tally import BadRow, Tally
from specjax.errors import SpecjaxError, suggestion

Wording = Callable[[str, Mapping[str, Any]], str]
"""Builds the user's message from a row's question and its fields."""

_CHOICES = tuple(f"choice_{letter}" for letter in "abcd")


def _between(before: str = "", after: str = "") -> Wording:
    return lambda question, fields: f"{before}{question}{after}"


_maths = _between(after="\nPlease reason step by step, and put your final answer within \\boxed{}.")
_completion = _between(
    "Write a solution to the following problem and make sure that it passes the tests:\n"
    "```python\n",
    "\n```",
)
_issue = _between("Problem Statement:\n", "\nPlease fix the issue described above.")


def _contest(question: str, fields: Mapping[str, Any]) -> str:
    starter = _text(fields, "starter_code", "")
    form = (
        "Use the following code structure" if starter else "Write your code in the following format"
    )
    return (
        "You are an expert Python programmer. You will be given a question (problem specification) "
        "and will generate a correct Python program that matches the specification and passes all "
        "tests. You will NOT return anything except for the program\n\n"
        f"### Question:\n{question}\n\n"
        f"### Format: {form}:\n```python\n{starter or '# YOUR CODE HERE'}\n```\n\n"
        "### Answer: (use the provided format with backticks)"
    )


def _instruction(instruction: str, fields: Mapping[str, Any]) -> str:
    passage = _text(fields, "input", "")
    return f"{instruction}\n\nInput:\n{passage}" if passage else instruction


def _multiple_choice(question: str, fields: Mapping[str, Any]) -> str:
    choices = "\n".join(f"({key[-1].upper()}) {_text(fields, key).strip()}" for key in _CHOICES)
    return (
        "Please read the following text and answer the question below.\n\n"
        f"<text>\n{_text(fields, 'context').strip()}\n</text>\n\n"
        f"What is the correct answer to this question: {question.strip()}\nChoices:\n{choices}\n\n"
        'Format your response as follows: "The correct answer is (insert answer here)".'
    )


class Benchmark(NamedTuple):
    repository: str
    files: tuple[str, ...]
    """Patterns of the paths in the repository."""
    questions: tuple[str, ...]
    """The columns that may hold the question. `prompt` always may."""
    wording: Wording = _between()
    category: str = "category"
    others: tuple[str, ...] = ()
    """The other columns that the wording reads."""
    has_turns: bool = False
    longest_row: int | None = None

    def layout(self) -> Layout:
        questions = tuple(dict.fromkeys((*self.questions, "prompt")))

        def row_of(record: Any, place: str) -> Row:
            fields = fields_of(record) if isinstance(record, dict) else {"prompt": record}
            if (key := next((key for key in questions if key in fields), None)) is None:
                raise BadRow(
                    "has no question",
                    f"only {reprlib.repr(list(fields))}. Name it one of {', '.join(questions)}.",
                )
            turns = parsed(fields[key]) if self.has_turns else None
            turns = turns if isinstance(turns, list) and turns else [fields[key]]
            if not all(isinstance(turn, str) and turn.strip() for turn in turns):
                raise BadRow("has an empty question", f"or not a text: {reprlib.repr(turns)}.")
            if self.has_turns and len(turns) == 1:
                raise BadRow("has one turn", "and the benchmark has two. Give them as a list.")
            category = category_of(fields.get(self.category, fields.get("category")))
            prompt = self.wording(turns[0], fields)
            return Row(prompt, place, [], [], None, category, tuple(turns[1:]))

        columns = (*questions, self.category, "category", *self.others)
        return Layout(row_of, questions, columns, self.longest_row)


_TRAIN = ("data/train-*",)
BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", ("main/test-*",), ("question",), _maths),
    "math500": Benchmark("HuggingFaceH4/MATH-500", ("test.*",), ("problem",), _maths, "subject"),
    "aime24": Benchmark("HuggingFaceH4/aime_2024", _TRAIN, ("problem",), _maths),
    "aime25": Benchmark("MathArena/aime_2025", _TRAIN, ("problem", "question"), _maths),
    "humaneval": Benchmark(
        "openai/openai_humaneval", ("openai_humaneval/test-*",), (), _completion
    ),
    "mbpp": Benchmark("google-research-datasets/mbpp", ("sanitized/test-*",), ("prompt", "text")),
    "livecodebench": Benchmark(
        "livecodebench/code_generation_lite",
        ("test.jsonl", "test[2-6].jsonl"),
        ("question_content",),
        _contest,
        "difficulty",
        ("starter_code",),
        longest_row=2**30,  # A row carries its hidden tests, as a pickle that stays an unread text.
    ),
    "swe-bench": Benchmark(
        "princeton-nlp/SWE-bench_Lite", ("data/test-*",), ("problem_statement",), _issue, "repo"
    ),
    "mt-bench": Benchmark(
        "HuggingFaceH4/mt_bench_prompts", ("raw/question.jsonl",), ("turns",), has_turns=True
    ),
    "alpaca": Benchmark(
        "tatsu-lab/alpaca", _TRAIN, ("instruction",), _instruction, others=("input",)
    ),
    "longbench-v2": Benchmark(
        "THUDM/LongBench-v2",
        ("data.json",),
        ("question",),
        _multiple_choice,
        "domain",
        ("context", *_CHOICES),
    ),
}
_ALIASES = {"aime": "aime25", "aime2024": "aime24", "aime2025": "aime25", "lcb": "livecodebench"}


def known_name(name: str) -> str | None:
    """Return a benchmark's canonical name, ignoring case and hyphens. None if it is unknown."""
    names = {known.replace("-", ""): known for known in BENCHMARKS} | _ALIASES
    return names.get(re.sub(r"[-_ ]", "", name.lower()))


def parse_benchmark(text: str) -> tuple[str, str | None]:
    """Parse `NAME` or `NAME=SOURCE`."""
    given, has_source, source = text.partition("=")
    if (name := known_name(given)) is None:
        hint = suggestion(given.lower(), BENCHMARKS)
        raise SpecjaxError(
            f"Unknown benchmark {reprlib.repr(given)}. {hint} A local copy is NAME=PATH, and "
            "other files go under --prompts."
        )
    return name, source if has_source else None


def read_benchmark(name: str, source: str | None, tally: Tally | None = None) -> Iterator[Row]:
    """Like `read_prompts`. Without a `source`, it downloads the benchmark's files."""
    benchmark = BENCHMARKS[name]
    rows = read_files(_files(benchmark, source), tally, benchmark.layout())
    return at_least_one(rows, name if source is None else source, tally)


def _files(benchmark: Benchmark, source: str | None) -> list[Path]:
    if source is None:
        try:
            return hub.download_matching(benchmark.repository, list(benchmark.files))
        except SpecjaxError as error:
            raise SpecjaxError(f"{error} A benchmark's local copy is NAME=PATH.") from None
    # A copy of the whole repository holds other splits too.
    folder = Path(os.path.expanduser(source))
    patterns = benchmark.files if source and os.path.isdir(folder) else ()
    return sorted(path for each in patterns for path in folder.glob(each)) or data_files(source)


def _text(fields: Mapping[str, Any], key: str, default: str | None = None) -> str:
    value = fields.get(key, default)
    if not isinstance(value, str):
        raise BadRow(f"has no {key}", f"or not as a text: {reprlib.repr(value)}.")
    return value
