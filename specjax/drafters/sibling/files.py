"""A sibling's checkpoint: checked against its target, and then read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels import CODINGS, multiplies_integers
from specjax.checkpoints.files import Checkpoint
from specjax.drafters.base import check_vocabulary
from specjax.drafters.checkpoint import draft_head
from specjax.drafters.search import Search
from specjax.drafters.sibling.drafter import Sibling
from specjax.drafters.sidecars import read_vocabulary
from specjax.errors import SpecjaxError
from specjax.targets import Decoder, DecoderConfig, read_target_config

OpenModel = Callable[[Any], Any]
"""From a name to a model's files, with their `config` and their `plan` for reading them."""


class _Limits(NamedTuple):
    """What planning a tree asks of a drafter's config."""

    modes: int = 1
    depth: int = 15
    most_nodes: int | None = None


class SiblingFiles:
    """Its weights stay on disk until `read`."""

    origin, load_options, config = None, ("confidence", "quantize_drafter"), _Limits()

    def __init__(
        self,
        files: Any,
        target: DecoderConfig,
        own: Checkpoint | None,
        quantize: str | None = None,
    ) -> None:
        self._files, self.checkpoint, self._quantize = files, files.checkpoint, quantize
        is_same = own and same_tokenizer(self.checkpoint, own)
        if own and is_same is False:
            raise SpecjaxError(
                f"{self.checkpoint.name} has another tokenizer than {own.name}, so it cannot draft "
                "for it. Choose a smaller model of the same family, or lookup."
            )
        if not is_same:
            sizes = self.checkpoint.config.with_values({"vocab_size": files.config.vocab_size})
            check_vocabulary(sizes, target.vocab_size)
        files.contents()  # Weights that cannot be fetched are found before the target is read.
        self._vocab_size = min(target.vocab_size, files.config.vocab_size)
        self._vocabulary = read_vocabulary(self.checkpoint, self._vocab_size)

    def pass_cost(self, target: Decoder) -> float:
        """The bytes that its pass reads, as a share of those that the target's reads."""
        kind, theirs = self._kind(target), target.bytes_per_weight
        own = CODINGS[kind].bytes_per_weight if kind else max(theirs, 2)
        share = self._files.config.active_parameter_count() / target.config.active_parameter_count()
        return share * own / theirs

    def _kind(self, target: Decoder) -> str | None:
        """With 4 bits it agrees less often, which pays only beside a narrow target."""
        if self._quantize:
            return None if self._quantize == "none" else self._quantize
        if multiplies_integers(target.precision.implementation, target.precision.dtype):
            return "int4" if target.is_narrow else "int8"
        return None

    def read(self, target: Decoder, search: Search) -> Sibling:
        precision, self._files.quantize = target.precision, self._kind(target)
        model = self._files.plan(precision.dtype, precision.mesh, precision.implementation)()
        head, kind = None, "int8" if self._files.quantize else None
        if self._vocabulary is not None:
            head = draft_head(model, self._vocabulary, precision, kind=kind)
        return Sibling(model, head, self._vocab_size, search)


def is_language_model(checkpoint: Checkpoint) -> bool:
    """Drafters of other kinds may look like one, and then tell by their tensors or their keys."""
    config = checkpoint.config
    if any("draft" in key or "eagle" in key for key in config.values):
        return False
    try:
        return bool(read_target_config(config))
    except SpecjaxError:
        return False


def same_tokenizer(one: Checkpoint, other: Checkpoint) -> bool | None:
    """Whether their ordinary tokens have the same ids. None if either has no `tokenizer.json`."""
    found = [each.settings("tokenizer.json") for each in (one, other)]
    vocabularies = [each.section("model").get("vocab") for each in found if each]
    if len(vocabularies) < 2:
        return None
    if not all(isinstance(each, dict) for each in vocabularies):
        return vocabularies[0] == vocabularies[1]
    # A family's models may name their spare and special tokens differently.
    added = [each.sequence("added_tokens", dict) for each in found if each]
    special = {token.get("id") for tokens in added for token in tokens}
    first, second = ({k: v for k, v in each.items() if v not in special} for each in vocabularies)
    return first == second
