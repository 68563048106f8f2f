"""Fault 29 with the marks of Gemma 4, whose templates have no generation tags."""

import json

import pytest
import tokenizers

from specjax import SpecjaxError
from specjax.data import Tally, Template
from specjax.text import Tokenizer
from specjax.training.dataset.examples import read_examples
from tests.support.checkpoints import edit_json, write_tokenizer
from tests.training.test_examples import chat

MARKS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", "<bos>"]
EMPTY_THOUGHT = "<|channel>thought\n<channel|>"
# Past thoughts are dropped. The large models' prompts close an empty one when thinking is off.
TEMPLATE = (
    "{{ bos_token }}{% if enable_thinking %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
    "{% for m in messages %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ m.content.split('<channel|>')[-1] | trim }}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n"
    "{% if large and not enable_thinking %}" + EMPTY_THOUGHT + "{% endif %}{% endif %}"
)
MODES = [{}, {"large": True}, {"large": True, "enable_thinking": True}]
THOUGHT = "<|channel>thought\nhm\n<channel|>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("gemma"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(MARKS)
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, bos_token="<bos>")
    return Tokenizer("gemma", folder, 266)


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(row, mode):
        """Each example's prompt as ids, and its supervised tokens as text."""
        (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
        limits = {"max_prompt_tokens": 300, "max_new_tokens": 99, "end_tokens": []}
        examples = read_examples(
            [str(path)], tokenizer, Tally(), keep_answers=True, template_kwargs=mode, **limits
        )
        return [(list(ids[:at]), tokenizer.spell(ids[at:])) for ids, at in examples]

    return read


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_exactly_the_replies_and_their_ends_are_supervised(read, tokenizer, mode):
    messages = chat("one?", "First.", "two?", "Second.")
    served = [Template(tokenizer, 300, mode).ids_of(messages[:end]) for end in (1, 3)]
    assert tokenizer.spell(served[1]).count("<bos>") == 1
    text = tokenizer.render(messages, mode | {"add_generation_prompt": False})
    for row in ({"messages": messages}, {"text": text}):
        assert read(row, mode) == [(served[0], "First.<turn|>"), (served[1], "Second.<turn|>")]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    "messages",
    [
        chat("a", f"{THOUGHT}yes"),
        chat("a", "<think>\nhm\n</think>\n\nyes"),
        chat("a", "yes", reasoning_content="hm"),
    ],
)
def test_thoughts_are_supervised_in_gemmas_own_marks(read, tokenizer, mode, messages):
    reply = THOUGHT * ("enable_thinking" in mode) + "yes<turn|>"
    assert read(messages, mode) == [(Template(tokenizer, 300, mode).ids_of("a"), reply)]


def test_a_mask_of_zeros_is_an_error(read, tokenizer):
    ids = Template(tokenizer, 300, {}).ids_of(chat("a", "b"))
    with pytest.raises(SpecjaxError, match="mask of zeros"):
        read({"input_ids": ids, "loss_mask": [0] * len(ids)}, {})


def test_a_replys_text_keeps_the_marks_of_its_thought(tokenizer):
    assert tokenizer.decode(tokenizer.tokenize(f"<bos>{THOUGHT}Yes.<turn|>")) == f"{THOUGHT}Yes."


# Calls, their results and the answer all share one turn of the model's.
WITH_TOOLS = (
    "{% if enable_thinking %}<|turn>system\n<|think|>\n<turn|>\n{% endif %}"
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ m.content }}<tool_response|>"
    "{% elif m.role != 'assistant' %}<|turn>{{ m.role }}\n{{ m.content }}<turn|>\n"
    "{% else %}{% if loop.previtem.role != 'tool' %}<|turn>model\n{% endif %}"
    "{% for c in m.tool_calls %}call:{{ c.function.name }}<|end|>"
    "{% else %}{{ m.content }}<turn|>\n{% endfor %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}"
)


@pytest.mark.parametrize("thinks", [False, True])
def test_an_answer_after_a_tool_is_the_answer(read, tokenizer, thinks):
    def calling(name):
        call = {"role": "assistant", "thinking": "hm", "tool_calls": [{"name": name}]}
        return call, {"role": "tool", "content": "wet"}

    last = {"role": "assistant", "thinking": "hm", "content": "A coat."}
    row = {"messages": [*chat("Rain?"), *calling("sky"), *calling("map"), last]}
    mode = {"chat_template": WITH_TOOLS, "enable_thinking": thinks}
    examples = read(row | {"tools": [{"name": "sky"}]}, mode)
    assert "[sky]" in tokenizer.spell(examples[0][0])
    for (_, reply), text in zip(examples, ("call:sky", "call:map", "A coat."), strict=True):
        assert reply.startswith(THOUGHT * thinks + text)
