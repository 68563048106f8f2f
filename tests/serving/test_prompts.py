"""A prompt has one reading, from Python and from a file, and its template has limits."""

import json
import shutil

import pytest

import specjax
from specjax import SpecjaxError
from specjax.data import read_prompts
from specjax.evaluation.rows import encode_rows
from specjax.text import renderer
from tests.support.checkpoints import edit_json

ASKED = {"role": "user", "content": "Rain?"}
TOOL = {"name": "sky", "parameters": {}}
CALLING = (
    "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{% for k, v in call.function.arguments | items %}"
    "{{ k }}={{ v }}{% endfor %}{% endfor %}<|end|>{% endfor %}<|start|>assistant\n"
)


def chat(content="Rain?", arguments=None):
    call = {"name": "sky", "arguments": arguments or {"city": "Oslo"}}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"function": call}]}
    return [{"role": "user", "content": content}, calling, ASKED]


def spelled(engine, prompt, **kwargs):
    return engine.model.tokenizer.spell(engine.encode(prompt, chat_template_kwargs=kwargs))


@pytest.mark.parametrize(
    ("prompt", "same"),
    [
        ("<|start|>user\nRain?<|end|><|start|>assistant\n", "Rain?"),
        ("<|start|>user\nRain?<|end|><|start|>assistant", "Rain?"),
        ("<|start|>user\nRain?<|end|>", "Rain?"),
        ([{"from": "human", "value": "Rain?"}], "Rain?"),
        (chat(content=[{"type": "text", "text": "Rain?"}]), chat()),
        (chat(arguments='{"city": "Oslo"}'), chat()),
    ],
)
@pytest.mark.parametrize("kwargs", [{}, {"chat_template": CALLING}], ids=["plain", "calling"])
def test_python_and_files_read_every_form_alike(plain, tmp_path, prompt, same, kwargs):
    (path := tmp_path / "p.jsonl").write_text(json.dumps({"prompt": prompt}))
    options = {"chat_template_kwargs": kwargs}
    (from_file,) = encode_rows(plain, read_prompts(path), options)
    assert plain.encode(prompt, **options) == from_file == plain.encode(same, **options)


def test_a_reply_that_a_templated_prompt_has_begun_is_kept(plain, tmp_path):
    begun = "<|start|>user\nRain?<|end|><|start|>assistant\nYes,"
    (path := tmp_path / "p.jsonl").write_text(json.dumps(begun))
    assert spelled(plain, begun) == begun
    assert list(encode_rows(plain, read_prompts(path), {})) == [plain.encode(begun)]


def test_tools_reach_the_prompt_whatever_the_template_knows_of_them(plain):
    def sky(city: str):
        """The weather.

        Args:
            city: Where.
        """

    for tools in ([TOOL], [{"type": "function", "function": TOOL}], [sky]):
        assert spelled(plain, chat(), tools=tools, chat_template=CALLING).startswith("[sky]<|start")
    text = spelled(plain, chat(), tools=[TOOL])
    assert text.startswith(f"<|start|>system\nYou may call these tools:\n{json.dumps(TOOL)}<|end|>")
    assert 'assistant\n{"name": "sky", "arguments": {"city": "Oslo"}}<|end|>' in text


def test_a_turn_that_the_template_leaves_out_is_refused(plain):
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content | upper }}{% endfor %}"
    assert spelled(plain, [ASKED], chat_template=only_users) == "RAIN?"
    with pytest.raises(SpecjaxError, match="leaves out, namely 'system'"):
        spelled(plain, [{"role": "system", "content": "Hi."}, ASKED], chat_template=only_users)


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"think": True}, {"add_generation_prompt": False}, {"continue_final_message": True}],
)
def test_the_text_is_that_of_transformers(plain, kwargs):
    messages = [ASKED, {"role": "assistant", "content": "é\u2028 "}]
    opens = {"add_generation_prompt": "continue_final_message" not in kwargs}
    backend = plain.tokenizer
    expected = backend.apply_chat_template(messages, tokenize=False, **opens | kwargs)
    assert spelled(plain, messages, **kwargs) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for",
        ),
        ("{{ 'a' * 2000000000 }}", "took over 256 MB"),
        ("{{ messages[0].content.center(2000000000) }}", "took over 256 MB"),
    ],
)
def test_a_template_is_stopped_at_its_limits(plain, tiny_folder, tmp_path, template, cause):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(SpecjaxError, match=f"The chat template of .* {cause}"):
        specjax.load(folder, None)
    assert spelled(plain, "hi") == "<|start|>user\nhi<|end|><|start|>assistant\n"


def test_an_interrupted_rendering_leaves_no_answer_for_the_next():
    own = renderer.Renderer()
    worker = own.start()

    def interrupt():
        raise KeyboardInterrupt

    def render(text):
        return own.render({"conversations": [[ASKED]], "chat_template": text}, str)

    worker.stdout.readline = interrupt
    with pytest.raises(KeyboardInterrupt):
        render("first")
    assert render("second") == "second" and worker.poll() is not None
