"""The sampling kernels compile for each card, and hold no array as large as the logits."""

import jax

from pallas_kernels import History, Nodes, Sampler, Stop
from pallas_kernels.sampling.gpu.choose import choose_tokens
from pallas_kernels.sampling.gpu.cutoff import score_cutoff
from tests.gpu_compile.kernels import each_tile, on_each_card

Shape = jax.ShapeDtypeStruct
# Rows, nodes and the vocabulary.
CASES = {"tree": (1, 64, 151936), "step": (1, 1, 248320), "odd": (3, 200, 50257)}


@on_each_card(CASES, quick={"rtx4090": "step"})
def test_choose_tokens(case, card, report):
    batch, count, vocabulary = CASES[case]
    logits, rows = Shape(CASES[case], "f4"), Shape((batch,), "i4")
    request = Sampler.create(range(batch)), Stop.create(vocabulary, 1, batch=batch)
    history = History(Shape((batch, 4096), "i4"), rows, rows)
    nodes = Nodes(Shape((batch, count, count - 1), "i4"), Shape((batch, count), "i4"), rows)
    arguments, kernels = (logits, *request, history, nodes), ["scan_logits", "choose_tokens"]
    for _, program in each_tile(choose_tokens, card, report, *arguments, kernels=kernels):
        # Alone, log-probabilities that nobody asked for take a launch to clear.
        assert program.launches() <= 6 + (count > 1)
        assert program.temporary_bytes < 4 * logits.size + 8 * batch * vocabulary  # with the marks


@on_each_card(["tree", "odd"], quick={"a100": "odd"})
def test_score_cutoff(case, card, report):
    scores = Shape((64, CASES[case][-1]), "f4")
    filters = Shape((64,), "i4"), Shape((64,), "f4")
    for _, program in each_tile(score_cutoff, card, report, scores, *filters):
        assert program.launches() == 1
