import jax
import pytest


@pytest.fixture(scope="module")
def unoptimised():
    """Programs that run once or twice take longer to optimise than to run."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
