import csv
import gzip
import io
import json

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from specjax import SpecjaxError
from specjax.data import Tally, read_prompts

ASKED = [{"role": "user", "content": "hi"}]


def saved(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


@given(
    st.lists(st.text('a ,;\t"\n\u2028').map("x{}é€".format), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "sep={}\r\n", "My prompts{}\r\n\r\n"]),
    st.sampled_from(["a.csv", "A.TSV", "a.Csv.GZ"]),
    st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(
    read, prompts, separator, encoding, top, name, alone
):
    if encoding == "cp1252":
        prompts = [prompt.replace("\u2028", "") for prompt in prompts]
    rows = [["ID", " Prompt"], *enumerate(prompts), ["", ""]]
    text = top.format(separator) + saved([row[alone:] for row in rows], separator)
    data = text.encode(encoding)
    assert read(gzip.compress(data) if name.endswith("GZ") else data, name) == prompts


@pytest.mark.parametrize(
    ("data", "name", "prompts"),
    [
        ('id\tQuestion\r\n1\t"a\nb"\r\n'.encode("utf-16"), "a.txt", ["a\nb"]),
        ("Question\r\nWhy?\r\n".encode("utf-16"), "a.txt", ["Why?"]),
        ("question\nWhy?", "a.txt", ["question", "Why?"]),
        ('id, prompt\n1, "a, b"\n2, c', "a.csv", ["a, b", "c"]),
        ("id,prompt\n1,a\n\ufeffid,prompt\n2,b\n\x1a", "a.csv", ["a", "b"]),
        (saved([["messages"], [json.dumps(ASKED)], [repr(ASKED)]]), "a.csv", [ASKED, ASKED]),
        (saved([["prompt"], [json.dumps(ASKED)], ["[1, 2]"]]), "a.csv", [ASKED, "[1, 2]"]),
        ("prompt,id\n" + "x" * 200_000 + ",1", "a.csv", ["x" * 200_000]),
    ],
    ids=range(8),
)
def test_the_quirks_of_tables(read, data, name, prompts):
    assert read(data, name) == prompts


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("Why?\nHow?", r"line 1 names no column of prompts: 'Why\?'"),
        ("id,kind,body\n1,text,a\n2,text,b", "line 1 names no column"),
        ("prompt,PROMPT\na,b", "line 1 has two columns named prompt"),
        ('id,prompt\n1,"a\nb"\n2,c, d', "line 4 has too many cells"),
        ('id,prompt\n1,"a\n2,b\n3,"c"\n', "line 2 .* stray quote, which runs to line 4"),
        ("prompt,answer\na,b\nc", "line 3 is cut"),
        ("instruction,input\n,a passage", "line 2 has an empty prompt"),
        ("prompt\n", "no prompts"),
        ("prompt\nпривет".encode("cp1251"), "line 2 is not UTF-8"),
    ],
    ids=range(9),
)
def test_an_ambiguous_table_is_refused_with_its_place(read, data, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(data, "a.csv")


def test_a_table_that_ends_within_a_cell_loses_that_row(read):
    tally = Tally()
    assert read('id,prompt\n1,a\n2,"b\nc', "a.csv", tally) == ["a"]
    assert tally.dropped == 1


@pytest.mark.parametrize(
    "writer", [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_file, pyarrow.ipc.new_stream]
)
def test_columnar_files_lose_the_nulls_that_their_schema_added(tmp_path, writer):
    tools = [[{"name": "f", "parameters": {name: 1}}] for name in "ab"] * 150
    chats = [[*ASKED, {"role": "assistant", "content": "no", "name": "n"}]] * 300
    table = pyarrow.table({"Messages": chats, "tools": tools, "image": [b"\xff"] * 300})
    with writer(str(tmp_path / "shard"), table.schema) as file:
        file.write_table(table)
    rows = list(read_prompts(tmp_path / "shard"))
    assert [(row.prompt, row.tools) for row in rows] == [(ASKED, tool) for tool in tools]
    assert rows[-1].place.endswith("shard, row 300")


def test_a_wrong_parquet_file_is_refused(read):
    def parquet(column):
        pyarrow.parquet.write_table(pyarrow.table({column: ["a"]}), file := io.BytesIO())
        return file.getvalue()

    for data, cause in [
        (parquet("prompt")[:-9], "cut or damaged"),
        (parquet("title"), "no column of prompts, only .*title"),
        ("version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ('"a"', "not a parquet file"),
    ]:
        with pytest.raises(SpecjaxError, match=cause):
            read(data, "a.PARQUET")
