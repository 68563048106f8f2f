"""Tiny random checkpoints in the hub's layouts, written without any of specjax's code."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<|mask|>"]  # ids 256 to 259
END = 258
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% if think %}?{% endif %}{% endif %}"
)
TARGET = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "vocab_size": 264,  # four rows more than the tokenizer has
}
DRAFTER = {
    **TARGET,
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 2,
    "head_dim": 32,
    "rope_theta": 500.0,
    "max_position_embeddings": 32,
    "block_size": 8,
    "num_target_layers": 4,
    "dflash_config": {"mask_token_id": 259, "target_layer_ids": [2, 0, 3]},
}


def write_target(folder, **changes):
    config = {**TARGET, **changes}
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, hidden)
    _write(folder, config, shapes | _layers(config, "model."))
    write_json(folder / "generation_config.json", {"eos_token_id": []})
    write_tokenizer(folder)
    return folder


def write_drafter(folder, **changes):
    config = {**DRAFTER, **changes}
    hidden = config["hidden_size"]
    shapes = {"fc": (hidden, 3 * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    _write(folder, config, shapes | _layers(config, ""))
    return folder


def write_tokenizer(folder):
    """Token `i` below 256 is byte `i`."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", settings)


def write_json(path, values):
    path.write_text(json.dumps(values))


def edit_json(path, **changes):
    write_json(path, {**json.loads(path.read_text()), **changes})


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def _layers(config, prefix):
    hidden, width, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (size,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, hidden)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (width, hidden)),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.down_proj": (hidden, width),
    }
    count = config["num_hidden_layers"]
    return {f"{prefix}layers.{i}.{k}": shape for i in range(count) for k, shape in layer.items()}


def _write(folder, config, shapes):
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        values = 1 + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        gain = 8 if name == "model.embed_tokens" else 2 if name == "lm_head" else 1
        tensors[f"{name}.weight"] = (gain * values).astype(ml_dtypes.bfloat16)
    folder.mkdir(exist_ok=True, parents=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", config)
