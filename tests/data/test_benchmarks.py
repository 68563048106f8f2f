"""Each benchmark from a mock of its repository: the real paths and columns, with made-up rows."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from specjax import SpecjaxError
from specjax.data import Tally, decoding, read_prompts
from specjax.data.benchmarks import BENCHMARKS, parse_benchmark, read_benchmark
from specjax.evaluation.prompt_sets import choose, open_set

SHARD = "-00000-of-00001.parquet"
BOXED = "Q{0}?\nPlease reason step by step, and put your final answer within \\boxed{}."
CONTEST = (
    "You are an expert Python programmer. You will be given a question (problem specification) and "
    "will generate a correct Python program that matches the specification and passes all tests. "
    "You will NOT return anything except for the program\n\n### Question:\nQ\n\n### Format: {}:\n"
    "```python\n{}\n```\n\n### Answer: (use the provided format with backticks)"
)
PROBLEM = {"question_content": "Q", "platform": "atcoder", "private_test_cases": "eJx" * 999}
LONG = {"_id": "a", "domain": "Code", "length": "short", "question": "Q ", "answer": "B"}
# The repository, its wanted files, the others, and each row's prompt, category and later turns.
LAYOUTS = {
    "gsm8k": (
        "openai/gsm8k",
        {f"main/test{SHARD}": [{"question": "Q{0}?", "answer": "#### 1"}]},
        [f"main/train{SHARD}", f"socratic/test{SHARD}"],
        [(BOXED, "", ())],
    ),
    "math500": (
        "HuggingFaceH4/MATH-500",
        {"test.jsonl": [{"problem": "Q{0}?", "solution": "S", "subject": "Algebra", "level": 2}]},
        ["README.md"],
        [(BOXED, "Algebra", ())],
    ),
    "aime24": (
        "HuggingFaceH4/aime_2024",
        {f"data/train{SHARD}": [{"id": 60, "problem": "Q{0}?", "answer": "204", "year": "2024"}]},
        [],
        [(BOXED, "", ())],
    ),
    "aime25": (
        "MathArena/aime_2025",
        {f"data/train{SHARD}": [{"problem": "Q{0}?", "answer": 70, "problem_type": ["Algebra"]}]},
        [],
        [(BOXED, "", ())],
    ),
    "humaneval": (
        "openai/openai_humaneval",
        {f"openai_humaneval/test{SHARD}": [{"task_id": "0", "prompt": "def f():\n", "test": "t"}]},
        [],
        [
            (
                "Write a solution to the following problem and make sure that it passes the "
                "tests:\n```python\ndef f():\n\n```",
                *("", ()),
            )
        ],
    ),
    "mbpp": (
        "google-research-datasets/mbpp",
        {f"sanitized/test{SHARD}": [{"task_id": 11, "prompt": "Q", "test_list": ["assert f()"]}]},
        [f"full/test{SHARD}", f"sanitized/prompt{SHARD}", f"sanitized/train{SHARD}"],
        [("Q", "", ())],
    ),
    "livecodebench": (
        "livecodebench/code_generation_lite",
        {
            "test6.jsonl": [PROBLEM | {"starter_code": "class S:", "difficulty": "hard"}],
            "test.jsonl": [PROBLEM | {"starter_code": "", "difficulty": "easy"}],
        },
        ["code_generation_lite.py", "test7.jsonl"],
        [
            (
                CONTEST.format("Write your code in the following format", "# YOUR CODE HERE"),
                "easy",
                (),
            ),
            (CONTEST.format("Use the following code structure", "class S:"), "hard", ()),
        ],
    ),
    "swe-bench": (
        "princeton-nlp/SWE-bench_Lite",
        {f"data/test{SHARD}": [{"repo": "a/b", "patch": "p", "problem_statement": "Q"}]},
        [f"data/dev{SHARD}"],
        [("Problem Statement:\nQ\nPlease fix the issue described above.", "a/b", ())],
    ),
    "mt-bench": (
        "HuggingFaceH4/mt_bench_prompts",
        {"raw/question.jsonl": [{"prompt_id": 1, "category": "math", "prompt": ["Q", "More"]}]},
        [f"data/train{SHARD}"],
        [("Q", "math", ("More",))],
    ),
    "alpaca": (
        "tatsu-lab/alpaca",
        {
            "data/train-00000-of-00001-a09b74b3ef9c3b56.parquet": [
                {"instruction": "Q", "input": given, "output": "A", "text": "Below is"}
                for given in ("", "I")
            ]
        },
        [],
        [("Q", "", ()), ("Q\n\nInput:\nI", "", ())],
    ),
    "longbench-v2": (
        "THUDM/LongBench-v2",
        {"data.json": [LONG | {f"choice_{x}": x.lower() for x in "ABCD"} | {"context": "\nC\n"}]},
        [],
        [
            (
                "Please read the following text and answer the question below.\n\n<text>\nC\n"
                "</text>\n\nWhat is the correct answer to this question: Q\nChoices:\n(A) a\n(B) b"
                '\n(C) c\n(D) d\n\nFormat your response as follows: "The correct answer is (insert '
                'answer here)".',
                *("Code", ()),
            )
        ],
    ),
}


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        is_array = path.suffix == ".json"
        path.write_text(
            json.dumps(rows, indent=4) if is_array else "\n".join(map(json.dumps, rows))
        )
    return str(path)


def read(name, source, tally=None):
    return [(r.prompt, r.category, r.follow_ups) for r in read_benchmark(name, source, tally)]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_the_hub_a_copy_and_a_file_give_the_papers_prompts(name, hub, tmp_path, monkeypatch):
    hub.repository, files, others, expected = LAYOUTS[name]
    hub.files = [*files, *others]
    paths = [save(tmp_path / "cache" / file, rows) for file, rows in files.items()]
    if name == "livecodebench":  # Its rows are past the usual limit.
        monkeypatch.setattr(decoding, "LONGEST_ROW", 1000)
        monkeypatch.setattr("specjax.data.json_files._CHUNK", 100)
    assert read(name, None) == expected
    assert hub.fetched == sorted(files)
    for other in others:
        save(tmp_path / "cache" / other, [{"prompt": "of another split"}])
    assert read(name, str(tmp_path / "cache")) == expected
    assert read(name, paths[-1])[0] == expected[0]


def test_other_copies_are_read_too(write):
    fastchat = write('{"question_id": 81, "category": "writing", "turns": ["Q", "More"]}')
    table = write("Turns;Category\r\n\"['Q', 'More']\";writing\r\n", "mt.csv")
    for path in (fastchat, table):
        assert read("mt-bench", str(path)) == [("Q", "writing", ("More",))]
        assert [(r.prompt, r.category, r.follow_ups) for r in read_prompts(path)] == [
            ("Q", "writing", ())
        ]
    own = write('{"prompt": "Q{0}?", "category": "Algebra"}\n"Q{0}?"')
    assert read("math500", str(own)) == [(BOXED, "Algebra", ()), (BOXED, "", ())]
    issues = write("repo,problem_statement\ncafe\u0301,Q\n", "swe.csv")
    assert read("swe-bench", str(issues)) == [(LAYOUTS["swe-bench"][3][0][0], "caf\xe9", ())]


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("gsm8k", {"problem": "Q"}, "has no question.*question, prompt"),
        ("gsm8k", {"question": 3}, "not a text"),
        ("mt-bench", {"prompt": "Q"}, "has one turn"),
        ("mt-bench", {"turns": ["Q", " "]}, "empty question"),
        ("longbench-v2", LONG, "has no choice_a"),
    ],
)
def test_a_file_of_another_benchmark_is_refused(write, name, row, cause):
    with pytest.raises(SpecjaxError, match=f"(?s)No row of.*line 1.*{cause}"):
        read(name, str(write(json.dumps(row))), Tally())


def test_a_hub_that_fails_or_has_changed_names_the_remedy(hub):
    with pytest.raises(SpecjaxError, match=r"openai/gsm8k is needed.*404.*NAME=PATH"):
        read("gsm8k", None)
    hub.repository, hub.files = "openai/gsm8k", ["gsm8k.py"]
    with pytest.raises(SpecjaxError, match=r"has no main/test-\*.*NAME=PATH"):
        read("gsm8k", None)


def test_names_are_spelled_as_the_papers_do():
    names = "GSM8K", "MATH-500", "AIME", "AIME 2024", "MT_Bench", "LongBench-v2=a=b"
    assert [name for name, _ in map(parse_benchmark, names)] == [
        *("gsm8k", "math500", "aime25", "aime24", "mt-bench", "longbench-v2")
    ]
    assert parse_benchmark(names[-1])[1] == "a=b"
    with pytest.raises(SpecjaxError, match="Did you mean gsm8k"):
        parse_benchmark("gms8k")


def test_a_shuffle_takes_the_papers_subset(plain, write):
    path = str(write("\n".join(f"[{token}]" for token in range(50))))
    chosen = choose(plain, path, open_set(path), {}, 5, shuffle=True)
    assert [ids[0] for _, ids in chosen] == np.random.default_rng(0).permutation(50)[:5].tolist()
