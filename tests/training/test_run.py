"""Whole runs on a tiny target. They share their shapes, so that each program compiles once."""

import importlib
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file
from tensorboardX.proto.event_pb2 import Event

from specjax import SpecjaxError, core
from specjax.cli import main
from specjax.drafters import DFlash
from specjax.serving.model import TargetFiles
from specjax.training import train
from specjax.training.dataset.answers import Rollout
from specjax.training.dataset.corpus import Corpus
from specjax.training.dataset.digests import target_digest
from specjax.training.dataset.store import TokenRow, TokenTable
from specjax.training.job import TrainingJob
from specjax.training.outputs.folder import RunFolder
from specjax.training.recipe import check_recipe
from tests.support import slow
from tests.support.checkpoints import END, edit_json, edit_tensors, write_drafter, write_target
from tests.support.core import padded, prefilled
from tests.support.thorough import THOROUGH

SHAPES = {
    **{"dtype": "float32", "max_prompt_tokens": 40, "max_new_tokens": 24, "block_size": 8},
    **{"anchors": 12, "batch": 2, "accumulate": 2, "answer_batch": 4, "nodes": 7},
}
FRESH = {"mask_token_id": 250, "mlp_width": 128}


def write_prompts(path, count, **more):
    path.write_text(
        "".join(json.dumps({"prompt": f"{i} " * 3, **more}) + "\n" for i in range(count))
    )
    return path


