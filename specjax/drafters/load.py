"""From `load`'s arguments to a drafter. Everything is checked before any weight is read."""

import dataclasses
import logging
import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from pallas_kernels import Implementation, branches_are_cheap, row_cost
from specjax.checkpoints.files import Checkpoint
from specjax.core.interfaces import Drafter
from specjax.core.tree import MAX_NODES
from specjax.drafters import Lookup, Plain, Union
from specjax.drafters.auto import known_drafter, shipped_drafter
from specjax.drafters.base import Trained
from specjax.drafters.checkpoint import DrafterFiles
from specjax.drafters.options import Drafting
from specjax.drafters.own import check_own_drafter
from specjax.drafters.search import Search
from specjax.drafters.sidecars import Origin
from specjax.drafters.step_files import AnyFiles, StepFiles, open_drafter
from specjax.errors import SpecjaxError
from specjax.targets import Decoder, DecoderConfig

logger = logging.getLogger(__name__)

MAX_DRAFTERS = 8
# A trained drafter's node must be this many times likelier than its cost, because the time that
# it takes would otherwise go into rounds that emit more than one token.
_NODE_WORTH = 2.0
# A node is pruned if it is less likely than this share of the confidence. The confidence was
# chosen on training prompts that SmolLM2-135M-Instruct's head had not seen.
_CONFIDENCE, _PRUNED_SHARE = 0.06, 0.01
_MOST_CONFIDENCE = 0.5

AnyDrafter = Trained | Lookup | Plain | Union


def plan_drafter(
    name: Any, target: DecoderConfig, drafting: Drafting, checkpoint: Checkpoint | None = None
) -> Callable[[Decoder], tuple[AnyDrafter, Origin | None]]:
    """Check a drafter against its target, and return the function that builds it.

    `checkpoint` is the target's own.
    """
    if isinstance(name, Drafter):
        if given := drafting.given():
            raise SpecjaxError(
                f"{given[0]} would have no effect: a drafter that is given as an object makes its "
                "own trees. Leave it out."
            )
        return lambda model: (check_own_drafter(name, model, MAX_NODES), None)
    names = list(name) if isinstance(name, list | tuple) else [name]
    if len(names) == 1 and names[0] is None:
        if unused := drafting.given():
            unused = list(dict.fromkeys(["nodes", "width", *unused]))
            listed = f"{', '.join(unused[:-1])} and {unused[-1]}"
            logger.warning("Plain decoding drafts nothing, so %s have no effect.", listed)
        return lambda model: (Plain(), None)
    _check_names(names)
    known = known_drafter(target, checkpoint) if "auto" in names else None
    named = [
        n if n in ("auto", "lookup") else open_drafter(n, target, checkpoint, drafting.sliding)
        for n in names
    ]
    has_blocks = any(isinstance(files, DrafterFiles) for files in named)
    if known and any(not isinstance(n, str) and _is_same(n, known) for n in named):
        named.remove("auto")
    named = [known if known and n == "auto" else n for n in named]
    trained = [files for files in named if not isinstance(files, str)]
    has_steps = any(isinstance(files, StepFiles) for files in trained)
    has_modes = any(files.config.modes > 1 for files in trained)
    if drafting.confidence is not None and not has_steps and "auto" in names:
        # A script must not fail on the day when its drafter cannot be fetched.
        logger.warning("auto took no MTP drafter or assistant, so confidence has no effect.")
        drafting = dataclasses.replace(drafting, confidence=None)
    for option, applies, needed in (
        ("prior", has_modes, "an MFD drafter with modes"),
        ("mode_switch", has_modes, "an MFD drafter with modes"),
        ("sliding", has_blocks, "a drafter that is named, and has sliding layers"),
        ("confidence", has_steps, "an MTP drafter or an assistant"),
    ):
        if getattr(drafting, option) is not None and not applies:
            raise SpecjaxError(f"{option} would have no effect: it needs {needed}. Leave it out.")

    def build(model: Decoder) -> tuple[AnyDrafter, Origin | None]:
        if "auto" not in named:
            return _build(model, named, drafting, is_sparse=False)
        automatic, chosen = ["lookup"], drafting
        if shipped := shipped_drafter(model):
            # Its vocabulary is small, and the weight of the noise was chosen for it.
            automatic = [shipped, "lookup"]
            chosen = dataclasses.replace(drafting, noise_aware=drafting.noise_aware is not False)
        members = [m for n in named for m in (automatic if n == "auto" else [n])]
        return _build(model, list(dict.fromkeys(members)), chosen, is_sparse=True)

    return build


