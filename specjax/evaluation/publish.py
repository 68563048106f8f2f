"""The files that `specjax eval` leaves in its folder."""

import logging
import warnings
from pathlib import Path

from specjax.evaluation import charts, sheets, store

logger = logging.getLogger(__name__)

FORMAT = 1
_NO_GLYPH = "Glyph "
_CHARTS = {"speed": charts.speed, "acceptance": charts.acceptance, "memory": charts.memory}


def publish(report: sheets.Report, folder: Path, plots: str) -> None:
    """`plots` is their extension."""
    page = sheets.as_markdown(report) + "\n## Plots\n"
    page += "".join(f"\n![{name}]({name}.{plots})\n" for name in _CHARTS)
    store.keep(folder / "report.json", report, indent=1)
    store.write(folder / "report.csv", lambda file: file.write(sheets.as_csv(report)))
    store.write(folder / "report.md", lambda file: file.write(page.encode()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH)
        for name, draw in _CHARTS.items():
            path = folder / f"{name}.{plots}"
            try:
                draw(report, path)
            except OSError as error:
                raise store.not_written(path, error) from None
    for text in (str(warning.message) for warning in caught):
        if not text.startswith(_NO_GLYPH):
            logger.warning("%s", text)
        elif plots != "svg":
            logger.warning("The plots' font lacks letters of a method's name. Use --plots svg.")
    logger.info("Wrote report.json, report.csv, report.md and three plots to %s", folder)
