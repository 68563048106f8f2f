"""What `drafter="auto"` means for a target."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from specjax.checkpoints.files import Checkpoint
from specjax.drafters.checkpoint import BUILT_IN, DrafterFiles
from specjax.drafters.sibling.files import same_tokenizer
from specjax.drafters.sidecars import RECORD, read_origin
from specjax.drafters.stepwise.mtp import declares_head
from specjax.errors import SpecjaxError
from specjax.machine import shown
from specjax.targets import DecoderConfig

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).parents[1] / "shipped"
_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct".format
_LLAMA = "meta-llama/Llama-{}-Instruct".format
_SHIPPED_FOR = {_SMOL("135M"): "smollm2-135m-instruct"}
# The best drafter that is known for each target, by its hub id.
PUBLISHED = {
    **{f"Qwen/Qwen3-{size}": f"z-lab/Qwen3-{size}-DFlash-b16" for size in ("4B", "8B")},
    **{
        f"Qwen/Qwen{model}": f"z-lab/Qwen{model}-DFlash"
        for model in ("3.5-4B", "3.5-9B", "3.5-27B", "3.5-35B-A3B", "3.5-397B-A17B")
    },
    **{
        f"inclusionAI/Ling-3.0-{size}": f"inclusionAI/Ling-3.0-{size}-UBTree"
        for size in ("tiny", "flash")
    },
    **{
        f"google/gemma-4-{size}-it": f"google/gemma-4-{size}-it-assistant"
        for size in ("E2B", "E4B", "26B-A4B", "31B")
    },
    # Siblings, where one has at most a sixth of the target's weights.
    _SMOL("1.7B"): _SMOL("135M"),
    **{f"Qwen/Qwen3-{size}": "Qwen/Qwen3-0.6B" for size in ("14B", "32B")},
    **{f"Qwen/Qwen2.5-{n}B-Instruct": "Qwen/Qwen2.5-0.5B-Instruct" for n in (7, 14, 32, 72)},
    **{_LLAMA(size): _LLAMA("3.2-1B") for size in ("3.1-8B", "3.3-70B")},
}
# A known model's family, layers and hidden size, by which its copies and fine-tunes are recognised.
SHAPES = {
    ("llama", 30, 576): _SMOL("135M"),
    ("llama", 24, 2048): _SMOL("1.7B"),
    ("llama", 32, 4096): _LLAMA("3.1-8B"),
    ("llama", 80, 8192): _LLAMA("3.3-70B"),
    ("qwen2", 28, 3584): "Qwen/Qwen2.5-7B-Instruct",
    ("qwen2", 48, 5120): "Qwen/Qwen2.5-14B-Instruct",
    ("qwen2", 64, 5120): "Qwen/Qwen2.5-32B-Instruct",
    ("qwen2", 80, 8192): "Qwen/Qwen2.5-72B-Instruct",
    ("qwen3", 36, 2560): "Qwen/Qwen3-4B",
    ("qwen3", 36, 4096): "Qwen/Qwen3-8B",
    ("qwen3", 40, 5120): "Qwen/Qwen3-14B",
    ("qwen3", 64, 5120): "Qwen/Qwen3-32B",
    ("qwen3_5", 32, 2560): "Qwen/Qwen3.5-4B",
    ("qwen3_5", 32, 4096): "Qwen/Qwen3.5-9B",
    ("qwen3_5", 64, 5120): "Qwen/Qwen3.5-27B",
    ("qwen3_5_moe", 40, 2048): "Qwen/Qwen3.5-35B-A3B",
    ("qwen3_5_moe", 60, 4096): "Qwen/Qwen3.5-397B-A17B",
    ("gemma4", 35, 1536): "google/gemma-4-E2B-it",
    ("gemma4", 42, 2560): "google/gemma-4-E4B-it",
    ("gemma4", 30, 2816): "google/gemma-4-26B-A4B-it",
    ("gemma4", 60, 5376): "google/gemma-4-31B-it",
}


class Choice(NamedTuple):
    """A drafter's files, or None for lookup alone, and the reason for them."""

    files: Any
    sentence: str


def known_drafter(
    target: DecoderConfig, own: Checkpoint | None, open_: Callable[[Any], Any]
) -> Choice | None:
    """The head in the target's checkpoint, or else the known drafter of the model that it is.

    None leaves the choice to `shipped_drafter`, which needs the weights.
    """
    if own is None:
        return None
    for name, reason in choices(target, own):
        try:
            if name != BUILT_IN:
                announce_download(name)
            files = open_(name)
        except SpecjaxError as error:
            logger.warning("Going on without the drafter %s, and so more slowly. %s", name, error)
        else:
            return Choice(files, f"The drafter is {name}, because {reason}.")
    return None


def shipped_drafter(target: DecoderConfig, fingerprint: str, own: Checkpoint | None) -> Choice:
    """The package's drafter for this target's weights, or for the model that it was tuned from."""
    for folder in sorted(record.parent for record in SHIPPED.glob(f"*/{RECORD}")):
        origin, reason = read_origin(Checkpoint(folder)), None
        if origin and origin.fingerprint == fingerprint:
            reason = "it was trained for these weights"
        elif own and _SHIPPED_FOR.get(model := _shaped_like(target, own)) == folder.name:
            reason = _kinship(own, model)
        if reason:
            with contextlib.suppress(SpecjaxError):  # A model may have been pruned or extended.
                said = f"The drafter is the package's own with lookup, because {reason}."
                return Choice(DrafterFiles(folder, target), said)
    return Choice(None, "The drafter is lookup, because no other is at hand for this model.")


def choices(target: DecoderConfig, own: Checkpoint) -> Iterator[tuple[str, str]]:
    """Drafters with the reasons for them, best first."""
    if declares_head(own):
        yield BUILT_IN, "the target's checkpoint holds that head"
    name = ((own.base or own).repository or own.name).lower()
    named = (model for model in PUBLISHED if model.lower() == name)
    if model := next(named, None):
        yield PUBLISHED[model], "that is the best one known for this model"
    elif (model := _shaped_like(target, own)) in PUBLISHED and (reason := _kinship(own, model)):
        yield PUBLISHED[model], reason


def _shaped_like(target: DecoderConfig, own: Checkpoint) -> str:
    family = str(own.config.get("model_type")).removesuffix("_text")
    return SHAPES.get((family, len(target.layers), target.hidden_size), "")


def _kinship(own: Checkpoint, model: str) -> str | None:
    """Why a target of a known model's shapes is taken for a copy or a fine-tune of it, if it is."""
    try:
        if same_tokenizer(own, Checkpoint(model)):
            return f"the target has the shapes and the tokenizer of {model}"
    except SpecjaxError as error:
        logger.warning("The target looks like %s, which cannot be checked. %s", model, error)
    return None


def announce_download(name: str) -> None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    checkpoint, weights = Checkpoint(name), "model.safetensors"
    if checkpoint.revision and not any(checkpoint.folder.glob("*.safetensors")):
        size = None
        with contextlib.suppress(Exception):  # The download itself will say what is wrong.
            size = get_hf_file_metadata(hf_hub_url(name, weights)).size
        logger.warning(
            "auto downloads the drafter %s%s. The drafter lookup needs no download.",
            *(name, f", of {shown(size)}" if size else ""),
        )
