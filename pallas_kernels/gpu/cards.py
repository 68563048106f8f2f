"""What the kernels need to know of an NVIDIA card."""

import re
from typing import Any, NamedTuple

import jax


class Card(NamedTuple):
    """`generation` is the major compute capability: 8 for Ampere and Ada, and 9 for Hopper."""

    generation: int
    processors: int
    shared_kib: int
    interpret: bool = False

    @property
    def copies_in_bulk(self) -> bool:
        return self.generation >= 9

    @property
    def has_wgmma(self) -> bool:
        return self.generation == 9


# A card that is only compiled for has nothing but its name.
_NAMED = {
    r"A[18]00": Card(8, 108, 163),
    r"G?H[128]00": Card(9, 132, 227),
    r"RTX 4090": Card(8, 128, 99),
    r"RTX PRO 6000": Card(12, 188, 99),
}
# Pallas's interpreter has only Hopper's way of copying. Few processors keep its grids small.
# In jax 0.11.2 it cannot accumulate with `wgmma`, and so stands for a Blackwell card.
INTERPRETER = Card(9 if jax.__version_info__ >= (0, 12) else 12, 4, 227, interpret=True)
_LEAST_SHARED_KIB = 99  # of any card from Ampere on


def identify_card(device: Any) -> Card:
    """A real device states its figures. Mosaic takes one that it does not know for Hopper."""
    kind = device.device_kind
    named = (card for name, card in _NAMED.items() if re.search(rf"\b{name}\b", kind))
    known = next(named, Card(9, 80, _LEAST_SHARED_KIB))
    capability = getattr(device, "compute_capability", known.generation)
    processors = getattr(device, "core_count", known.processors)
    return Card(int(float(capability)), processors, known.shared_kib)


def current_device() -> Any:
    """The device being compiled for: a local one, or the description that a mesh has."""
    described, local = jax.sharding.get_abstract_mesh().abstract_device, jax.local_devices()[0]
    return local if described is None or described.device_kind == local.device_kind else described
