"""`specjax cache`."""

import dataclasses
import json
import logging
from collections.abc import Sequence

from pallas_kernels import cache_folder
from specjax import cache
from specjax.cli.flags import Switch, parse
from specjax.cli.terminal import write
from specjax.errors import SpecjaxError
from specjax.machine import shown

logger = logging.getLogger(__name__)

_MEANINGS = {
    cache.FEATURES: "the target's features, for training",
    "programs": "compiled by XLA",
    "costs": "measured times of rounds",
    "tuning": "verdicts on the GPU's kernels",
    "kernels": "compiled for this CPU",
    cache.ANSWERS: "training's examples and the target's answers; never evicted",
}


@dataclasses.dataclass
class Flags:
    clear: Switch = False
    """Remove all but the answers. It is made again when it is needed."""
    answers: Switch = False
    """With --clear, remove the answers too, which the target would have to write again."""
    json: Switch = False
    """Print JSON, with sizes in bytes."""


def run(arguments: Sequence[str], summary: str) -> None:
    flags, _ = parse("cache", summary, arguments, Flags, {})
    if flags.answers and not flags.clear:
        raise SpecjaxError("--answers says what to remove. Add --clear.")
    limit = cache.limit()
    for entry in cache.entries() if flags.clear else []:
        if (flags.answers or entry.kind != cache.ANSWERS) and not cache.remove(entry):
            logger.warning("%s stays, as a run is using it.", entry.path)
    kept = cache.entries()
    sizes = {kind: sum(entry.size for entry in kept if entry.kind == kind) for kind in cache.KINDS}
    if flags.json:
        return write(json.dumps({"folder": str(cache_folder()), "limit": limit, **sizes}) + "\n")
    write(f"{cache_folder()}, with a limit of {shown(limit)} ({cache.LIMIT_VARIABLE})\n")
    for kind, size in sizes.items():
        write(f"  {kind:9}{shown(size):>9}  {_MEANINGS[kind]}\n")