def _is_same(first: AnyFiles, second: AnyFiles) -> bool:
    return first.checkpoint.name == second.checkpoint.name


def _check_names(names: Sequence[Any]) -> None:
    if not 1 <= len(names) <= MAX_DRAFTERS:
        raise SpecjaxError(f"A list must name 1 to {MAX_DRAFTERS} drafters, not {len(names)}.")
    for index, name in enumerate(names):
        if not isinstance(name, str | os.PathLike):
            raise SpecjaxError(
                f"The drafter {reprlib.repr(name)} is not supported. Choose auto, lookup, mtp, "
                "a drafter's checkpoint, a list of these, or none alone."
            )
        if os.fspath(name) in map(os.fspath, names[:index]):
            raise SpecjaxError(f"The drafter {name} is listed twice. Remove one.")


def _build(
    model: Decoder, members: Sequence[AnyFiles | str], drafting: Drafting, *, is_sparse: bool
) -> tuple[AnyDrafter, Origin | None]:
    implementation = model.precision.implementation
    trained = [files for files in members if not isinstance(files, str)]
    width = drafting.width and int(drafting.width)
    if not drafting.is_automatic:
        nodes, floor = int(drafting.nodes), 0.0
    else:
        nodes = _automatic_nodes(implementation, is_sparse=is_sparse or not trained)
        floor = row_cost(implementation)
        if trained:
            # A width asks for a tree of a certain shape, such as the published chain.
            floor = 0.0 if width else _NODE_WORTH * floor
            nodes = min(nodes, max(files.config.most_nodes or nodes for files in trained))
        # Few nodes pass the floor beside the best chain, and padding is not quite free.
        if trained and floor:
            nodes = min(nodes, max(round(1 / floor), *(files.config.depth for files in trained)))
    switch = drafting.mode_switch and int(drafting.mode_switch)
    confidence = float(drafting.confidence or 0)
    if drafting.confidence is None and drafting.is_automatic and not width:
        # A pass cannot repay itself on a path that is less likely than its cost.
        costs = [files.pass_cost(model.config) for files in trained if isinstance(files, StepFiles)]
        confidence = min(max(_CONFIDENCE, *costs), _MOST_CONFIDENCE) if costs else 0.0
    floor = max(floor, _PRUNED_SHARE * confidence)
    search = Search(
        nodes, width, floor, drafting.prior, switch, bool(floor or members[1:]), confidence
    )

    for files in trained:
        if files.origin and files.origin.fingerprint not in (None, model.fingerprint()):
            name = files.checkpoint.name
            logger.warning("%s was trained for another target, and may draft poorly.", name)
    drafters = [
        Lookup(nodes, width, floor) if isinstance(files, str) else files.read(model, search)
        for files in members
    ]
    origin = next((files.origin for files in trained if files.origin), None)
    noise_aware = bool(drafting.noise_aware)
    if len(drafters) == 1 and not noise_aware:
        return drafters[0], origin
    return Union(drafters, search, noise_aware=noise_aware), origin


def _automatic_nodes(implementation: Implementation, *, is_sparse: bool) -> int:
    """With the anchor, a tree fills 64 rows on a GPU and 16 on a CPU."""
    if not branches_are_cheap(implementation):
        return 63
    # Plain XLA pays for every row, and lookup or a small drafter has few that are worth it.
    return 3 if is_sparse and implementation == "xla" else 15
