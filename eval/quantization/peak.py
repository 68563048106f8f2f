"""The work of a process whose memory is measured. Only a module of its own can be spawned."""

import resource

import jax

import specjax


def peak_memory(target: str, quantize: str) -> tuple[int, int]:
    """This process's peak after a plain reply, and the bytes of the weights. On Linux."""
    engine = specjax.load(target, None, dtype="bfloat16", quantize=quantize, prefix_cache_gb=0)
    engine.generate("Why is the sky blue?", max_new_tokens=16)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.target))
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, size
