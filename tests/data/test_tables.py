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
from specjax.data import Reading, Tally, read_prompts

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
        ("question\nWhy?", "a.txt", ["Why?"]),
        ('Prompt\r\n"Hello, you"\r\nWhy?\r\n', "a.txt", ["Hello, you", "Why?"]),
        ('id,prompt\n1,"a, b"\n2,c\n', "a.txt", ["a, b", "c"]),
        ("Title\t\n\t\nid\tprompt\n1\ta\n", "a.txt", ["a"]),
        ('{"prompt": "a"}\n{"prompt": "b"}', "a.txt", ["a", "b"]),
        ('"a\\nb"\n"c"', "a.txt", ["a\nb", "c"]),
        ('{"prompt": "a"}\n', "a.csv", ["a"]),
        ("Why?\ntext\nQuestion, or not?", "a.txt", ["Why?", "text", "Question, or not?"]),
        ("Input,,\nid,prompt,category\n1,a,x", "a.csv", ["a"]),
        ("Input,,\nsubtitle,,\n,,\nid,prompt,category\n1,a,x", "a.csv", ["a"]),
        ("Input\nid,prompt\n1,a", "a.csv", ["a"]),
        ("Text\nprompt\na", "a.csv", ["a"]),
        ("Say a.\nInput\tOutput\nb", "a.txt", ["Say a.", "Input\tOutput", "b"]),
        ("Go\nProblem, solved\nHi, you", "a.txt", ["Go", "Problem, solved", "Hi, you"]),
        ("```csv\nprompt\na\n```", "a.csv", ["a"]),
        ("a \t\n b", "a.txt", ["a", " b"]),
        ("prompt\na\nSay it, text", "a.csv", ["a", "Say it, text"]),
        ("Question,Text\n1,Why?", "a.csv", ["Why?"]),
        ('prompt,completion\n"Hi, you", there\nWhy?, So.\n', "a.csv", ["Hi, you", "Why?"]),
        ('id\tprompt\n1\t"Hi", she said\n', "a.tsv", ['"Hi", she said']),
        ('id, prompt\n1, "a, b"\n2, c', "a.csv", ["a, b", "c"]),
        ("id,prompt\n1,a\n\ufeffid,prompt\n2,b\n\x1a", "a.csv", ["a", "b"]),
        (saved([["messages"], [json.dumps(ASKED)], [repr(ASKED)]]), "a.csv", [ASKED, ASKED]),
        (saved([["prompt"], [json.dumps(ASKED)], ["[1, 2]"]]), "a.csv", [ASKED, "[1, 2]"]),
        ("prompt,id\n" + "x" * 200_000 + ",1", "a.csv", ["x" * 200_000]),
    ],
    ids=lambda value: ascii(value[:20]) if isinstance(value, str) else "",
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
        ("prompt,category\nHello, how are you?\n", "line 2 may have a prompt that is cut"),
        ("prompt,category\nIs 1,000 a cube?\n", "line 2 may have a prompt that is cut"),
        ("Why?\nQuestion\nHow?", "line 1 names no column"),
        ('prompt,kind\n"Why?,a\nHow?,b\nA nail of 5",c\n', "line 2 seems to have a stray quote"),
        ("Question,Text\nQ1,Why?", "line 2 has two prompts.*--prompt-column"),
    ],
    ids=range(13),
)
def test_an_ambiguous_table_is_refused_with_its_place(read, data, cause):
    with pytest.raises(SpecjaxError, match=cause):
        read(data, "a.csv")


def test_a_stray_quote_never_swallows_rows(read):
    rows = [f"{number},a\n" for number in range(1000)]
    rows[20] = '20,"a\n'
    with pytest.raises(SpecjaxError, match=r"line 22 .* stray quote, which runs to line 1001"):
        read("id,prompt\n" + "".join(rows), "a.csv", Tally())
    assert read('id,prompt\n1,a\n2,"b', "a.csv", tally := Tally()) == ["a"]
    assert tally.dropped == 1


@pytest.mark.parametrize(
    ("data", "name", "settings", "prompts"),
    [
        ("Question,Text\nQ1,Why?", "a.csv", {"prompt_column": "TEXT"}, ["Why?"]),
        (
            "Question,Text\nQ1,Why?",
            "a.csv",
            {"prompt_column": ["text", "question"]},
            ["Why?\n\nQ1"],
        ),
        ("id;Frage\n1;Warum?", "a.csv", {"prompt_column": "frage"}, ["Warum?"]),
        ("prompt,category\nHello, chat\n", "a.csv", {"prompt_column": "prompt"}, ["Hello"]),
        ("Question, please\nWhy?", "a.txt", {"data_format": "lines"}, ["Question, please", "Why?"]),
        ("Größe".encode("cp850"), "a.txt", {"encoding": "CP850"}, ["Größe"]),
    ],
)
def test_a_flag_settles_what_is_ambiguous(write, data, name, settings, prompts):
    rows = read_prompts(write(data, name), None, Reading.of(settings))
    assert [row.prompt for row in rows] == prompts


def test_a_first_line_that_may_be_a_header_is_refused(read):
    with pytest.raises(SpecjaxError, match=r"may be a table's header or a prompt.*--data-format"):
        read("Question, please\nWhy?", "a.txt")


def test_the_reader_says_once_what_it_took(tmp_path, caplog):
    for name in "ab":
        text = f"id,instruction,input,output\n1,Où est {name} ?,là-bas,x\n2,b,,y\n"
        (tmp_path / f"{name}.csv").write_text(text, "cp1252")
    with caplog.at_level("INFO"):
        assert len(list(read_prompts(tmp_path))) == 4
    assert caplog.messages == [
        f"{tmp_path / 'a.csv'}: read as csv in cp1252, with prompts from instruction, input, and "
        "without id. First prompt: 'Où est a ?\\n\\nlà-bas'"
    ]


def test_arrows_json_type_is_parsed(tmp_path):
    chat = [*ASKED, {"role": "assistant", "content": "no", "name": "n"}, *ASKED]
    cells = pyarrow.array(map(json.dumps, chat), pyarrow.json_())
    columns = {"messages": pyarrow.ListArray.from_arrays([0, 3], cells)}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert [row.prompt for row in read_prompts(tmp_path / "a.parquet")] == [chat]


@pytest.mark.parametrize(
    "writer", [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_file, pyarrow.ipc.new_stream]
)
def test_columnar_files_lose_the_nulls_that_their_schema_added(tmp_path, writer):
    tools = [[{"name": "f", "parameters": {name: 1}}] for name in "ab"] * 150
    chats = [[*ASKED, {"role": "assistant", "content": "no", "name": "n"}]] * 300
    table = pyarrow.table({"Messages": chats, "tools": tools, "states": [b"\xff"] * 300})
    with writer(str(tmp_path / "shard"), table.schema) as file:
        file.write_table(table)
    rows = list(read_prompts(tmp_path / "shard"))
    assert [(row.prompt, [row.tools[0]["function"]]) for row in rows] == [(ASKED, t) for t in tools]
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
