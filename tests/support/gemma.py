"""Tiny Gemma 4 checkpoints, written by transformers."""

import copy

import pytest

from tests.support.checkpoints import write_tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

WINDOW = 8
SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = {
    "vocab_size": 264,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "eos_token_id": None,
    "pad_token_id": None,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "rope_theta": 300.0, "partial_rotary_factor": 0.25},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MODELS = {
    "dense": {**KEYS_AS_VALUES, "layer_types": [SLIDING, FULL], "attention_bias": True},
    "moe": {
        **KEYS_AS_VALUES,
        "layer_types": [SLIDING, FULL],
        **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2},
        **{"moe_intermediate_size": 24, "final_logit_softcapping": 30.0},
    },
    "edge": {
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
        **{"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 264},
    },
}


def text_settings(*changes):
    settings = copy.deepcopy(SIZES)
    for change in changes:
        settings |= copy.deepcopy(change)
    return settings | {"num_hidden_layers": len(settings["layer_types"])}


def randomise(model):
    """Every norm and scale is far from its initial value."""
    torch.manual_seed(0)
    for key, weight in model.state_dict().items():
        if weight.is_floating_point():
            mean = 0.3 if "q_norm" in key else 0.7 * (weight.ndim == 1)  # Scores have no scale.
            weight.copy_(0.15 * torch.randn_like(weight) + mean)
    return model.eval()


def write_assistant(folder, target, **changes):
    """For the target of that name. The edge model's has a clustered head."""
    own = {"hidden_size": 24, "num_attention_heads": 2, "vocab_size_per_layer_input": 0}
    text = text_settings(
        {"layer_types": [SLIDING, FULL]}, own, {} if target == "edge" else KEYS_AS_VALUES
    )
    clusters = {"num_centroids": 24, "centroid_intermediate_top_k": 5}
    config = transformers.Gemma4AssistantConfig(
        text_config=text | {"model_type": "gemma4_text"},
        backbone_hidden_size=SIZES["hidden_size"],
        **{"use_ordered_embeddings": target == "edge", **clusters, **changes},
    )
    model = randomise(transformers.Gemma4AssistantForCausalLM(config))
    if model.masked_embedding is not None:
        model.masked_embedding.token_ordering.copy_(torch.randperm(SIZES["vocab_size"]))
    model.save_pretrained(folder)
    return model


def write_gemma(folder, name):
    """A text-only export."""
    config = transformers.Gemma4TextConfig(**text_settings(MODELS[name]))
    model = randomise(transformers.Gemma4ForCausalLM(config))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@torch.no_grad()
def follow(target, assistant, text, drafts):
    """transformers' logits and hidden states after the text's last token and after each draft.

    Its assistant gets the committed keys alone, and one call a step. Unscored tokens get -inf.
    """
    seen = target.model(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
    shared = dict(seen.shared_kv_states)
    shared[SLIDING] = tuple(rows[:, :, -WINDOW:] for rows in shared[SLIDING])
    hidden, logits, states = seen.last_hidden_state[:, -1:], [], []
    for token in (text[-1], *drafts):
        inputs = torch.cat([target.model.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
        position = torch.tensor([[len(text) - 1]])
        out = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        hidden, scores = out.last_hidden_state, out.logits[0, 0]
        if assistant.masked_embedding is not None:
            scores[scores == scores.min()] = -torch.inf
        logits.append(scores)
        states.append(hidden[0, 0])
    return torch.stack(logits).numpy(), torch.stack(states).numpy()
