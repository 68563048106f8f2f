"""The files that `specjax eval` leaves in its folder. It replaces only those that it wrote."""

import contextlib
import hashlib
import json
import logging
import tempfile
import warnings
from pathlib import Path

from specjax.errors import SpecjaxError, check_format
from specjax.evaluation import charts, sheets, store

logger = logging.getLogger(__name__)

FORMAT = 1
MEASUREMENTS = "measurements"
PLOT_FORMATS = ("png", "svg", "pdf")
_WRITTEN = f"{MEASUREMENTS}/written.json"  # for each file, the digests that it may have
_NO_GLYPH = "Glyph "
_CHARTS = {"speed": charts.speed, "acceptance": charts.acceptance, "memory": charts.memory}


def check_folder(folder: Path, plots: str) -> dict[str, list[str]]:
    """Refuse a folder in which `publish` would replace a file of the user's, or an edited one."""
    written = store.read(folder / _WRITTEN) if folder.is_dir() else {}
    if not isinstance(written, dict):
        written = _written_without_a_list(folder)
    for name in ("report.json", "report.csv", "report.md", *(f"{c}.{plots}" for c in _CHARTS)):
        path = folder / name
        if path.exists() and not (path.is_file() and _digest(path) in written.get(name, ())):
            cause = "was changed after" if name in written else "is not from"
            raise SpecjaxError(
                f"{path} {cause} an earlier evaluation, and this one would replace it. Move it, "
                "or name another folder as out."
            )
    return written


def publish(report: sheets.Report, folder: Path, plots: str) -> None:
    """Write the report's pages and plots. `plots` is the plots' file extension."""
    try:
        with tempfile.TemporaryDirectory(prefix=".report-", dir=folder) as scratch:
            for name, content in _pages(report, plots).items():
                Path(scratch, name).write_bytes(content)
            _draw(report, Path(scratch), plots)
            files, written = sorted(Path(scratch).iterdir()), check_folder(folder, plots)
            # Until all are in place, a file may be the old one or the new.
            either = {f.name: [_digest(f), *written.get(f.name, ())] for f in files}
            store.keep(folder / _WRITTEN, written | either)
            for file in files:
                file.replace(folder / file.name)
            store.keep(folder / _WRITTEN, written | {name: own[:1] for name, own in either.items()})
    except OSError as error:
        raise store.not_written(folder, error) from None
    logger.info("Wrote report.json, report.csv, report.md and three plots to %s", folder)


def _pages(report: sheets.Report, plots: str) -> dict[str, bytes]:
    page = sheets.as_markdown(report) + "\n## Plots\n"
    page += "".join(f"\n![{name}]({name}.{plots})\n" for name in _CHARTS)
    return {
        "report.json": f"{json.dumps(report, indent=1)}\n".encode(),
        "report.csv": sheets.as_csv(report),
        "report.md": page.encode(),
    }


def _draw(report: sheets.Report, folder: Path, plots: str) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH)
        for name, draw in _CHARTS.items():
            draw(report, folder / f"{name}.{plots}")
    for text in (str(warning.message) for warning in caught):
        if not text.startswith(_NO_GLYPH):
            logger.warning("%s", text)
        elif plots != "svg":
            logger.warning("The plots' font lacks letters of a method's name. Use --plots svg.")


def _written_without_a_list(folder: Path) -> dict[str, list[str]]:
    """Recognize our files in a folder without `written.json`, by rendering its report again."""
    report, written = store.read(folder / "report.json"), {}
    with contextlib.suppress(AttributeError, KeyError, TypeError, IndexError, OSError):
        if "specjax" in report["versions"]:
            check_format(folder / "report.json", report["format"], FORMAT)
            for plots in PLOT_FORMATS:
                for name, content in _pages(report, plots).items():
                    written.setdefault(name, []).append(hashlib.sha256(content).hexdigest())
            for path in (folder / f"{name}.{plots}" for name in _CHARTS for plots in PLOT_FORMATS):
                if path.is_file() and b"atplotlib" in path.read_bytes():
                    written[path.name] = [_digest(path)]
    return written


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
