"""The store's files under interruption, and the batches drawn from them."""

import collections
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.training.dataset.batches import Batches
from specjax.training.dataset.store import FeatureFile, Store, TokenRow, TokenTable

ROWS = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40)), min_size=2, max_size=12)


def rows_of(sizes):
    """Row `i` counts up from `1000 * i`."""
    return [TokenRow(1000 * i + np.arange(p + a), p) for i, (p, a) in enumerate(sizes)]


def contents(table):
    return [(table[i].tokens.tolist(), table[i].prompt_length) for i in range(len(table))]


def cut(path, share, least):
    data = path.read_bytes()
    path.write_bytes(data[: least + int(share * (len(data) - least))])


@settings(max_examples=40)
@given(ROWS, st.floats(0, 1), st.sampled_from(["tokens", "index", "vectors"]))
def test_a_cut_write_loses_and_repeats_no_row(sizes, share, last):
    rows = rows_of(sizes)
    vectors = [np.stack([row.tokens] * 3, axis=1).astype(np.uint16) for row in rows]
    with tempfile.TemporaryDirectory() as name:
        paths = {kind: Path(name) / f"t.{kind}" for kind in ("tokens", "index", "vectors")}
        table = TokenTable(Path(name) / "t")
        features = FeatureFile(paths["vectors"], table, 3, np.dtype("<u2"))
        table.append(rows[:1])
        features.append(vectors[:1])
        before = {kind: path.stat().st_size for kind, path in paths.items()}
        table.append(rows[1:])
        features.append(vectors[1:])
        # The files are written in this order, so those after the cut one are as they were.
        for kind in list(paths)[list(paths).index(last) :]:
            cut(paths[kind], share if kind == last else 0, before[kind])
        if rest := rows[len(table) :]:
            table.append(rest)
        if rest := vectors[len(features) :]:
            features.append(rest)
        assert contents(table) == [(row.tokens.tolist(), row.prompt_length) for row in rows]
        assert [features[i].tolist() for i in range(len(features))] == [v.tolist() for v in vectors]


def test_a_store_is_read_once_shuffled_and_versioned(tmp_path):
    rows = rows_of([(2, 1)] * 2000)

    def broken():
        yield from rows[:1500]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path, {"a": 1}, broken, list)
    Store(tmp_path, {"a": 1}, lambda: rows, lambda: ["report"])
    store = Store(tmp_path, {"a": 1}, broken, list)
    firsts = [tokens[0] // 1000 for tokens, _ in contents(store.examples)]
    assert sorted(firsts) == list(range(2000)) != firsts
    assert store.report == ["report"]

    cut(store.folder / "examples.tokens", 0.5, 0)
    with pytest.raises(SpecjaxError, match=r"examples\.tokens is cut"):
        contents(store.examples)
    (store.folder / "store.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SpecjaxError, match="format 2"):
        Store(tmp_path, {"a": 1}, broken, list)


def test_format_1_opens(tmp_path):
    (tmp_path / "t.tokens").write_bytes(bytes.fromhex("05000000 06000000 07000100"))
    (tmp_path / "t.index").write_bytes(bytes.fromhex("0100000000000000 01000000 02000000"))
    assert contents(TokenTable(tmp_path / "t")) == [([6, 65543], 1)]


@settings(max_examples=40)
@given(ROWS, st.integers(1, 12), st.integers(0, 9))
def test_a_sweep_spreads_anchors_over_the_answers(sizes, anchors, seed):
    sizes = [*sizes, (3, 2)]
    with tempfile.TemporaryDirectory() as name:
        table = TokenTable(Path(name) / "t")
        table.append(rows_of(sizes))
        batches, again = (Batches(table, len(sizes), anchors, seed, iter) for _ in "ab")
        seen = collections.defaultdict(list)
        for number in range(batches.per_sweep, 2 * batches.per_sweep):
            (given,), _ = batches.take(range(number, number + 1), 1)
            row = given.features.rows[0][0].number
            chosen = given.anchors[0, : given.anchor_count[0]].tolist()
            assert len(set(chosen)) == len(chosen)
            assert given.tokens[0, 0] == 1000 * row
            seen[row] += chosen
        assert np.array_equal(
            next(again.take(range(number, number + 1), 1)[0]).anchors, given.anchors
        )
    for row, (prompt, answer) in enumerate(sizes):
        assert set(seen[row]) <= set(range(prompt, prompt + answer - 1))
        assert len(set(seen[row])) >= answer - 1 - anchors / 2
    assert batches.too_short == sum(answer == 1 for _, answer in sizes)


def test_answers_of_one_token_are_an_error(tmp_path):
    table = TokenTable(tmp_path / "t")
    table.append(rows_of([(4, 1)] * 3))
    with pytest.raises(SpecjaxError, match="nothing to learn"):
        Batches(table, 3, 4, 0, None)
