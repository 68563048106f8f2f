"""From `load`'s arguments to a drafter. Everything is checked before any weight is read."""

import dataclasses
import logging
import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_kernels import Implementation, branches_are_cheap, row_cost
from specjax.checkpoints.files import Checkpoint
from specjax.core.interfaces import Drafter
from specjax.core.tree import MAX_NODES
from specjax.drafters import Lookup, Plain, Union
from specjax.drafters.auto import Choice, known_drafter, shipped_drafter
from specjax.drafters.base import Trained
from specjax.drafters.checkpoint import BUILT_IN, DrafterFiles, open_drafter
from specjax.drafters.options import Drafting
from specjax.drafters.own import check_own_drafter
from specjax.drafters.search import Search
from specjax.drafters.sibling.drafter import Sibling
from specjax.drafters.sibling.files import OpenModel, SiblingFiles, is_language_model
from specjax.drafters.sidecars import Origin
from specjax.errors import SpecjaxError
from specjax.targets import Decoder, DecoderConfig

logger = logging.getLogger(__name__)

MAX_DRAFTERS = 8
# A trained drafter's node is kept only if its probability is this many times the cost of a row:
# the time that it takes would otherwise go into rounds that emit more than one token.
_NODE_WORTH = 2.0
# The default `confidence`, chosen on prompts that SmolLM2-135M-Instruct's MTP head had not seen.
# A node is pruned if it is less likely than `_PRUNED_SHARE` of the confidence.
_CONFIDENCE, _PRUNED_SHARE = 0.06, 0.01
_MOST_CONFIDENCE, _MOST_FOR_SIBLING = 0.5, 0.8
# A sibling makes rounds long, so the time of its pass is worth more tokens, and so is that of the
# target's row for its node, most of all with narrow weights. Its small matrices are read slowly.
_SIBLING_WORTH, _WIDE_ROW, _NARROW_ROW, _SIBLING_OVERHEAD = 4.0, 1.5, 2.2, 1.3

AnyDrafter = Trained | Sibling | Lookup | Plain | Union
Files = DrafterFiles | SiblingFiles
Member = Files | str  # a checkpoint, "lookup" or "auto"


class Built(NamedTuple):
    """`choice` says what "auto" took, and why."""

    drafter: AnyDrafter
    origin: Origin | None = None
    choice: str | None = None


def plan_drafter(
    name: Any,
    target: DecoderConfig,
    drafting: Drafting,
    checkpoint: Checkpoint | None,
    open_model: OpenModel,
) -> Callable[[Decoder], Built]:
    """Check a drafter against its target, and return the function that builds it.

    `checkpoint` is the target's own.
    """
    if isinstance(name, Drafter):
        if given := drafting.given():
            raise SpecjaxError(
                f"{given[0]} would have no effect: a drafter that is given as an object makes its "
                "own trees. Leave it out."
            )
        return lambda model: Built(check_own_drafter(name, model, MAX_NODES))
    names = list(name) if isinstance(name, list | tuple) else [name]
    if len(names) == 1 and names[0] is None:
        if unused := drafting.given():
            unused = list(dict.fromkeys(["nodes", "width", *unused]))
            listed = f"{', '.join(unused[:-1])} and {unused[-1]}"
            logger.warning("Plain decoding drafts nothing, so %s have no effect.", listed)
        return lambda model: Built(Plain())
    _check_names(names)

    def open_(name: Any, sliding: str | None = None) -> Files:
        if name == BUILT_IN or not is_language_model(name := Checkpoint(name)):
            return open_drafter(name, target, checkpoint, sliding)
        return SiblingFiles(open_model(name.name), target, checkpoint, drafting.quantize_drafter)

    named: list[Member] = [
        n if n in ("auto", "lookup") else open_(n, drafting.sliding) for n in names
    ]
    members, choice = named, known_drafter(target, checkpoint, open_) if "auto" in named else None
    if known := choice and choice.files:
        if any(files.checkpoint.name == known.checkpoint.name for files in _trained(named)):
            members = [member for member in named if member != "auto"]
        else:
            members = [known if member == "auto" else member for member in named]
        if isinstance(known, SiblingFiles):
            members = [*members, "lookup"][: len(members) + ("lookup" not in members)]
    drafting = _check_options(drafting, named, members)
    return lambda model: _build(model, members, drafting, checkpoint, choice)


def _trained(members: Sequence[Member], taking: str | None = None) -> list[Files]:
    """The members that have weights, or only those whose kind takes this option of `load`."""
    trained = [member for member in members if not isinstance(member, str)]
    return [files for files in trained if not taking or taking in _options_of(files)]


def _options_of(files: Files) -> tuple[str, ...]:
    return (files if isinstance(files, SiblingFiles) else files.kind).load_options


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


def _check_options(drafting: Drafting, named: list[Member], members: list[Member]) -> Drafting:
    """Refuse an option that no member takes. `named` are the members before "auto" is resolved."""
    has_modes = any(files.config.modes > 1 for files in _trained(members))
    takes_confidence = _trained(members, "confidence")
    for option, taker in (
        ("confidence", "token-by-token drafter"),
        ("quantize_drafter", "sibling"),
    ):
        if option in drafting.given() and "auto" in named and not _trained(members, option):
            # A script must not fail on the day when its drafter cannot be fetched.
            logger.warning("auto took no %s, so %s has no effect.", taker, option)
            drafting = dataclasses.replace(drafting, **{option: None})
    for option, applies, needed in (
        ("prior", has_modes, "an MFD drafter with modes"),
        ("mode_switch", has_modes, "an MFD drafter with modes"),
        ("sliding", _trained(named, "sliding"), "a drafter that is named, and has sliding layers"),
        ("confidence", takes_confidence, "a drafter that takes a pass for each depth"),
        ("quantize_drafter", _trained(members, "quantize_drafter"), "a smaller model as drafter"),
    ):
        if getattr(drafting, option) is not None and not applies:
            raise SpecjaxError(f"{option} would have no effect: it needs {needed}. Leave it out.")
    return drafting


