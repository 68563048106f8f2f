"""What other tools find in an exported folder. No test here trains."""

import json
import shutil

import pytest
import yaml

from specjax.drafters.checkpoint import drafter_config
from specjax.settings import Settings
from specjax.targets import read_target_config
from specjax.training.outputs.card import model_card
from specjax.training.outputs.export import write_record
from specjax.training.outputs.portable import portable
from tests.formats.test_version_1 import STORED
from tests.support.checkpoints import DRAFTER, TARGET

RECORD = json.loads((STORED / "finished/training.json").read_text())
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 16}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}


def nested(**own):
    return {"dflash_config": DRAFTER["dflash_config"] | own}


def read(config):
    return drafter_config(Settings(config, "drafter"), read_target_config(Settings(TARGET, "")))


@pytest.mark.parametrize(
    ("changes", "causal", "window"),
    [
        ({}, False, None),
        (SLIDING, True, 16),
        (SLIDING | nested(causal=False), False, 16),
        (SLIDING | {"causal": False}, False, 16),
        (MIXED | {"is_causal": True}, True, 16),
        (MIXED, None, 16),
        (nested(use_swa=True, swa_window_size=5), False, 5),
        (SLIDING | {"sliding_rule": "window"}, None, 16),
        (SLIDING | nested(num_modes=2), None, 16),
        (nested(num_modes=2, use_swa=True, swa_window_size=5), None, 5),
    ],
)
def test_every_key_says_what_specjax_reads(changes, causal, window):
    written = portable(DRAFTER | changes)
    assert read(written) == read(DRAFTER | changes)
    assert written.get("is_causal") is written["dflash_config"].get("causal") is causal
    assert causal is None or set(read(written).causal) == {causal}
    slides = "sliding_attention" in written.get("layer_types", ())
    assert (slides and written["use_sliding_window"] and written["sliding_window"]) == (window or 0)
    assert portable(written) == written


def test_transformers_4_finds_the_base_of_the_rotation():
    config = {key: value for key, value in DRAFTER.items() if key != "rope_theta"}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 777.0}
    assert portable(config)["rope_theta"] == 777 and read(portable(config)) == read(config)


def test_only_plain_dflash_names_the_class_of_z_lab():
    repository, _, name = portable(DRAFTER)["auto_map"]["AutoModel"].partition("--")
    assert (repository.split("/")[0], name) == ("z-lab", "dflash.DFlashDraftModel")
    for changes in (nested(num_modes=2), {"ubtree_config": {"rank": 4}}):
        assert "auto_map" not in portable(DRAFTER | changes)
    head = {"architectures": ["Qwen3_5MTP"], "model_type": "qwen3_5_mtp", "hidden_size": 8}
    assert portable(head) == head


@pytest.mark.parametrize(
    ("target", "base"),
    [
        *((name, "Qwen/Qwen3-0.6B") for name in ("Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B@refs/pr/1")),
        *((name, None) for name in ("my-model", "/home/me", "../me", "~/me", "a/b/c", "a/b\nc: d")),
    ],
)
def test_only_a_hub_id_is_a_base_model(target, base):
    keys = yaml.safe_load(model_card(RECORD | {"target": target}).split("---\n")[1])
    assert keys.get("base_model") == base


def test_the_card_has_the_verdict_and_the_prompts_that_the_target_wrote():
    card = model_card(RECORD | {"data": [], "written_prompts": 1200, "verdict": "Use <this>."})
    assert "- Data: 1,200 prompts that the target wrote itself\n" in card
    assert "`Use <this>.`" in card
    assert "- Data: `a.csv`, 1 prompt " in model_card(
        RECORD | {"data": ["a.csv"], "written_prompts": 1}
    )


def test_an_earlier_releases_card_is_renewed_and_an_edited_one_is_kept(tmp_path):
    for name in ("README.md", "training.json"):
        shutil.copy(STORED / "finished" / name, tmp_path)
    card, record = tmp_path / "README.md", RECORD | {"target": "Qwen/Qwen3-4B"}
    write_record(tmp_path, record)
    line = "base_model: Qwen/Qwen3-4B\n"
    assert line in card.read_text()
    write_record(tmp_path, record | {"nodes": 99})
    assert "at 99 nodes" in card.read_text()
    card.write_text(edited := card.read_text().replace(line, ""))
    write_record(tmp_path, record)
    assert card.read_text() == edited
