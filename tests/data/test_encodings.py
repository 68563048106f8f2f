import os
import threading

import pytest

from specjax import SpecjaxError
from specjax.data import read_prompts

WESTERN = [
    "10 µm",
    "café",
    "naïve",
    "È già lì",
    "Convert 20°C to °F",
    "¿Qué tal?",
    "What’s “this” — €5?",
]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in WESTERN),
        ("Dlaczego niebo jest błękitne? Wyjaśnij proszę.", "cp1250"),
        ("Gökyüzü neden mavidir? Açıklayınız lütfen.", "cp1254"),
        ("Wie groß ist die Straße für Fußgänger?", "mac-roman"),
        ("Почему небо голубое?", "cp1251"),
        ("空はなぜ青いのですか？", "cp932"),
        ("为什么天空是蓝色的？", "gbk"),
        *(("a \x1b[0m é", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
    ],
)
@pytest.mark.parametrize("before", [0, 20_000])
def test_an_encoding_is_found_wherever_it_first_shows(read, text, encoding, before):
    prompts = ["Why is the sky blue?"] * before + [text]
    assert read("\n".join(prompts).encode(encoding), "a.txt") == prompts


@pytest.mark.parametrize(
    ("first", "second"),
    [("utf-8", "utf-16"), ("utf-8", "utf-16-le"), ("utf-8", "cp1252"), ("cp1252", "utf-8")],
)
@pytest.mark.parametrize("counts", [(1, 1), (1, 300), (100, 1)])
def test_a_file_in_two_encodings_is_refused(read, first, second, counts):
    parts = zip((first, second), counts, strict=True)
    data = b"".join(("Où est le café ?\n" * count).encode(name) for name, count in parts)
    with pytest.raises(SpecjaxError, match=r"partly in UTF|not in the file's encoding"):
        read(data, "a.txt")


def test_a_pipe_reads_like_a_file(tmp_path):
    os.mkfifo(pipe := tmp_path / "a.txt")
    writer = threading.Thread(target=pipe.write_text, args=("Où est le café ?\n", "cp1252"))
    writer.start()
    assert [row.prompt for row in read_prompts(pipe)] == ["Où est le café ?"]
    writer.join()
