import pytest

import specjax
from tests.support.checkpoints import DRAFTER, write_drafter, write_target

# With few tokens to choose from, even a random drafter is often right.
SMALL = {"vocab_size": 12, "num_hidden_layers": 3}


@pytest.fixture(scope="package")
def small_target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(scope="package")
def small_drafter(tmp_path_factory):
    return write_drafter(
        tmp_path_factory.mktemp("small_drafter"),
        **{**SMALL, "num_hidden_layers": 1, "num_target_layers": 3},
        dflash_config={
            **DRAFTER["dflash_config"],
            "mask_token_id": 11,
            "target_layer_ids": [2, 1, 2],
        },
    )


@pytest.fixture(scope="package")
def engine(small_target, small_drafter):
    return specjax.load(small_target, small_drafter, dtype="float32", nodes=15)
