import gzip
import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import Tally, decoding, json_files, read_prompts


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
    st.sampled_from([1, 7, 2**16]),
)
def test_a_file_reads_the_same_however_it_was_saved(
    read, prompts, layout, encoding, newline, margin, bare, zipped, chunk
):
    rows = prompts if bare else [{"id": None, " Prompt": prompt} for prompt in prompts]
    if layout == "lines":
        text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    else:
        text = json.dumps(rows, ensure_ascii=False, indent=2 if layout == "indented" else None)
    text += " " * 20  # Without a byte-order mark, a few bytes cannot show that they are UTF-16.
    data = (margin + text + margin).replace("\n", newline).encode(encoding)
    with mock.patch.object(json_files, "_CHUNK", chunk):
        assert read(gzip.compress(data) if zipped else data) == prompts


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
        ("What is it?", "line 1 .*--data-format lines"),
        ('"a"\n{"title": "b"}', "line 2 has no prompt, only .*title"),
        ('["a", ""]', "item 2 has an empty prompt"),
        ('{"prompt": ["a", "b"]}', "2 texts"),
        ('["a", "b"]\n"c"', "line 1 is a list"),
        ('{"prompt": "a", "context": ["b"]}', "context cannot be joined"),
        ("7", "line 1"),
        ('"a" "b"', "line 1 is cut"),
        ('{\n"id": 1,\n"prompt": a\n}', "line 3 is cut"),
        (b"PK\x03\x04", "workbook"),
        (bytes(1000), "binary"),
        (gzip.compress(b'"a"', mtime=0)[:12], "cannot be read"),
        ("[" * 100_000, "not JSON"),
        (gzip.compress(b'"a"\n' * 9, mtime=0)[:-9], "cannot be read"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_is_refused_with_its_place(read, data, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(data)


def test_a_tally_counts_bad_lines_and_reading_goes_on(read):
    tally = Tally()
    data = '{"prompt":\n"a" x\n"b"\n{"id": 1}\n"c"\n{"prompt": "世界'.encode()[:-1]
    assert read(data, tally=tally) == ["b", "c"]
    _, cut, nameless = tally.lines()
    assert tally.dropped == 4
    assert [f"line {number}" in cut for number in range(1, 7)] == [1, 1, 0, 0, 0, 1]
    assert "line 4 has no prompt" in nameless


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_that_is_cut_anywhere_keeps_its_whole_items(read, indent):
    rows = [{"prompt": "a"}, {"prompt": "é]", "n": [1.5e-7, True, None]}]
    text = json.dumps(rows, indent=indent)
    for end in range(text.index("}") + 1, len(text)):
        tally = Tally()
        assert read(text[:end], tally=tally) == ["a", "é]"][: text[:end].count("}")]
        assert tally.dropped == 1


def test_damage_within_an_array_is_an_error_even_with_a_tally(read):
    with pytest.raises(SpecjaxError, match="line 2 is cut"):
        read('["a",\n b,\n"c"]', tally=Tally())


def test_a_cut_archive_keeps_the_rows_before_the_cut(read):
    prompts, tally = [str(number**3) for number in range(3000)], Tally()
    data = gzip.compress("\n".join(map(json.dumps, prompts)).encode())
    found = read(data[: len(data) // 2], tally=tally)
    assert 500 < len(found) < 2000
    assert found == prompts[: len(found)]
    assert "cut or damaged" in tally.lines()[1]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.json", "[", '"{}",', '"a"]'),
        ("a.jsonl", "", '"{}"\n', ""),
        ("a.csv", "text\n", "{}\n", ""),
    ],
)
def test_memory_does_not_grow_with_the_file(write, name, start, row, end):
    path = write(start + row.format("x" * 4000) * 2000 + end, name)
    tracemalloc.start()
    count = sum(1 for _ in read_prompts(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count >= 2000
    assert peak < path.stat().st_size / 8


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_an_endless_row_is_refused(read, monkeypatch, name):
    monkeypatch.setattr(decoding, "LONGEST_ROW", 1000)
    with pytest.raises(SpecjaxError, match="line 2 starts a row of over"):
        read('"a"\n"' + "x" * 500_000, name, Tally())


def test_a_file_of_nothing_but_bad_rows_is_given_up_early(read):
    tally = Tally()
    with pytest.raises(SpecjaxError, match=r"None of the first 1,000 rows.*line 1 is cut"):
        read("Why?\n" * 100_000, tally=tally)
    assert tally.dropped == 1000
