import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from specjax import SpecjaxError
from specjax.pictures import plots


def texts_of(svg):
    return ["".join(node.itertext()) for node in ElementTree.parse(svg).iterfind(".//{*}text")]


def test_names_stay_text_and_logarithms_are_plain_numbers(tmp_path):
    names = {
        "$\\nonsense$ <b>&": "$\\nonsense$ <b>&",
        "_own": " _own",
        "a\0\u202e": "a\\x00\\u202e",
    }
    with plots.figure(tmp_path / "plot.svg", 2, title="\x1b$x$") as (wide, narrow):
        for name in names:
            wide.loglog([1, 1000], [0.1, 10], label=plots.label(name))
        wide.legend()
        narrow.semilogy([0, 1], [25, 75])
    texts = texts_of(tmp_path / "plot.svg")
    assert {*names.values(), "\\x1b$x$", "1,000", "0.1", "40"} <= set(texts)
    assert not any("mathdefault" in text for text in texts)


def test_the_users_settings_neither_count_nor_change(tmp_path):
    def drawn():
        with plots.figure(tmp_path / "plot.svg") as (axes,):
            axes.plot([1, 2])
        return (tmp_path / "plot.svg").read_bytes()

    expected = drawn()
    with matplotlib.rc_context({"text.usetex": True, "figure.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        assert drawn() == expected
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def test_a_failure_leaves_the_last_file(tmp_path):
    (tmp_path / "plot.png").write_text("last")
    with pytest.raises(ZeroDivisionError), plots.figure(tmp_path / "plot.png") as (axes,):
        axes.xaxis.set_major_formatter(lambda *_: 1 / 0)
    assert (tmp_path / "plot.png").read_text() == "last"
    with pytest.raises(SpecjaxError, match=r"\.png, \.svg"), plots.figure(tmp_path / "plot.txt"):
        pass


def test_matplotlib_is_imported_only_to_plot_and_pyplot_never(tmp_path):
    program = """
import pathlib, sys, specjax.cli, specjax.pictures.plots as plots
assert "matplotlib" not in sys.modules
with plots.figure(pathlib.Path(sys.argv[1])): pass
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "plot.png"], check=True)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
