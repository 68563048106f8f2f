"""The GPU kernels in Pallas's interpreter, which raises on races and on reads out of bounds."""

import pytest

from pallas_kernels.common.backend import has_mosaic

collect_ignore_glob = [] if has_mosaic() else ["*"]


@pytest.fixture(scope="session")
def real_costs():
    """In place of the suite's, which imports Flax. Flax may not work with the newest JAX."""
