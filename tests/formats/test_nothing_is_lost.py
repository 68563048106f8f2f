"""No command replaces a file of the user's or papers over damage, and the cache has a limit."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from specjax import SpecjaxError, cache
from specjax.cli import main
from specjax.training import train
from specjax.training.dataset.store import TokenTable
from specjax.training.recipe import check_recipe
from tests.formats.test_version_1 import EVAL, STORED
from tests.support.thorough import THOROUGH

pytestmark = pytest.mark.usefixtures("stored")
RECIPE = tomllib.loads((STORED / "recipe.toml").read_text())
STORE = Path("store/ea1701c1bbb2cc01be93")


def files(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_finished_run_keeps_its_weights_and_an_edited_card():
    for name in ("README.md", "config.json"):
        with Path("finished", name).open("a") as file:
            file.write("\n\n")
    before = files("finished")
    result = train(**RECIPE | {"out": "finished", "nodes": 3})
    assert (result["nodes"], result["steps"], result["finished"]) == (3, 8, True)
    changed = {path.name for path, content in before.items() if path.read_bytes() != content}
    assert changed == {"run.json", "training.json"}

    Path("finished/training.json").unlink()
    with pytest.raises(SpecjaxError, match=r"finished weights, but lacks training\.json"):
        train(**RECIPE, out="finished")
    assert (
        files("finished").items()
        >= {p: c for p, c in before.items() if p.name not in changed}.items()
    )


@THOROUGH
def test_a_run_that_trains_again_is_not_finished_until_it_is():
    def interrupt(stage, share, note):
        return note.startswith("step 3,") and signal.raise_signal(2)

    Path("finished/model.safetensors").unlink()
    with pytest.raises(KeyboardInterrupt):
        train(**RECIPE | {"eval_every": 2}, out="finished", progress=interrupt)
    for name in ("run.json", "training.json"):
        assert not json.loads(Path("finished", name).read_text())["finished"]
    assert train(**RECIPE, out="finished")["steps"] == 8


@pytest.mark.parametrize("padded", [False, True], ids=["cut", "padded with zeros"])
def test_a_store_that_lost_tokens_is_refused(padded):
    whole = (path := STORE / "answers.tokens").read_bytes()
    path.write_bytes(whole[:400].ljust(len(whole) * padded, b"\0"))
    with pytest.raises(SpecjaxError, match=r"answers\.tokens is cut"):
        train(**RECIPE, out="new")


def test_a_table_is_never_padded():
    (STORE / "answers.tokens").write_bytes(b"")
    with pytest.raises(SpecjaxError, match="is cut"):
        TokenTable(STORE / "answers").append([TokenTable(STORE / "examples")[0]])


def test_answers_that_an_index_lost_get_new_features():
    (index := STORE / "answers.index").write_bytes(index.read_bytes()[:16])
    whole = (features := STORE / "features-0-1.vectors").read_bytes()
    features.write_bytes(whole[:20_000].ljust(len(whole), b"\xff"))
    assert train(**RECIPE, out="new")["skipped_passes"] == 0


@pytest.mark.parametrize(
    ("prompts", "out", "cause"),
    [
        ("report.csv", ".", "would replace report.csv"),
        ("prompts.jsonl", ".", "report.csv is not from an earlier evaluation"),
        ("prompts.jsonl", "notes", "report.md is not from an earlier evaluation"),
        ("prompts.jsonl", "plots", "speed.svg is not from an earlier evaluation"),
        ("data", "data/results", "lies in the data folder"),
    ],
)
def test_an_evaluation_replaces_no_other_file_and_never_reads_its_own(prompts, out, cause, capsys):
    for name in ("report.csv", "notes/report.md", "plots/speed.svg", "data/p.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("prompt\nMine")
    before, arguments = files(), [prompts if word == "prompts.jsonl" else word for word in EVAL]
    assert main([*arguments, "--out", out]) == 2
    assert cause in capsys.readouterr().err and files() == before


def test_a_tree_replaces_only_another_tree(capsys):
    draft = [
        "draft",
        "hi",
        "--target",
        "target",
        "--drafter",
        "finished",
        "--nodes",
        "7",
        "--dtype",
        "float32",
        "--svg",
    ]
    assert main([*draft, "evaluation/speed.svg"]) == 2
    assert "not a tree that specjax drew" in capsys.readouterr().err
    assert main([*draft, "tree.svg"]) == main([*draft, "tree.svg"]) == 0


@pytest.fixture
def in_cache(monkeypatch):
    """Training's settings, with the stores in a cache that also holds a file of the user's."""
    from pallas_kernels import default_implementation

    default_implementation()  # The kernels come from the usual cache.
    monkeypatch.setenv("SPECJAX_CACHE", ".")
    Path("store/mine.vectors").write_text("Mine")
    yield {name: value for name, value in RECIPE.items() if name != "store"}
    assert Path("store/mine.vectors").exists()


def test_older_features_make_room_and_answers_stay(in_cache, monkeypatch):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0.0001")
    assert train(**in_cache | {"max_new_tokens": 11}, out="new")["settings"]["feature_cache"]
    (kept,) = Path("store").glob("*/*.vectors")
    assert kept.parent != STORE and len(TokenTable(STORE / "answers")) == 11


def test_features_past_the_limit_are_kept_only_on_request_and_only_for_the_run(
    in_cache, monkeypatch
):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "0.00001")
    assert not train(**in_cache, out="default")["settings"]["feature_cache"]
    seen = []
    train(
        **in_cache, out="asked", feature_cache=True, progress=lambda *_: seen.append(cache.trim())
    )
    assert seen and not list(Path("store").glob("*/*.vectors"))


def test_the_cache_is_listed_and_cleared(in_cache, capsys):
    def sizes(*flags):
        assert main(["cache", "--json", *flags]) == 0
        found = json.loads(capsys.readouterr().out)
        return found["features"], found["answers"] > 0

    whole = (STORE / "features-0-1.vectors").stat().st_size, True
    with cache.in_use(STORE):
        assert sizes() == sizes("--clear") == whole
    assert sizes("--clear") == (0, True)
    assert sizes("--clear", "--answers") == (0, False)


def test_a_store_is_never_temporary(in_cache, monkeypatch):
    monkeypatch.setenv("SPECJAX_CACHE", "recipe.toml")
    with pytest.raises(SpecjaxError, match=r"Answers cannot be kept in .* --store"):
        train(**in_cache, out="new")


def test_training_takes_the_default_target():
    assert check_recipe({"data": "a", "out": "b"}).target == "HuggingFaceTB/SmolLM2-135M-Instruct"


FULL_DISK = """
import resource, sys
from specjax.cli import main
from specjax.training.outputs.checkpoints import Checkpoints

def save(*arguments, save=Checkpoints.save):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), -1))
    save(*arguments)

Checkpoints.save = save
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
@pytest.mark.parametrize(
    "command",
    [
        "0 generate hi --target target --drafter none --max-new-tokens 2",
        "2000 train recipe.toml --out interrupted",
    ],
)
@pytest.mark.cases(1)
def test_a_full_disk_ends_in_one_line(command):
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-c", FULL_DISK, *command.split()]
        run = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert run.returncode == 2 and "Traceback" not in run.stderr, run.stderr
    assert run.stderr.splitlines()[-1].startswith("specjax: error: ")
