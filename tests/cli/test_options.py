"""One declaration of an option gives its check, its flag and its help."""

import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from specjax import SpecjaxError
from specjax.cli import draft, evaluate, flags, train
from specjax.drafters.options import Drafting
from specjax.serving.options import Options, check_options
from specjax.settings import describe, ranges
from specjax.training.recipe import Recipe, check_recipe


def given(groups, line):
    return flags.parse("test", "", line.split(), draft.Flags, groups)[1]


@pytest.mark.parametrize("declared", [Recipe, *evaluate.GROUPS.values()])
def test_every_option_has_a_help_and_refuses_nan(declared):
    assert [option.name for option in describe(declared)] == list(vars(declared()))
    for name, text, words in describe(declared):
        assert text.endswith(".") and words
        with pytest.raises(SpecjaxError, match=f"{name} must"):
            ranges(declared)[name].check(name, float("nan"))


def test_numpy_values_and_paths_become_plain():
    checked = check_options(
        {"top_k": np.int32(3), "top_p": np.float32(0.5), "eos_token_id": [np.int64(1)], "stop": "a"}
    )
    recipe = check_recipe({"data": [Path("a")], "out": Path("b"), "taps": np.arange(2)})
    found = (*checked.values(), recipe.data, recipe.out, recipe.taps, Drafting(np.int8(7)).nodes)
    assert repr(found) == "(3, 0.5, (1,), ('a',), ('a',), 'b', (0, 1), 7)"
    kwargs = check_options({"chat_template_kwargs": MappingProxyType({"a": 1})})
    assert repr(kwargs) == "{'chat_template_kwargs': {'a': 1}}"


@pytest.mark.parametrize("name", ["top_k", "top_p", "eos_token_id"])
@pytest.mark.parametrize("value", [True, np.True_, "1", 10**400], ids=lambda x: type(x).__name__)
def test_only_a_number_is_taken_for_one(name, value):
    with pytest.raises(SpecjaxError, match=f"{name} must be"):
        ranges(Options)[name].check(name, value)


def test_flags_are_flat_and_only_those_given_are_returned():
    assert given(train.GROUPS, "") == given(evaluate.GROUPS, "") == {}
    assert given(train.GROUPS, "--data a b --data c --taps 1 --taps 2 3 --no-remat --seed 0") == {
        "data": ["a", "b", "c"],
        "taps": (2, 3),
        "remat": False,
        "seed": 0,
    }
    assert given(evaluate.GROUPS, "--budgets 7 auto --also a --noise-aware off --eos-token-id") == {
        "budgets": [7, "auto"],
        "also": ["a"],
        "noise_aware": False,
        "eos_token_id": [],
    }


def test_trains_help_has_every_setting_with_the_main_ones_first(capsys):
    with pytest.raises(SystemExit):
        train.run(["--help"], "")
    text = capsys.readouterr().out
    assert all(flags.spelled(name) in text for name in ranges(Recipe))
    assert text.index("main options") < text.index("--steps") < text.index("file options")


def test_a_command_imports_orbax_only_to_train():
    code = "import sys, specjax.cli.train; sys.exit('orbax.checkpoint' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
