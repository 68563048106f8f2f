"""Rotary position embeddings: the variants, and the ways that configurations spell them."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.settings import Settings

_KINDS = ("default", "dynamic", "linear", "proportional", "llama3", "yarn")
_MOST_POSITIONS = 2**30
USUAL_THETA = 10_000.0


class Rotation(NamedTuple):
    cos: Float[Array, "batch nodes pairs"]
    sin: Float[Array, "batch nodes pairs"]


@dataclasses.dataclass(frozen=True)
class Rope:
    """The angle per position of each channel pair, and the positions that the model can reach.

    `score_gain` is YaRN's factor on whole scores, which only latent attention applies.
    """

    frequencies: tuple[float, ...]
    amplitude: float
    max_positions: int
    score_gain: float = 1.0

    def __call__(self, positions: Int[Array, "batch nodes"]) -> Rotation:
        angles = positions[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)

    def stopped(self) -> "Rope":
        """One that changes no channel, so that a layer without positions needs no other kernel."""
        return Rope((0.0,) * len(self.frequencies), 1.0, self.max_positions)


def read_rotated_share(config: Settings, layer_type: str, default: float) -> float:
    """The share of a head's channels that rotate, in a family where that is configurable."""
    return _gather(config, layer_type).number("partial_rotary_factor", default)


def read_rope(
    config: Settings,
    layer_type: str,
    channels: int,
    max_positions: int,
    *,
    share: float = 1,
    theta: float = USUAL_THETA,
) -> Rope:
    """The rope of one type of layer, from the layout of either transformers 4 or 5.

    It rotates `channels` channels, which are `share` of a head. `theta` is the family's default.
    As in transformers, keys that the type of rope does not have are ignored.
    """
    settings = _gather(config, layer_type)
    kind = settings.get("rope_type", settings.get("type", "default"))
    # Within the trained length, which is the limit on a request, "dynamic" changes nothing.
    if kind not in _KINDS:
        raise config.error(f"rope type {kind!r} is not supported, only {', '.join(_KINDS)}.")
    # Where whole heads rotate, transformers ignores this key in the default rope.
    if kind not in ("default", "proportional") or share != 1:
        settings.require("partial_rotary_factor", share)

    # Checkpoints were trained with float32 frequencies, whose rounding matters at far positions.
    theta = settings.number("rope_theta", theta)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}.")
    exponents = np.arange(0, channels, 2, dtype=np.float32) / np.float32(channels)
    frequencies = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    original = "original_max_position_embeddings"
    trained = settings.merged(Settings({original: config.get(original)}, config.source)).integer(
        original, max_positions
    )
    factor, amplitude, gain, kept = 1.0, 1.0, 1.0, np.zeros_like(frequencies)
    if kind == "linear":
        factor = settings.number("factor")
    elif kind == "proportional":  # Pairs span the whole head, and the slower ones stand still.
        factor, turning = (
            settings.number("factor", 1.0),
            settings.number("partial_rotary_factor", 1),
        )
        if turning > 1:
            raise config.error(f"partial_rotary_factor must be at most 1, not {turning}.")
        frequencies[int(turning * channels // 2) :] = 0
    elif kind == "llama3":
        factor = settings.number("factor")
        low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
        turns = trained * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    elif kind == "yarn":
        factor = settings.number("factor", max_positions / trained)
        kept = _yarn_kept(settings, theta, channels, trained)
        amplitude = settings.number("attention_factor", _yarn_amplitude(settings, factor))
        if settings.get("mscale_all_dim"):
            gain = (1 + _yarn_growth(factor) * settings.number("mscale_all_dim")) ** 2
        max_positions = max(max_positions, min(int(trained * factor), _MOST_POSITIONS))
    # Each pair keeps a share of its frequency, and the rest is slowed down by the factor.
    frequencies = frequencies / factor * (1 - kept) + frequencies * kept
    return Rope(tuple(frequencies.tolist()), amplitude, max_positions, gain)


def _gather(config: Settings, layer_type: str) -> Settings:
    flat = ("rope_theta", "partial_rotary_factor")
    gathered = Settings({key: config.get(key) for key in flat}, config.source)
    sections = [config.section("rope_parameters"), config.section("rope_scaling")]
    if sections[1].values and sections[0].get("rope_type") == "default":
        # Model cards tell users to add `rope_scaling` to a configuration that has none.
        sections[0] = sections[0].with_values({"rope_type": None})
    for section in sections:
        if any(isinstance(value, dict) for value in section.values.values()):
            if layer_type not in section:
                raise config.error(f"the rope settings have no entry for {layer_type} layers.")
            section = section.section(layer_type)
        gathered = gathered.merged(section)
    return gathered


def _yarn_kept(settings: Settings, theta: float, channels: int, trained: int) -> np.ndarray:
    """Pairs that turn often in the trained context keep their frequency; slow ones keep none."""

    def pair_that_turns(times: float) -> float:
        return channels / 2 * math.log(trained / (2 * math.pi * times), theta)

    first = pair_that_turns(settings.number("beta_fast", 32.0))
    last = pair_that_turns(settings.number("beta_slow", 1.0))
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    pairs = np.arange(channels // 2, dtype=np.float32)
    return 1 - np.clip((pairs - first) / (last - first or 0.001), 0, 1)


def _yarn_growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def _yarn_amplitude(settings: Settings, factor: float) -> float:
    growth = _yarn_growth(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        rotated, whole = settings.number("mscale"), settings.number("mscale_all_dim")
        return (1 + growth * rotated) / (1 + growth * whole)
    return 1 + growth
