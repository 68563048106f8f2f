import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import read_prompts

ASKED = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(data, name="prompts.jsonl"):
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [row.prompt for row in read_prompts(folder / name)]

    return read


@given(
    st.lists(
        st.text(st.sampled_from('a "\\\n\r\u2028\u0085é👩[{'), min_size=1), min_size=1, max_size=4
    ),
    st.sampled_from(["lines", "array", "indented"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    st.sampled_from(["", "\n"]),
    st.booleans(),
    st.booleans(),
)
def test_a_file_reads_the_same_however_it_was_saved(
    read, prompts, layout, encoding, newline, margin, bare, zipped
):
    rows = prompts if bare else [{"id": None, " Prompt": prompt} for prompt in prompts]
    if layout == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        text = json.dumps(rows, ensure_ascii=False, indent=2 if layout == "indented" else None)
    data = (margin + text + margin).replace("\n", newline).encode(encoding)
    assert read(gzip.compress(data) if zipped else data) == prompts


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "hi", "answer": "no"}, "hi"),
        ({"prompt": None, "turns": ["hi", "again"]}, "hi"),
        ({"instruction": "hi", "input": "there", "output": "no"}, "hi\n\nthere"),
        ({"instruction": "hi", "context": ""}, "hi"),
        ({"question": "hi", "context": "there"}, "hi\n\nthere"),
        ({"system": "S", "prompt": "hi"}, [{"role": "system", "content": "S"}, *ASKED]),
        ({"input_ids": [0, 5]}, [0, 5]),
        ([0, 5], [0, 5]),
        (ASKED, ASKED),
        ({"prompt": ASKED}, ASKED),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, ASKED),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "no"}]},
            ASKED,
        ),
    ],
)
def test_the_shapes_of_a_row(read, row, prompt):
    assert read(json.dumps(row)) == [prompt]


def test_plain_text_has_a_prompt_on_each_line(read):
    assert read('\ufeff{"a"\r\n\r\n two\u2028three', "p.TXT") == ['{"a"', " two\u2028three"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("\n", "no prompts"),
        ("[]", "no prompts"),
        ('"a"\n\n{"prompt": "b', "line 3 is cut"),
        ('{"prompt": "a\n"b"', "line 1 is cut"),
        ('[\n"a",\n"b" "c"]', "line 3 is cut"),
        ("What is it?", r"line 1 .*\.txt"),
        ('"a"\n{"title": "b"}', "line 2 has no prompt, only .*title"),
        ('["a", ""]', "item 2 has an empty prompt"),
        ('{"prompt": ["a", "b"]}', "2 texts"),
        ('["a", "b"]\n"c"', "line 1 is a list"),
        ('{"prompt": "a", "context": ["b"]}', "context cannot be joined"),
        ("7", "line 1"),
        ("[" * 100_000, "not JSON"),
        ('"é"'.encode("cp1252"), "not UTF-8"),
        (gzip.compress(b'"a"\n' * 9)[:-9], "cannot be read"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_is_refused_with_its_place(read, data, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(data)


def test_a_table_is_refused(read):
    with pytest.raises(SpecjaxError, match="is a table"):
        read("prompt\nhi", "prompts.csv")
