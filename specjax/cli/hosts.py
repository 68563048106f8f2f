"""Joins the processes of a command that runs on several hosts."""

import logging
import os
import re

import jax

from specjax.errors import SpecjaxError

logger = logging.getLogger(__name__)

VARIABLE = "SPECJAX_HOSTS"


def join_hosts() -> None:
    """Join the hosts that the environment names. Call this before JAX is asked for a device."""
    if not (text := os.environ.get(VARIABLE)) or jax.distributed.is_initialized():
        return
    found = re.fullmatch(r"([^\s,]+:([0-9]{1,5})),([0-9]{1,6}),([0-9]{1,6})", text)
    if not found or not 0 < int(found[2]) < 2**16 or int(found[4]) >= int(found[3]):
        raise SpecjaxError(
            f"{VARIABLE} must be the first host and a free port of it, the number of processes, "
            f"and this one's number from 0, as in first-host:1234,2,0, not {text!r}."
        )
    logger.info("Waiting for all %s processes at %s", found[3], found[1])
    # That service would swallow SIGTERM, and wait for a program that asks it.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        found[1], int(found[3]), int(found[4]), cluster_detection_method="deactivate"
    )