@pytest.fixture(scope="module")
def settings(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    files = {"data": str(write_prompts(folder / "p.jsonl", 20)), "store": str(folder / "store")}
    return {"target": str(tiny_folder), **files, **SHAPES, **FRESH, "steps": 20, "eval_every": 10}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(**settings, out=out)
    return out


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [(line["step"], line["loss"]) for line in lines(folder) if "loss" in line]


def assert_same_run(folder, unbroken):
    assert weights(folder) == weights(unbroken)
    assert losses(folder) == losses(unbroken)


def flags(settings):
    return [
        "train",
        *(x for k, v in settings.items() for x in (f"--{k.replace('_', '-')}", str(v))),
    ]


def at_step(step, action):
    return lambda stage, share, note: note.startswith(f"step {step},") and action()


@THOROUGH
def test_eight_rows_are_learnt_by_heart(settings, plain, tmp_path):
    changes = {"data": write_prompts(tmp_path / "p.jsonl", 8), "steps": 300, "eval_every": 300}
    result = train(**settings | changes, out=tmp_path / "out", labels="soft")
    assert not result["held_out"] and "training prompts" in (tmp_path / "out/README.md").read_text()
    chain = plain.with_drafter(tmp_path / "out", width=1)
    replies = chain.generate_many([f"{i} " * 3 for i in range(8)], max_new_tokens=17)
    assert np.mean([count for reply in replies for count in reply.rounds]) > 6.5


def test_the_export_has_the_released_layout(unbroken, plain, tiny_folder, drafter_folder):
    import transformers

    tensors = load_file(unbroken / "model.safetensors")
    assert tensors.keys() == load_file(drafter_folder / "model.safetensors").keys()
    assert {tensor.dtype.name for tensor in tensors.values()} == {"bfloat16"}
    config = transformers.Qwen3Config.from_pretrained(unbroken).to_dict()
    assert (config["block_size"], config["dflash_config"]["mask_token_id"]) == (8, 250)
    assert config["architectures"] == ["DFlashDraftModel"] and config["num_target_layers"] == 4

    drafter, target = plain.with_drafter(unbroken, nodes=7).drafter, plain.target
    prompt, request = list(range(30)), (core.Sampler.create(), core.Stop.create(264, 5))
    state = prefilled(target, drafter, *request, *padded([prompt]), 128)
    found = jax.jit(DFlash.draft_logits)(
        drafter, state.draft, target, state.cache.length, jnp.array([7])
    )
    bits = Rollout(target, drafter.taps).features([TokenRow(np.array([*prompt, 7]), 1)], 1, 32)
    taps = np.asarray(bits).view(np.float32)[0, :30, :-48]
    table = {k: np.float64(v) for k, v in load_file(tiny_folder / "model.safetensors").items()}
    block = table["model.embed_tokens.weight"][[7] + [250] * 7]
    stored = json.loads((unbroken / "config.json").read_text())
    hidden = slow.dflash_hidden(tensors, stored, taps, block, [None] * 2, [False] * 2)
    np.testing.assert_allclose(found[0], hidden[1:] @ table["lm_head.weight"].T, atol=1e-3)


def test_metrics_and_card_hold_what_was_measured(unbroken):
    measured = [line for line in lines(unbroken) if "tokens_per_round" in line]
    assert [line["step"] for line in measured] == [10, 20]
    last = measured[-1]
    assert 1 + sum(last["acceptance_by_position"]) == pytest.approx(last["tokens_per_round"])
    card = (unbroken / "README.md").read_text()
    assert (
        f"{last['tokens_per_round']:.2f} tokens per round at 7 nodes, decoding 2 held-out" in card
    )
    assert "`p.jsonl`" in card and str(unbroken.parent) not in card
    assert (unbroken / "curves.png").read_bytes().startswith(b"\x89PNG")

    data, logged = next((unbroken / "tensorboard").iterdir()).read_bytes(), []
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged += [value.simple_value for value in event.summary.value if value.tag == "loss"]
    assert logged == pytest.approx([loss for _, loss in losses(unbroken)])
    assert len(logged) == 20 and logged[-1] < logged[0]


@pytest.mark.parametrize("temperature", [None, 0.9])
def test_stored_answers_are_the_targets_own(settings, plain, tmp_path, temperature):
    changes = {"steps": 4, "store": tmp_path / "store", "temperature": temperature}
    result = train(**settings | changes, out=tmp_path / "out")
    answers = TokenTable(next((tmp_path / "store").iterdir()) / "answers")
    assert len(answers) == result["examples"] == 16
    for index in (0, 5, 15):
        tokens, cut = answers[index]
        reply = plain.generate(tokens[:cut], max_new_tokens=24, temperature=temperature, seed=index)
        assert tokens[cut:].tolist() == reply.tokens


@THOROUGH
def test_features_computed_online_give_the_same_weights(settings, unbroken, tmp_path):
    train(**settings | {"store": tmp_path / "store"}, out=tmp_path / "out", feature_cache=False)
    assert not list((tmp_path / "store").rglob("*.vectors"))
    assert_same_run(tmp_path / "out", unbroken)
    train(**settings | {"store": tmp_path / "store"}, out=tmp_path / "late", feature_cache=True)
    assert_same_run(tmp_path / "late", unbroken)


def test_ctrl_c_while_answering_and_while_training(settings, unbroken, tmp_path, monkeypatch):
    out = tmp_path / "run [1] é"
    settings = settings | {"out": out, "store": out / "store"}
    assert main([*flags(settings), "--dry-run"]) == 0
    answered, answer = [], Rollout.answer
    monkeypatch.setattr(
        Rollout,
        "answer",
        lambda *arguments: (answered.append(row) or row for row in answer(*arguments)),
    )
    for progress in (lambda *_: signal.raise_signal(2), at_step(7, lambda: signal.raise_signal(2))):
        with pytest.raises(KeyboardInterrupt):
            train(**settings, progress=progress)
    assert lines(out)[-1]["step"] == 7
    steps = []
    train(**settings, progress=lambda stage, share, note: steps.append(note))
    assert steps[0].startswith("step 8,") and len(answered) == 18
    assert_same_run(out, unbroken)

    (out / "model.safetensors").unlink()
    train(**settings)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("kernels", ["", "xla"])
def test_features_cut_off_while_answering(settings, tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("SPECJAX_KERNELS", kernels)

    def cached(name, cut_at):
        job = TrainingJob(
            check_recipe(settings | {"out": tmp_path / "out", "store": tmp_path / name})
        )
        job.prepare()
        corpus = Corpus(job.store, job.engine.target, job.record.plan, job.options)
        corpus.fill(8, None, lambda share: None)
        (path,) = job.store.folder.glob("*.vectors")
        path.write_bytes(path.read_bytes()[:cut_at])
        corpus.fill(12, None, lambda share: None)
        return path.read_bytes()

    whole = cached("whole", None)
    assert cached("cut", len(whole) // 2) == whole


def test_a_full_disk(settings, unbroken, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    fill = at_step(7, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
    try:
        with pytest.raises(SpecjaxError, match="same command resumes"):
            train(**settings, out=tmp_path, save_every=4, progress=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    steps = []
    train(**settings, out=tmp_path, progress=lambda stage, share, note: steps.append(note))
    assert steps[0].startswith("step 5,")
    assert_same_run(tmp_path, unbroken)


KILLED_WHILE_SAVING = """
import os, pathlib, sys, threading, time
from specjax.cli import main

def kill():
    folder = pathlib.Path(sys.argv[-1], "checkpoints")
    while not ((folder / "4").exists() and list(folder.glob("8*tmp*/*"))):
        time.sleep(0.001)
    os.kill(os.getpid(), 9)

threading.Thread(target=kill, daemon=True).start()
main(sys.argv[1:])
"""


def test_kill_9_while_saving(settings, unbroken, tmp_path, capsys):
    arguments = flags(settings | {"save_every": 4, "out": tmp_path})
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *arguments], check=False)
    assert killed.returncode == -9
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    assert main([*arguments, "--json"]) == 0
    out, err = capsys.readouterr()
    assert "Resuming from step" in err and json.loads(out)["steps"] == 20
    assert err.index("Memory: about") < err.index("Disk: ") < err.index("Loading")
    assert_same_run(tmp_path, unbroken)


def test_no_other_run_is_overwritten(settings, unbroken, tmp_path):
    def snapshot():
        return {
            p: p.read_bytes() for f in (unbroken, tmp_path) for p in f.rglob("*") if p.is_file()
        }

    drafter, data = write_drafter(tmp_path / "drafter"), write_prompts(tmp_path / "p.jsonl", 21)
    os.mkfifo(tmp_path / "pipe")
    before = snapshot()
    for changes, message in (
        ({"out": unbroken, "steps": 30}, "steps was 20 and is 30"),
        ({"out": unbroken, "seed": 1}, "seed was 0 and is 1"),
        ({"out": unbroken, "data": data}, "data differs"),
        ({"out": drafter}, "is not a run of specjax's"),
        ({"out": data}, "is a file"),
        ({"out": tmp_path / "new", "data": tmp_path}, "lies in the data folder"),
        ({"out": tmp_path / "new", "data": tmp_path / "pipe"}, "is a pipe"),
    ):
        with pytest.raises(SpecjaxError, match=message):
            train(**settings | changes)
    assert train(**settings, out=unbroken)["steps"] == 20
    assert snapshot() == before
    with (
        RunFolder(tmp_path / "busy").claimed(),
        pytest.raises(SpecjaxError, match="Another process"),
    ):
        train(**settings, out=tmp_path / "busy")


def test_a_run_is_sized_for_the_vocabulary_that_init_has(settings, tmp_path, capsys):
    init = write_drafter(tmp_path / "init")
    (init / "draft_vocabulary.json").write_text(json.dumps({"format": 1, "token_ids": [1, 2, 3]}))
    kept = {name: settings[name] for name in settings.keys() - FRESH}
    kept |= {"init": init, "out": tmp_path / "out"}

    def needs(**changes):
        assert main([*flags(kept | changes), "--dry-run"]) == 0
        return next(line for line in capsys.readouterr().err.splitlines() if "Memory" in line)

    assert needs() == needs(draft_vocabulary=3) != needs(draft_vocabulary=0)


def test_drafters_are_ranked_on_prompts_that_no_stage_reaches(settings, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "train")
    given = {name: settings[name] for name in ("target", "data", "max_prompt_tokens")}
    last = importlib.import_module("rank_drafters").last_prompts(2, **given, max_new_tokens=8)
    for skip in (0, 7):
        job = TrainingJob(check_recipe(settings | {"out": tmp_path, "skip_examples": skip}))
        rows = [job.store.examples[index].tokens.tolist() for index in range(20 - skip)]
        assert rows[-2:] == last[::-1] and not any(row in last for row in rows[:-2])


def test_a_store_serves_only_its_own_inputs(settings, tmp_path):
    target, data = write_target(tmp_path / "target"), write_prompts(tmp_path / "p.jsonl", 20)
    base = settings | {
        "target": target,
        "data": data,
        "store": tmp_path / "s",
        "out": tmp_path / "o",
    }

    def stores(**changes):
        assert main([*flags(base | changes), "--dry-run"]) == 0
        return len(list((tmp_path / "s").iterdir()))

    assert stores() == stores(seed=3, steps=9, block_size=4) == 1
    assert stores(max_new_tokens=20) == 2
    assert stores(chat_template_kwargs='{"think": true}') == 3
    write_prompts(data, 19)
    assert stores() == 4
    edit_json(target / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    assert stores() == 5
    assert not (tmp_path / "o").exists()


def test_a_feature_that_is_not_finite_is_skipped(settings, unbroken, tmp_path, caplog):
    store = shutil.copytree(settings["store"], tmp_path / "store")
    for path in store.rglob("*.vectors"):
        with path.open("r+b") as file:
            file.write(np.float32("nan").tobytes())
    result = train(**settings | {"store": store}, out=tmp_path / "out")
    assert 0 < result["skipped_passes"] < 10 and "were skipped" in caplog.text
    tensors = load_file(tmp_path / "out/model.safetensors")
    assert all(np.isfinite(tensor).all() for tensor in tensors.values())

    for path in store.rglob("*.vectors"):
        path.write_bytes(b"\xff" * path.stat().st_size)
    with pytest.raises(SpecjaxError, match="finite"):
        train(**settings | {"store": store}, out=tmp_path / "hopeless")
    assert not (tmp_path / "hopeless/model.safetensors").exists()


def test_the_loss_mask_can_be_seen(settings, tmp_path, capsys):
    data = write_prompts(tmp_path / "p.jsonl", 1, response="o\x1bk")
    given = {k: v for k, v in settings.items() if k != "answer_batch"} | {"data": data}
    arguments = [*flags(given | {"out": tmp_path / "out"}), "--keep-answers", "--show-example", "0"]
    assert main([*arguments, "--json"]) == 0
    example = json.loads(capsys.readouterr().out)
    trained = np.compress(example["loss_mask"], example["tokens"])
    assert trained.tolist() == [*b"o\x1bk", END]
    assert main(arguments) == 0
    assert capsys.readouterr().out.endswith("Trained on: 4 tokens ---\no\\x1bk<|end|>\n")


def test_the_datas_own_answers_and_the_templates_mode(settings, plain, tmp_path, caplog):
    given = {k: v for k, v in settings.items() if k != "answer_batch"}
    data = write_prompts(tmp_path / "p.jsonl", 20, response="ab")
    changes = {"data": data, "keep_answers": True, "chat_template_kwargs": {"think": True}}
    result = train(**given | changes, out=tmp_path / "out")
    assert result["answer_tokens"] == 3 * result["examples"] and result["skipped_passes"] == 0
    assert '`{"think": true}`' in (tmp_path / "out/README.md").read_text()

    engine = plain.with_drafter(tmp_path / "out")
    caplog.clear()
    engine.encode("fault 30", chat_template_kwargs={"think": True})
    assert not caplog.text
    engine.encode("fault 30")
    assert "trained with chat_template_kwargs {'think': True}" in caplog.text


def test_warm_start_with_the_papers_recipe_and_a_draft_vocabulary(settings, plain, tmp_path):
    init = write_drafter(tmp_path / "init", auto_map={"AutoModel": "dflash.DFlashDraftModel"})
    # The norm after it hides this size, which a drafter for a target with large features has.
    edit_tensors(init, lambda tensors: tensors.update({"fc.weight": tensors["fc.weight"] / 256}))
    given = {k: v for k, v in settings.items() if k not in FRESH} | {"steps": 3, "block_size": 4}
    papers = {"optimizer": "adamw", "labels": "hard", "position_weights": "decay", "remat": True}
    out = tmp_path / "out"
    train(
        **given,
        **papers,
        precision="bfloat16",
        init=init,
        draft_vocabulary=50,
        learning_rate=4e-3,
        out=out,
    )
    before, after = (load_file(folder / "model.safetensors") for folder in (init, out))
    assert after.keys() == before.keys()
    for name in (name for name in after if after[name].ndim == 2):
        old, new = np.float32(before[name]), np.float32(after[name])
        assert 0.005 < np.linalg.norm(new - old) / np.linalg.norm(old) < 0.15
    assert [line["step"] for line in lines(out) if "tokens_per_round" in line] == [0, 3]
    assert json.loads((out / "config.json").read_text())["auto_map"]["AutoModel"][:6] == "z-lab/"

    tokens = json.loads((out / "draft_vocabulary.json").read_text())["token_ids"]
    whole = shutil.copytree(out, tmp_path / "whole", ignore=shutil.ignore_patterns("draft_voc*"))
    reduced, full = (plain.with_drafter(folder, nodes=7).drafter for folder in (out, whole))
    arguments = reduced.init_state(1, 8), plain.target, jnp.array([1]), jnp.array([9])
    logits = jax.jit(DFlash.draft_logits)(full, *arguments)[0][:, np.array(tokens)]
    cache = plain.target.init_cache(1, 8)._replace(length=arguments[2])
    tree = jax.jit(DFlash.propose)(reduced, *arguments[:2], cache, arguments[3])
    expected = [tuple(tokens[c] for c in path) for path in slow.best_first(logits, 7)]
    assert len(tokens) == 50 and tree.tokens[0, 0] == 9
    assert set(slow.paths_of(tree)) == set(expected)

    edit_json(out / "draft_vocabulary.json", token_ids=[264])
    with pytest.raises(SpecjaxError, match="ids from 0 to 263"):
        plain.with_drafter(out)


def test_a_recipe_gives_way_to_flags(settings, drafter_folder, tmp_path, capsys):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text("".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items()))
    arguments = ["train", str(recipe), "--out", str(tmp_path / "out"), "--dry-run"]
    assert main([*arguments, "--minutes", "2", "--no-feature-cache", "--anchors", "3"]) == 0
    plan = json.loads(capsys.readouterr().out)
    found = [plan[name] for name in ("steps", "minutes", "feature_cache", "anchors", "batch")]
    assert found == [None, 2, False, 3, 2]
    assert main([*arguments, "--init", str(drafter_folder)]) == 0
    assert "supersede the recipe's mlp_width" in capsys.readouterr().err
    recipe.write_text("format = 2")
    assert main(arguments) == 2 and "format 2" in capsys.readouterr().err


def test_files_that_others_add_to_the_hubs_cache_do_not_make_another_target(tiny_folder, tmp_path):
    files = TargetFiles(folder := shutil.copytree(tiny_folder, tmp_path / "snapshot"))
    files.checkpoint.revision, files.checkpoint.find = "commit", lambda name: folder / name
    before = target_digest(files)
    (folder / "merges.txt").write_text("a b")
    assert target_digest(files) == before != target_digest(TargetFiles(folder))


def test_a_later_stage_skips_the_examples_of_an_earlier_one(settings, tmp_path):
    def examples(**more):
        table = TrainingJob(check_recipe(settings | {"out": tmp_path / "o", **more})).store.examples
        return [table[index].tokens.tolist() for index in range(len(table))]

    every = examples()
    assert examples(skip_examples=7) == every[7:] and examples(skip_examples=0) == every
    with pytest.raises(SpecjaxError, match="skip_examples is 20, and the data has only 20"):
        examples(skip_examples=20)
