import pytest

from specjax import SpecjaxError
from specjax.data import data_files, read_prompts
from tests.data.conftest import fill

CARD = [
    {
        "config_name": "main",
        "default": True,
        "data_files": [
            {"split": "train", "path": "main/train-*"},
            {"split": "test_sft", "path": ["main/test-*"]},
        ],
    },
    {"config_name": "hard", "data_files": "hard/**/*.jsonl"},
]
SHARDS = ["main/train-1.jsonl", "main/train-0.jsonl", "main/test-0.jsonl", "hard/a.jsonl"]

pytestmark = pytest.mark.usefixtures("hub")


def test_a_folder_is_read_in_order_and_says_what_it_skipped(tmp_path, caplog):
    data = ["a/z.JSONL", "b.json", "license_questions.jsonl"]
    others = [".git/a.json", "._b.json", "LICENSE.txt", "README.md", "a/state.json", "load.py"]
    fill(tmp_path, [*others, *data[::-1]])
    assert [row.prompt for row in read_prompts(tmp_path)] == data
    assert "._b.json, .git, LICENSE.txt, README.md, a/state.json, load.py" in caplog.text


def test_a_folder_without_data_is_refused(tmp_path):
    fill(tmp_path, ["a.xlsx"])
    with pytest.raises(SpecjaxError, match=r"no data files, only a\.xlsx"):
        data_files(tmp_path)


def test_a_folder_with_a_test_split_is_refused(tmp_path):
    fill(tmp_path, SHARDS)
    with pytest.raises(SpecjaxError, match="both train and test"):
        data_files(tmp_path)


def test_what_specjax_wrote_is_not_data(tmp_path):
    results = ["report.json", "report.csv", "measurements/replies-1.json"]
    run = ["run/run.json", "run/metrics.jsonl", "s/store.json", "s/examples.index"]
    fill(tmp_path, ["a.csv", *results, *run])
    assert data_files(tmp_path) == [tmp_path / "a.csv"]


@pytest.mark.parametrize(
    ("card", "files", "choice", "expected"),
    [
        (CARD, SHARDS, "", ["main/train-0.jsonl", "main/train-1.jsonl"]),
        (CARD, SHARDS, ":test_sft", ["main/test-0.jsonl"]),
        (CARD, SHARDS, "@v1:main:test_sft", ["main/test-0.jsonl"]),
        (CARD, SHARDS, ":hard", ["hard/a.jsonl"]),
        (None, ["set.py", "README.md", "dataset_infos.json", "all.json"], "", ["all.json"]),
        (None, ["data/train.jsonl", "data/test.jsonl"], "", ["data/train.jsonl"]),
        (None, ["a_train.jsonl", "a_dev.jsonl"], ":validation", ["a_dev.jsonl"]),
        (None, ["Train.CSV.json", "Test.json"], "", ["Train.CSV.json"]),
        (None, ["all.json", "test.json"], "", ["all.json"]),
        (
            None,
            ["data/sft-00000-of-00001.json", "a.json"],
            ":sft",
            ["data/sft-00000-of-00001.json"],
        ),
        ([{"data_dir": "./A", "data_files": "./*"}], ["A/b.json", "c.json"], "", ["A/b.json"]),
        (None, ["test.jsonl"], "", ["test.jsonl"]),
        (None, ["en/train/0.json", "fr/train/0.json"], ":fr", ["fr/train/0.json"]),
    ],
)
def test_a_hub_data_set_gives_the_files_of_one_split(hub, tmp_path, card, files, choice, expected):
    hub.card, hub.files = card, files
    assert [row.prompt for row in read_prompts("owner/set" + choice)] == expected
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == len(expected)
    assert hub.asked == [("owner/set", "v1" if "@" in choice else None)]


@pytest.mark.parametrize(
    ("card", "files", "name", "cause"),
    [
        (CARD, SHARDS, "owner/set:main:dev", "no split 'dev'.*train, test_sft"),
        (CARD, SHARDS, "owner/set:easy", "no config 'easy'.*main, hard"),
        (None, ["en/train.json", "fr/train.json"], "owner/set", "needs a config.*en, fr"),
        (None, ["set.py"], "owner/set", "script is never run"),
        (["main"], SHARDS, "owner/set", "lists its files wrongly"),
        ([{"data_files": "gone/*"}], SHARDS, "owner/set", "has no data files"),
        ([{"data_dir": "gone"}], SHARDS, "owner/set", "has no data files"),
        (None, [], "owner/other", "did not serve it .404"),
    ],
)
def test_a_wrong_hub_name_says_what_there_is(hub, card, files, name, cause):
    hub.card, hub.files = card, files
    with pytest.raises(SpecjaxError, match=cause):
        data_files(name)


@pytest.mark.parametrize("key", ["data_files", "data_dir"])
@pytest.mark.parametrize("path", ["{}", "file://{}", "main/../../mine"])
def test_a_card_cannot_name_files_outside_its_repository(hub, tmp_path, key, path):
    fill(tmp_path, ["mine/a.json"])
    hub.card, hub.files = [{key: path.format(tmp_path / "mine")}], SHARDS
    with pytest.raises(SpecjaxError, match="lists its files wrongly"):
        data_files("owner/set")
    assert not hub.fetched


@pytest.mark.parametrize("name", ["absent", "data/absent.JSONL", "./a/b", "here/absent", "", "a\0"])
def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, name):
    (tmp_path / "here").mkdir()
    with pytest.raises(SpecjaxError, match=r"no such file|not a path"):
        data_files(name)
    assert not hub.asked
