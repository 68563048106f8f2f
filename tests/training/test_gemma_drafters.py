"""Drafters for Gemma 4 in training: an assistant, and those that borrow the target's head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax import SpecjaxError, core
from specjax.checkpoints.stored import StoredWeights
from specjax.drafters import DFlash
from specjax.drafters.checkpoint import draft_head, open_drafter
from specjax.drafters.losses import Objective
from specjax.drafters.search import Search
from specjax.drafters.stepwise.assistant import Assistant
from specjax.drafters.stepwise.clustered import ORDERING
from specjax.training import train
from specjax.training.plan import make_plan
from specjax.training.recipe import Recipe
from tests.drafters.test_losses import ANCHORS, TEXTS, XLA, batch_of
from tests.support.checkpoints import DRAFTER, write_drafter, write_json
from tests.support.core import padded, prefilled
from tests.support.gemma import follow, torch, transformers, write_assistant, write_gemma
from tests.support.slow import dflash_hidden
from tests.support.thorough import THOROUGH
from tests.training.test_run import SHAPES, write_prompts


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    target, assistant = (tmp_path_factory.mktemp("edge") for _ in range(2))
    models = write_gemma(target, "edge"), write_assistant(assistant, "edge")
    return target, assistant, models, specjax.load(target, None, dtype="float32")


@THOROUGH
def test_an_assistant_trains_on_the_passes_of_decoding(edge):
    _, folder, models, plain = edge
    files = open_drafter(folder, plain.target.config, None)
    drafter = Assistant(StoredWeights(XLA, files.tensors), files.config, Search(7))
    drafter.tabulate(plain.target, None, training=True)
    batch = batch_of(plain.target, drafter.taps)
    _, states = jax.jit(Assistant.unrolled, static_argnums=3)(drafter, plain.target, batch, 2)
    for row, text in enumerate(TEXTS):
        for place, anchor in enumerate(ANCHORS[row]):
            _, expected = follow(*models, text[: anchor + 1].tolist(), [int(text[anchor + 1])])
            np.testing.assert_allclose(states[row, place], expected, atol=1e-3)


@pytest.mark.parametrize("is_clustered", [True, False])
@pytest.mark.cases(1)
def test_an_assistants_loss_has_the_logits_of_decoding(edge, tmp_path, is_clustered):
    write_assistant(tmp_path, "edge", use_ordered_embeddings=is_clustered)
    target = edge[-1].target
    files = open_drafter(tmp_path, target.config, None)
    drafter = Assistant(StoredWeights(XLA, files.tensors), files.config, Search(7))
    x = jax.random.normal(jax.random.key(0), (1, 3, files.config.hidden_size))
    expected, columns = drafter._score(target, x, jnp.array([3], jnp.int32))
    criterion = drafter._criterion(draft_head(target, np.arange(264), XLA))
    found = criterion.logits(criterion.shared | {"norm": drafter.norm.operand.weight}, x)
    found = np.take_along_axis(found, columns, axis=-1) if is_clustered else found
    np.testing.assert_allclose(found, expected, atol=1e-4)


@THOROUGH
def test_an_assistant_is_fine_tuned_and_transformers_loads_it(edge, tmp_path):
    target, folder, _, plain = edge
    files = {"data": write_prompts(tmp_path / "p.jsonl", 4), "store": tmp_path / "store"}
    settings = {"target": target, "out": (out := tmp_path / "out"), **SHAPES, **files}
    settings |= {"kind": "mtp", "init": folder, "steps": 80, "learning_rate": 0.02}
    with pytest.raises(SpecjaxError, match="draft_vocabulary would have no effect"):
        train(**settings, draft_vocabulary=100)
    train(**settings, eval_every=999)

    engine = plain.with_drafter(out, nodes=7)
    reply = engine.generate("1 1 1 ", max_new_tokens=24)
    untrained = plain.with_drafter(folder, nodes=7).generate("1 1 1 ", max_new_tokens=24)
    assert reply.tokens_per_round > 1.4 * untrained.tokens_per_round
    text = engine.encode("1 1 1 ") + reply.tokens
    assert engine.logits(text).argmax(-1)[-25:-1].tolist() == reply.tokens

    before, after = (load_file(path / "model.safetensors") for path in (folder, out))
    assert after.keys() == before.keys() and after[ORDERING].dtype == np.int64
    kept = {name for name, x in after.items() if np.array_equal(x, before[name].astype(x.dtype))}
    assert kept == {ORDERING, "model.embed_tokens.weight"}
    _, report = transformers.Gemma4AssistantForCausalLM.from_pretrained(
        out, output_loading_info=True
    )
    assert not any(report.values())


@pytest.mark.parametrize(
    ("stated", "is_ours", "scale", "cap"),
    [
        ({}, False, 1, None),
        ({"input_embedding_scale": 2.0, "final_logit_softcapping": 2}, False, 2, 2),
        ({}, True, 48**0.5, 3),  # as specjax saved them before it stated both
        ({"input_embedding_scale": 1}, True, 1, None),
    ],
)
@pytest.mark.cases(2)
def test_a_block_drafter_has_the_scale_and_the_cap_that_it_states(
    edge, tmp_path, stated, is_ours, scale, cap
):
    """As in z-lab's class, which reads the target's rows and head without its scale and cap."""
    _, _, (model, _), plain = edge
    folder = write_drafter(tmp_path, num_target_layers=5, **stated)
    target, text = plain.target, TEXTS[0]
    if is_ours:
        write_json(folder / "training.json", {"format": 1, "target_fingerprint": "0"})
    decoding, anchor = plain.with_drafter(folder, nodes=7).drafter, ANCHORS[0][1]
    with torch.no_grad():
        streams = model(torch.tensor(text[None, :anchor]), output_hidden_states=True).hidden_states
        ids = [text[anchor], *[decoding.config.mask_token_id] * decoding.config.depth]
        block = scale * model.model.embed_tokens.weight[torch.tensor(ids)].numpy()
        table = model.lm_head.weight.numpy()
    taps = np.concatenate([streams[tap + 1][0].numpy() for tap in decoding.taps], axis=-1)
    tensors = load_file(folder / "model.safetensors")
    uncapped = dflash_hidden(tensors, DRAFTER, taps, block, [None, None], [False, False]) @ table.T
    expected = cap * np.tanh(uncapped[1:] / cap) if cap else uncapped[1:]
    assert np.abs(3 * np.tanh(uncapped / 3) - uncapped).max() > 0.5

    request = core.Sampler.create(), core.Stop.create(264, 5)
    state = prefilled(target, decoding, *request, *padded([text[:anchor]]), 64)
    given = state.draft, target, state.cache.length, jnp.array([text[anchor]], jnp.int32)
    np.testing.assert_allclose(
        jax.jit(DFlash.draft_logits)(decoding, *given)[0], expected, atol=1e-3
    )

    files = open_drafter(folder, target.config, None)
    training = DFlash(StoredWeights(XLA, files.tensors), files.config, Search(7))
    batch, head = batch_of(target, decoding.taps), draft_head(target, np.arange(264), XLA)
    batch = batch._replace(anchors=batch.anchors[:, 1:2], anchor_count=jnp.array([1, 0]))
    objective = Objective("hard", 1.0, "uniform", 1.0, 2**20, remat=False)
    loss = jax.jit(DFlash.loss, static_argnums=4)(training, target, head, batch, objective)
    labels = text[anchor + 1 :][: len(expected)]
    chances = jax.nn.log_softmax(expected)[np.arange(len(labels)), labels]
    assert float(loss.total / loss.weight) == pytest.approx(-float(chances.mean()), abs=1e-3)


def test_a_new_drafter_states_its_targets_scale_and_cap(edge, tmp_path):
    def stated(init):
        config = edge[-1].target.config
        files = init and open_drafter(init, config, None)
        draft = make_plan(Recipe(steps=1), config, files).config["dflash_config"]
        return draft["input_embedding_scale"], draft.get("final_logit_softcapping")

    assert stated(None) == (48**0.5, 3)
    assert stated(write_drafter(tmp_path, num_target_layers=5)) == (1, None)
