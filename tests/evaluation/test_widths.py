import pytest

import specjax
from specjax.evaluation.widths import memory_by_width
from tests.sharding.models import write_family


def test_snapshots_add_a_state_for_each_node(tmp_path):
    write_family(tmp_path, "qwen3_5_moe")
    rows = memory_by_width(specjax.load(tmp_path, None, dtype="float32"), [7, 127])
    assert [row["nodes"] for row in rows] == [7, 16, 127, 256]
    state = 4 * (8 * 16 * 16)  # One linear layer's heads, in float32.
    assert rows[0]["snapshot_bytes"] - rows[0]["round_bytes"] == 8 * state
    assert rows[2]["round_bytes"] == pytest.approx(16 * rows[0]["round_bytes"], rel=0.1)
