import json

import jax
import numpy as np
from scipy.special import softmax

from specjax import cli
from specjax.core.tree import Tree
from specjax.evaluation import chimeras, intervals
from specjax.evaluation.replay import Replayer, record
from tests.evaluation.conftest import PROMPTS, TAPS
from tests.support.thorough import THOROUGH


def path_to(node, parents):
    return [] if node == 0 else [*path_to(parents[node], parents), node]


def slow_detect(tokens, parents, logits):
    """The chimeras among the nodes that have logits."""
    p, nodes = softmax(np.asarray(logits, float), axis=-1), range(len(logits))
    depth = [len(path_to(node, parents)) for node in nodes]
    return [
        i
        for i in nodes
        if depth[i] >= 2
        and p[parents[i], tokens[i]] < 0.01
        and any(
            p[j, tokens[i]] >= 0.1 for j in nodes if j != parents[i] and depth[j] == depth[i] - 1
        )
    ]


def slow_count(engine, text, drafts):
    """Each node's logits come from a pass over the text and the node's own path."""
    flagged = nodes = 0
    for anchor, tree, _ in drafts:
        tokens, parents, size = (np.asarray(part)[0] for part in tree)
        paths = [tokens[path_to(node, parents)].tolist() for node in range(size)]
        logits = [engine.logits(text[: anchor + 1] + path)[-1] for path in paths]
        flagged, nodes = flagged + len(slow_detect(tokens, parents, logits)), nodes + size - 1
    return flagged, nodes


def test_the_detector_equals_its_slow_twin():
    random, (batch, nodes) = np.random.default_rng(0), (40, 14)
    tokens = random.integers(6, size=(batch, nodes))
    parents = (random.random((batch, nodes)) * np.arange(nodes)).astype(int) - (
        np.arange(nodes) == 0
    )
    sizes, logits = random.integers(1, nodes + 1, batch), random.normal(0, 3, (batch, nodes, 6))
    logits[1::2][np.arange(nodes) >= sizes[1::2, None]] = np.nan
    found = np.asarray(jax.jit(chimeras.detect)(Tree(tokens, parents, sizes), logits))
    expected = [slow_detect(tokens[b], parents[b], logits[b, : sizes[b]]) for b in range(batch)]
    assert [np.flatnonzero(row).tolist() for row in found] == expected
    assert sum(map(len, expected)) > 10


@THOROUGH
def test_engines_are_counted_apart_at_shared_anchors(engine, reader):
    recording = record(engine, PROMPTS, TAPS, 0, temperature=1, max_new_tokens=40)
    anchors, expected = [], []
    for index in (4, 1):
        drafts = Replayer(engine, recording).drafts(index)[::-3]
        anchors += [(index, draft.anchor) for draft in drafts]
        expected += [slow_count(engine, PROMPTS[index] + recording.answer(index), drafts)]
    expected, chain = tuple(np.sum(expected, axis=0)), (0, 20 * len(anchors))
    found = chimeras.at_anchors([reader, engine], recording, anchors)
    assert list(map(chimeras.Count.pooled, found)) == [chain, expected]
    assert expected[0] > 0

    every = [(i, len(prompt) + step) for i, prompt in enumerate(PROMPTS) for step in range(39)]
    assert chimeras.sample_anchors(recording, 999) == every
    assert len(set(chimeras.sample_anchors(recording, 30)) & set(every)) == 30


@THOROUGH
def test_eval_pools_chimeras_over_its_rounds(engine, small_target, small_drafter, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(str, PROMPTS)))
    (tmp_path / "recipe.toml").write_text("chimeras = true")

    def run(*flags, drafter=small_drafter):
        model = [
            "--target",
            small_target,
            "--drafter",
            drafter,
            "--dtype",
            "float32",
            "--nodes",
            15,
        ]
        options = [
            "--prompts",
            tmp_path / "prompts.jsonl",
            "--max-new-tokens",
            9,
            "--temperature",
            1,
        ]
        return cli.main(["eval", *map(str, [*flags, *model, *options])]), *capsys.readouterr()

    recording = record(engine, PROMPTS, TAPS, 0, temperature=1, max_new_tokens=9)
    replayer = Replayer(engine, recording)
    counts = [
        slow_count(engine, prompt + recording.answer(index), replayer.drafts(index))
        for index, prompt in enumerate(PROMPTS)
    ]
    flagged, nodes = np.sum(counts, axis=0)
    low, high = intervals.tokens_per_round([replayer.rounds(i) for i in range(5)]).interval
    report = json.loads(run("--chimeras", "--json")[1])
    for figures in (report, *report["files"].values()):
        assert figures["chimera_rate"] == flagged / nodes > 0
        assert figures["tokens_per_round_interval"] == [low, high]
    table = run(tmp_path / "recipe.toml")[1]
    assert f"[{low:.2f}, {high:.2f}]" in table
    assert f"{flagged / nodes:.1%}" in table
    assert "chimera_rate" not in json.loads(run("--json")[1])

    assert "drafts no chimeras" in run("--chimeras", drafter="none")[2]
    (tmp_path / "recipe.toml").write_text("chimeras = 1")
    assert "true or false" in run(tmp_path / "recipe.toml")[2]
