"""Pairs an adapter's tensors with its base's. Each must find its place."""

import json
import re
import zlib
from collections.abc import Mapping

from specjax.checkpoints import gguf
from specjax.checkpoints.lora.config import MERGE_IT, AdapterConfig
from specjax.checkpoints.lora.merging import BiasSum, LowRank
from specjax.checkpoints.sources import ADAPTER_CONFIG, Source
from specjax.checkpoints.tensors import FLOATS, Tensor, list_tensors, unwrapped
from specjax.checkpoints.weights import Shape
from specjax.errors import SpecjaxError, some_of
from specjax.settings import Settings

_WEIGHTS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_HEAD, _EMBEDDINGS = "lm_head.weight", ("embed_tokens.weight", "word_embeddings.weight")
_TABLES = (_HEAD, *_EMBEDDINGS)
_LORA_PART = re.compile(r"(.+?)\.(lora_.+)")
# A module in `modules_to_save` may be stored along with the original that it was copied from.
_COPY, _ORIGINAL = ".modules_to_save.", ".original_module."


class Adapter:
    """The adapter in `source`. Its one file of weights, at `path`, is fetched at once."""

    def __init__(self, source: Source, config: AdapterConfig) -> None:
        self._name, self._config = source.name, config
        path = source.find(_WEIGHTS)
        if path is None:
            raise _no_weights(source)
        self.path = path
        self._loras: dict[str, dict[str, Tensor]] = {}  # by module and part
        self._saved: dict[str, Tensor] = {}  # in place of the base's, also where that is tied
        self._copies: dict[str, Tensor] = {}  # in place of the base's, for their module alone
        for tensor in list_tensors(path):
            if tensor.dtype not in FLOATS:
                raise self._error(f"{tensor.name} is {tensor.dtype}, not floating-point")
            name = unwrapped(tensor.name).removeprefix("base_model.model.")
            if found := _LORA_PART.fullmatch(name):
                self._loras.setdefault(found[1], {})[found[2]] = tensor
            elif _COPY in name or config.copies(name.rpartition(".")[0]):
                self._copies[_place(name.replace(_COPY, "."))] = tensor
            else:
                self._saved[_place(name.replace(_ORIGINAL, "."))] = tensor
        if not (self._loras or self._saved or self._copies):
            raise SpecjaxError(f"{path} holds no tensors. Save the adapter again.")

    def checksum(self) -> int:
        """Of the weights and the settings, wherever the base is kept."""
        settings = self._config.settings.without("base_model_name_or_path", "revision")
        total = zlib.crc32(json.dumps(settings.values, sort_keys=True).encode())
        with self.path.open("rb") as file:
            while piece := file.read(2**24):
                total = zlib.crc32(piece, total)
        return total

    def resize(self, config: Settings) -> Settings:
        """The base's `config.json`, with the vocabulary of the tables that the adapter saved."""
        tables = [t for place, t in (self._saved | self._copies).items() if place in _TABLES]
        if not tables or not tables[0].shape:
            return config
        size = {"vocab_size": tables[0].shape[0]}
        if "text_config" in config:
            return config.with_values(
                {"text_config": {**config.section("text_config").values, **size}}
            )
        return config.with_values(size)

    def apply(self, base: Mapping[str, Tensor], config: Settings) -> dict[str, Tensor]:
        """The adapted model's tensors, under the base's names. A tied head may become its own."""
        names = {_place(name): name for name in base}
        if len(names) < len(base):
            raise self._error("its base holds several models")
        tensors = {place: base[name] for place, name in names.items()}
        embedding = next((place for place in _EMBEDDINGS if place in tensors), _EMBEDDINGS[0])
        changed = {*self._saved, *self._copies, *(_place(f"{m}.weight") for m in self._loras)}
        is_tied = bool(changed & {embedding, _HEAD}) and _is_tied(tensors, embedding, config)
        if is_tied:
            held = (s.get(place) for s in (self._saved, tensors) for place in (embedding, _HEAD))
            tensors |= dict.fromkeys((embedding, _HEAD), next(filter(None, held)))

        unused = []
        for place, tensor in (self._saved | self._copies).items():
            if place not in tensors:
                unused.append(tensor.name)
                continue
            if place not in _TABLES:
                self._check_shape(tensor, tensors[place].shape)
            tensors[place] = tensor
        follows_embedding = is_tied and self._config.keeps_tie
        for module, parts in self._loras.items():
            place, left = _place(f"{module}.weight"), dict(parts)
            is_target = self._config.targets(module) or (follows_embedding and place in _TABLES)
            if is_target and place in tensors and len(tensors[place].shape) == 2:
                tensors |= self._merged(module, left, tensors)
            unused += [tensor.name for tensor in left.values()]
        if unused:
            raise self._error(
                f"nothing in its base and its {ADAPTER_CONFIG} uses {some_of(sorted(unused), 3)}"
            )
        if follows_embedding and _HEAD not in changed:
            tensors[_HEAD] = tensors[embedding]
        # A bias that the base lacks is named after its matrix.
        for place in tensors.keys() - names.keys():
            matrix = names.get(f"{place.removesuffix('bias')}weight")
            names[place] = f"{matrix.removesuffix('weight')}bias" if matrix else place
        if embedding not in map(_place, base) and embedding in names:
            names[embedding] = names.get("norm.weight", "").removesuffix("norm.weight") + embedding
        return {names[place]: tensor for place, tensor in tensors.items()}

    def _merged(
        self, module: str, parts: dict[str, Tensor], tensors: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The module's changed tensors. The `parts` that they use are taken out."""

        def take(part: str, shape: Shape) -> Tensor:
            if part not in parts:
                raise self._error(f"{module}.{part} is missing")
            self._check_shape(parts[part], shape)
            return parts.pop(part)

        config, weight, bias = self._config, _place(f"{module}.weight"), _place(f"{module}.bias")
        base, rank, scale = tensors[weight], config.rank(module), config.scale(module)
        is_embedding = "lora_embedding_A" in parts or "lora_embedding_B" in parts
        outputs, inputs = base.shape[::-1] if is_embedding else base.shape
        down = take("lora_embedding_A" if is_embedding else "lora_A.weight", (rank, inputs))
        up = take("lora_embedding_B" if is_embedding else "lora_B.weight", (outputs, rank))
        magnitude = take("lora_magnitude_vector", (outputs,)) if config.is_dora else None
        merge = LowRank(base, down, up, scale, magnitude, is_embedding)
        merged = {weight: base._replace(merge=merge)}
        if config.has_bias and not is_embedding:
            added = take("lora_B.bias", (outputs,))
            own = [(1.0, tensors[bias])] if bias in tensors else []
            merged[bias] = tensors.get(bias, added)._replace(merge=BiasSum((*own, (scale, added))))
        return merged

    def _check_shape(self, tensor: Tensor, shape: Shape) -> None:
        if tensor.shape != shape:
            raise self._error(f"{tensor.name} is {list(tensor.shape)}, not {list(shape)}")

    def _error(self, problem: str) -> SpecjaxError:
        return SpecjaxError(
            f"The adapter {self._name} cannot be merged into {self._config.base}: {problem}. "
            f"Check that this is the model that it was trained on. If so: {MERGE_IT}"
        )


def _place(name: str) -> str:
    """A tensor's name, whichever of a family's classes held the language model."""
    return re.sub(r"^((language_)?model\.)+", "", name)


def _is_tied(tensors: Mapping[str, Tensor], embedding: str, config: Settings) -> bool:
    """Whether the base's head is its embedding. Two stored tables that differ are not tied."""
    levels, key = (config, config.section("text_config")), "tie_word_embeddings"
    stated = [level.flag(key, False) for level in levels if key in level]
    if embedding in tensors and _HEAD in tensors:
        return any(stated) and tensors[embedding].equals(tensors[_HEAD])
    return (embedding in tensors or _HEAD in tensors) and (any(stated) or not stated)


def _no_weights(source: Source) -> SpecjaxError:
    filenames = source.filenames()
    if _PICKLE in filenames:
        return SpecjaxError(
            f"{source.name} keeps its weights in {_PICKLE}, a pickle, which is never read. If you "
            f"trust it, load it in peft and save it again, which writes {_WEIGHTS}."
        )
    gguf.refuse_among(source.name, filenames)
    return SpecjaxError(
        f"{source.name} has an {ADAPTER_CONFIG} and no {_WEIGHTS}. Download it; a pickled "
        f"{_PICKLE} is never read."
    )
