"""The drafter that a run starts from: the one that is named, or else the best that is known."""

import logging
from collections.abc import Iterator

from pallas_kernels import Backend
from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.stored import StoredWeights
from specjax.drafters.auto import announce_download, choices, shipped_drafter
from specjax.drafters.checkpoint import BUILT_IN, DrafterFiles, open_drafter
from specjax.drafters.sibling.files import is_language_model
from specjax.errors import SpecjaxError
from specjax.layers.basic import RMSNorm
from specjax.serving.model import TargetFiles
from specjax.targets.decoder import ROOT, norm_fingerprint
from specjax.targets.tensor_names import own_names
from specjax.training.plan import make_plan
from specjax.training.recipe import AUTO, SCRATCH, SHAPE, Recipe

logger = logging.getLogger(__name__)


def choose_start(recipe: Recipe, target: TargetFiles, began_bare: bool) -> DrafterFiles | None:
    """A run that `began_bare`, from scratch, resumes so even if a start is known by now."""
    if recipe.init not in (None, AUTO, SCRATCH):
        return open_drafter(recipe.init, target.config, target.checkpoint)
    has_shape = recipe.given().keys() & SHAPE
    if recipe.init == SCRATCH or (recipe.init is None and (began_bare or has_shape)):
        return None
    cause = "it knows no drafter with weights of its own for this target"
    for files, name, reason in _known(target):
        try:
            make_plan(recipe, target.config, files)
        except SpecjaxError as error:
            cause = f"its drafter, {name}, does not suit these settings ({str(error).rstrip('.')})"
        else:
            logger.info("Starting from %s, because %s. --init none starts anew.", name, reason)
            return files
    if recipe.init == AUTO:
        raise SpecjaxError(f"init is auto, but {cause}. Name a drafter, or use --init none.")
    logger.info("Starting from scratch, because auto has no start: %s.", cause)
    return None


def _known(target: TargetFiles) -> Iterator[tuple[DrafterFiles, str, str]]:
    """Auto's drafters, best first, with their names and the reasons for them."""
    config, own = target.config, target.checkpoint
    for name, reason in choices(config, own):
        try:
            if name != BUILT_IN:
                if is_language_model(Checkpoint(name)):
                    continue
                announce_download(name)
            files = open_drafter(name, config, own)
        except SpecjaxError as error:
            logger.warning("Training cannot start from %s. %s", name, error)
        else:
            yield files, name, reason
    if shipped := shipped_drafter(config, _fingerprint(target), own).files:
        yield shipped, "the package's drafter", "auto takes it for this model"


def _fingerprint(target: TargetFiles) -> str:
    """`Decoder.fingerprint`, before the other weights are read. Loading reports a missing norm."""
    config, last = target.config, target.config.layers[-1]
    tensors = own_names(target.checkpoint.name, target.checkpoint.tensors(), config)
    if f"{ROOT}.norm.weight" not in tensors:
        return ""
    weights = StoredWeights(Backend("float32", "xla"), tensors).at(f"{ROOT}.norm")
    norm = RMSNorm(weights, config.hidden_size, last.eps, from_one=last.norms_from_one)
    return norm_fingerprint(norm)
