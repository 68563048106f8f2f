"""SmolLM2-135M-Instruct from the hub. `specjax compare` is the long form of this."""

import pytest

import specjax
from tests.manual.pages import ROOT, examples

pytestmark = pytest.mark.hub
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is 17 times 3?\n\n1. Think.\n2. Answer.",
    "Repeat exactly: The café by the harbour opens at seven and closes when the last boat is in.",
]


def test_float32_gives_transformers_tokens_with_and_without_a_drafter(caplog):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    shipped = specjax.load(MODEL, dtype="float32", nodes=15)
    assert not [record for record in caplog.records if record.name.startswith("specjax")]
    for engine in (shipped.with_drafter(None), shipped, shipped.with_drafter("lookup")):
        for prompt in PROMPTS:
            messages = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert engine.encode(prompt) == ids
            expected = model.generate(torch.tensor([ids]), max_new_tokens=24)[
                0, len(ids) :
            ].tolist()
            reply = engine.generate(prompt, max_new_tokens=24)
            assert reply.tokens == expected
            assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
    assert reply.tokens_per_round > 2

    # A drafter that knows nothing gives 1.
    reply = shipped.generate("Why is the sky blue?", max_new_tokens=48)
    assert reply.tokens_per_round > 1.5


def test_the_readmes_example_runs_on_the_real_model(capsys):
    exec("\n".join(examples(ROOT / "README.md")), {})
    assert "sky" in capsys.readouterr().out