def _build(
    model: Decoder,
    members: list[Member],
    drafting: Drafting,
    own: Checkpoint | None,
    choice: Choice | None,
) -> Built:
    """Read the weights. Here "auto" becomes lookup, with the package's drafter if it has one."""
    is_sparse, noise_aware = "auto" in members or not _trained(members), bool(drafting.noise_aware)
    for files in _trained(members):
        if files.origin and files.origin.fingerprint not in (None, model.fingerprint()):
            name = files.checkpoint.name
            logger.warning("%s was trained for another target, and may draft poorly.", name)
    if any(isinstance(member, SiblingFiles) for member in members):
        noise_aware = drafting.noise_aware is not False
    if "auto" in members:
        automatic: list[Member] = ["lookup"]
        choice = shipped_drafter(model.config, model.fingerprint(), own)
        if choice.files:
            automatic.insert(0, choice.files)
            # Noise is cheap on its small vocabulary, and the noise's weight was tuned for it.
            noise_aware = drafting.noise_aware is not False
        members = [m for member in members for m in (automatic if member == "auto" else [member])]
        members = list(dict.fromkeys(members))

    search = _plan_search(model, members, drafting, is_sparse)
    lookup = search.nodes, search.width, search.min_probability
    drafters = []
    for member in members:
        try:
            drafters += [Lookup(*lookup) if isinstance(member, str) else member.read(model, search)]
        except SpecjaxError as error:
            if not (choice and member is choice.files and isinstance(member, SiblingFiles)):
                raise
            name = member.checkpoint.name
            logger.warning("Going on without the drafter %s, and so more slowly. %s", name, error)
            others = [other for other in members if other is not member]
            instead = Choice(None, f"The drafter is lookup, because {name} cannot be loaded.")
            return _build(model, others, drafting, own, instead)
    origin = next((files.origin for files in _trained(members) if files.origin), None)
    if said := choice and choice.sentence:
        logger.info("%s", said)
    if len(drafters) == 1 and not noise_aware:
        return Built(drafters[0], origin, said)
    return Built(Union(drafters, search, noise_aware=noise_aware), origin, said)


def _plan_search(
    model: Decoder, members: list[Member], drafting: Drafting, is_sparse: bool
) -> Search:
    """The tree to search for. A `width` asks for a fixed shape, such as the published chain."""
    width, confidence = drafting.width and int(drafting.width), float(drafting.confidence or 0)
    if drafting.is_automatic:
        nodes, floor = _automatic_tree(model, _trained(members), width, is_sparse)
        if drafting.confidence is None and not width:
            stepwise = _trained(members, "confidence")
            confidence = max((_confidence(model, files, floor) for files in stepwise), default=0.0)
    else:
        nodes, floor = int(drafting.nodes), 0.0
    floor = max(floor, _PRUNED_SHARE * confidence)
    switch = drafting.mode_switch and int(drafting.mode_switch)
    calibrated = floor > 0 or len(members) > 1
    siblings = (files for files in members if isinstance(files, SiblingFiles))
    cost = _SIBLING_OVERHEAD * sum(files.pass_cost(model) for files in siblings)
    return Search(nodes, width, floor, drafting.prior, switch, calibrated, confidence, cost)


def _confidence(model: Decoder, files: Files, floor: float) -> float:
    """A pass cannot repay its cost on a path that is less likely than that cost."""
    if isinstance(files, DrafterFiles):
        return min(max(files.pass_cost(model), _CONFIDENCE), _MOST_CONFIDENCE)
    row = floor * (_NARROW_ROW if model.is_narrow else _WIDE_ROW)
    cost = _SIBLING_WORTH * files.pass_cost(model) + row
    return min(max(cost, _CONFIDENCE), _MOST_FOR_SIBLING)


def _automatic_tree(
    model: Decoder, trained: list[Files], width: int | None, is_sparse: bool
) -> tuple[int, float]:
    """For `nodes="auto"`: the most nodes, and the least probability of a node."""
    implementation = model.precision.implementation
    nodes, floor = _automatic_nodes(implementation, is_sparse=is_sparse), row_cost(implementation)
    if not trained:
        return nodes, floor
    nodes = min(nodes, max(files.config.most_nodes or nodes for files in trained))
    floor = 0.0 if width else _NODE_WORTH * floor
    if floor:  # Few nodes beside the best chain pass the floor, and padding is not quite free.
        nodes = min(nodes, max(round(1 / floor), *(files.config.depth for files in trained)))
    return nodes, floor


def _automatic_nodes(implementation: Implementation, *, is_sparse: bool) -> int:
    """With the anchor, a tree fills 64 rows on a GPU and 16 on a CPU."""
    if not branches_are_cheap(implementation):
        return 63
    # Plain XLA pays for every row, and lookup or a small drafter has few that are worth it.
    return 3 if is_sparse and implementation == "xla" else 15
