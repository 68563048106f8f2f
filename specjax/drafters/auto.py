"""What `drafter="auto"` means for a target."""

import contextlib
import logging
from pathlib import Path

from specjax.checkpoints.files import Checkpoint
from specjax.drafters.checkpoint import BUILT_IN, DrafterFiles, open_drafter
from specjax.drafters.sidecars import RECORD, read_origin
from specjax.drafters.stepwise.mtp import declares_head
from specjax.errors import SpecjaxError
from specjax.layers.sandwich import SandwichConfig
from specjax.targets import Decoder, DecoderConfig

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).parents[1] / "shipped"
# By the target's hub id. A fine-tuned model has the same shapes, so only the name can tell.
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
}


def known_drafter(target: DecoderConfig, own: Checkpoint | None) -> DrafterFiles | None:
    """The head in the target's checkpoint, or else the drafter that was published for it."""
    if own is None:
        return None
    names = [BUILT_IN] if declares_head(own) else []
    names += [drafter for name, drafter in PUBLISHED.items() if name.lower() == own.name.lower()]
    if not names and isinstance(target.layers[0], SandwichConfig):
        logger.info("auto knows Gemma 4's assistants by their targets' hub ids. Name yours.")
    for name in names:
        try:
            return open_drafter(name, target, own)
        except SpecjaxError as error:
            logger.warning("Going on without the drafter %s, and so more slowly. %s", name, error)
    return None


def shipped_drafter(target: Decoder) -> DrafterFiles | None:
    """The package's own drafter for this target, recognised by the target's weights."""
    for record in sorted(SHIPPED.glob(f"*/{RECORD}")):
        origin = read_origin(Checkpoint(record.parent))
        if origin and origin.fingerprint == target.fingerprint():
            with contextlib.suppress(SpecjaxError):  # A model may have been pruned or extended.
                return DrafterFiles(record.parent, target.config)
    return None
