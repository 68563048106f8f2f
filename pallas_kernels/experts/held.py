"""Experts that are dealt over devices. Each routes every row, and runs the picks it holds."""

import dataclasses

import jax.numpy as jnp

from pallas_kernels.experts.records import Mixture, Picks


def held_picks(picks: Picks, mixture: Mixture) -> tuple[Picks, Mixture]:
    """The picks as places in this device's stacks, and the mixture as one of only those experts.

    The others become picks of the expert `routing.stacked`, which does not exist. Every device
    holds the shared experts, so they take the rows in turn.
    """
    routing, cut = mixture.routing, mixture.down.cut
    if cut is None or (held := len(mixture.down.data) - routing.shared) == routing.experts:
        return picks, mixture
    groups, own = routing.experts // held, dataclasses.replace(routing, experts=held)
    is_routed, rows = picks.experts < routing.experts, jnp.arange(len(picks.experts))[:, None]
    holder = jnp.where(is_routed, picks.experts // held, rows % groups)
    place = jnp.where(is_routed, picks.experts % held, picks.experts - routing.experts + held)
    places = jnp.where(holder == cut.rank // (cut.pieces // groups), place, own.stacked)
    return Picks(places, picks.weights), dataclasses.replace(mixture, routing=own)
