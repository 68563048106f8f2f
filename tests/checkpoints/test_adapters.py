"""Where an adapter's base and other files come from, and the adapters that are refused."""

import hashlib
import shutil

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from specjax import SpecjaxError
from specjax.checkpoints.files import Checkpoint
from specjax.evaluation import provenance
from specjax.serving.model import TargetFiles
from specjax.training.dataset.digests import target_digest
from tests.support.checkpoints import TEMPLATE, edit_json, write_json, write_target

QUERIES, PREFIX = "model.layers.0.self_attn.q_proj", "base_model.model."
LORA = {
    f"{QUERIES}.lora_A.weight": np.ones((2, 48), "f4"),
    f"{QUERIES}.lora_B.weight": np.ones((64, 2), "f4"),
}


@pytest.fixture
def base(tmp_path):
    return write_target(tmp_path / "base", num_hidden_layers=1)


def write_adapter(folder, base, tensors=LORA, **changes):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["q_proj"]}
    settings["base_model_name_or_path"] = str(base)
    write_json(folder / "adapter_config.json", settings | changes)
    save_file({PREFIX + k: v for k, v in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def assert_adapted(name, base):
    ours, theirs = (Checkpoint(n).tensors()[f"{QUERIES}.weight"].read() for n in (name, base))
    np.testing.assert_allclose(ours, theirs.astype("f4") + 3, atol=1e-6)


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_on_the_hub_takes_its_bases_revision(
    hub, base, tmp_path, monkeypatch, has_config
):
    folder = write_adapter(tmp_path / "adapter", "someone/model", revision="v2")
    if has_config:
        shutil.copy(base / "config.json", folder)
    hub.folders |= {"someone/lora@v1": folder, "someone/model@v2": base}
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert_adapted("someone/lora@v1", base)
        files = TargetFiles("someone/lora@v1")
        assert len(files.config.layers) == 1
        assert target_digest(files)


def test_the_base_may_be_beside_the_adapter_and_lack_its_multimodal_wrapper(base, tmp_path):
    wrapped = {k.replace("model.", "model.language_model."): v for k, v in LORA.items()}
    assert_adapted(write_adapter(tmp_path / "adapter", "../base", wrapped), base)


def test_a_model_with_an_adapter_in_its_folder_loads_alone_and_says_so(base, caplog):
    write_json(base / "adapter_config.json", {})
    assert Checkpoint(base).adapter is None
    assert "only the model is loaded" in caplog.text


def test_the_adapters_own_files_come_first(base, tmp_path):
    folder = write_adapter(tmp_path / "adapter", base)

    def template():
        return TargetFiles(folder).tokenizer()._backend.chat_template

    assert template() == TEMPLATE
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    assert template() == TEMPLATE
    (base / "chat_template.jinja").write_text("base")
    assert template() == "base"
    edit_json(folder / "tokenizer_config.json", chat_template="inline")
    assert template() == "inline"
    (folder / "chat_template.jinja").write_text("own")
    assert template() == "own"
    shutil.copy(base / "tokenizer.json", folder)
    assert TargetFiles(folder).tokenizer_folder == folder
    write_json(folder / "generation_config.json", {"eos_token_id": 7})
    assert list(TargetFiles(folder).stated_defaults.options.eos_token_id) == [7]


def test_stored_results_are_named_after_the_adapter_too(base, tmp_path):
    doubled = {name: 2 * tensor for name, tensor in LORA.items()}
    folders = [
        base,
        write_adapter(tmp_path / "a", base),
        write_adapter(tmp_path / "b", base, lora_alpha=5),
        write_adapter(tmp_path / "c", base, doubled),
    ]
    targets = [TargetFiles(folder) for folder in folders]
    assert len(set(map(target_digest, targets))) == 4
    assert len({str(provenance.of_module(t.plan("auto", kernels="xla")())) for t in targets}) == 4
    names = ["config", "generation_config", "tokenizer", "tokenizer_config"]
    paths = [base / "model.safetensors", *(base / f"{name}.json" for name in names)]
    parts = b"".join(hashlib.sha256(path.read_bytes()).digest() for path in paths)
    assert target_digest(targets[0]) == hashlib.sha256(parts).hexdigest()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 4}, r"lora_A.weight is \[2, 48\], not \[4, 48\]"),
        ({"lora_alpha": "3"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern holds a bad pattern"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"target_modules": ["v_proj"]}, "nothing .* uses .*q_proj.lora_A"),
        ({"layers_to_transform": [1]}, "nothing .* uses .*q_proj.lora_A"),
        ({"tensors": LORA | {"score.weight": np.ones(2, "f4")}}, "uses .*score.weight"),
        ({"tensors": {}}, "holds no tensors"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./absent"}, "does not exist.* set base_model_name_or_path"),
        ({"base_model_name_or_path": "a/b@absent"}, "base model cannot be opened. a/b@absent"),
        ({"base_model_name_or_path": "../adapter"}, "adapters do not stack"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(hub, base, tmp_path, changes, message):
    with pytest.raises(SpecjaxError, match=message):
        TargetFiles(write_adapter(tmp_path / "adapter", base, **changes)).plan("float32")


def test_a_head_cannot_gain_a_bias(base, tmp_path):
    shapes = {"A.weight": (2, 48), "B.weight": (264, 2), "B.bias": (264,)}
    tensors = {f"lm_head.lora_{name}": np.ones(shape, "f4") for name, shape in shapes.items()}
    folder = write_adapter(tmp_path / "a", base, tensors, target_modules="lm_head", lora_bias=True)
    with pytest.raises(SpecjaxError, match=r"lora_bias .* needs lm_head\.bias"):
        TargetFiles(folder).plan("float32")


def test_a_pickle_is_refused(base, tmp_path):
    folder = write_adapter(tmp_path / "adapter", base)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(SpecjaxError, match=r"adapter_model\.bin, a pickle"):
        Checkpoint(folder)
