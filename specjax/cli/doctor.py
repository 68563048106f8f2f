"""`specjax doctor`."""

import dataclasses
import traceback
from collections.abc import Sequence

from specjax.cli.flags import Loading, parse
from specjax.cli.terminal import write
from specjax.doctor.examination import examine
from specjax.drafters.options import Drafting
from specjax.errors import cause_of
from specjax.evaluation.engines import open_engine

_DESCRIPTION = "The exit status is 1 if a kernel fails or disagrees with XLA."


@dataclasses.dataclass
class Flags:
    pass


def run(arguments: Sequence[str], summary: str) -> int:
    groups = {"model": Loading, "drafting": Drafting}
    _, given = parse("doctor", f"{summary} {_DESCRIPTION}", arguments, Flags, groups)
    try:
        report = examine(open_engine(given)[0])
    except Exception as error:  # Python would exit with 1, which here means a failed check.
        if cause_of(error):
            raise
        traceback.print_exc()
        return 3
    write(f"{report}\n")
    return 0 if report.passed else 1
