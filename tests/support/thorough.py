"""Slow cases that add little to their neighbours, and would take CI past its time."""

import collections
import os

import pytest

THOROUGH = pytest.mark.skipif(
    not os.environ.get("SPECJAX_THOROUGH"), reason="more cases of the same; set SPECJAX_THOROUGH=1"
)


def thorough(*values):
    return pytest.param(*values, marks=THOROUGH)


def skip_surplus_cases(items):
    """Those past a test's `cases(n)`, and those of most variants of the CPU kernels.

    Each variant is a build of its own. This processor's best runs, and so does the commonest.
    """
    from pallas_kernels.cpu.build import VARIANTS, supported_variants

    rare, cases = set(VARIANTS) - {supported_variants()[0], "avx2"}, collections.defaultdict(list)
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in rare for value in values):
            item.add_marker(THOROUGH)
        elif (mark := item.get_closest_marker("cases")) and not item.get_closest_marker("skipif"):
            cases[item.function, mark.args[0]].append(item)
    for (_, count), own in cases.items():
        kept = own[::-1][:: max(len(own) // count, 1)][:count]
        for item in own:
            if item not in kept:
                item.add_marker(THOROUGH)
