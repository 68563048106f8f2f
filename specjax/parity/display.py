"""A `Comparison` as text and as HTML."""

import html
import itertools
import math
from typing import Any

from specjax.pictures.glyphs import inert, visible

KINDS = {"tie": "rounding tie", "routing": "likely routing tie", "fault": "fault"}
_DIFFERENCES_SHOWN = 3


def as_text(comparison: Any) -> str:
    lines, width = [_title(comparison)], max(len(check.name) for check in comparison.checks)
    for against, checks in itertools.groupby(comparison.checks, lambda check: check.against):
        lines += ["", f"Against {against}"]
        for check in checks:
            lines.append(f"  {_verdict(check):4}  {check.name:{width}}  {check.summary}")
            lines += [f"          {line}" for line in _details(check)]
    lines += ["", *_notes(comparison), _conclusion(comparison)]
    return "\n".join(map(visible, lines))


def as_html(comparison: Any) -> str:
    def cell(*lines: str, style: str = "", tag: str = "td") -> str:
        text = "<br>".join(map(_escape, lines))
        return f'<{tag} style="text-align:left;vertical-align:top;{style}">{text}</{tag}>'

    rows = ["".join(cell(title, tag="th") for title in ("", "Against", "Check", "Found"))]
    for check in comparison.checks:
        style = f"font-weight:bold;color:{'#2e9448' if check.passed else '#d9363e'}"
        cells = cell(check.against), cell(check.name), cell(check.summary, *_details(check))
        rows.append(cell(_verdict(check), style=style) + "".join(cells))
    notes = "<br>".join(map(_escape, _notes(comparison)))
    return inert(
        f"<p>{_escape(_title(comparison))}</p>"
        f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        f"<p>{notes}</p><p><b>{_escape(_conclusion(comparison))}</b></p>"
    )


def _title(comparison: Any) -> str:
    narrow = f" with {kind} weights" if (kind := comparison.setup.get("quantize")) else ""
    return (
        "{target} in {dtype}{narrow}, {drafter} with {nodes} nodes, {kernels} kernels on {device}"
    ).format(**comparison.setup, narrow=narrow)


def _verdict(check: Any) -> str:
    return "ok" if check.passed else "FAIL"


def _details(check: Any) -> list[str]:
    """The first differences, faults before ties."""
    lines, ordered = [], sorted(check.differences, key=lambda found: found.kind != "fault")
    for found in ordered[:_DIFFERENCES_SHOWN]:
        ours, theirs = (
            "the end" if token is None else f"{text!r} ({token})"
            for token, text in ((found.token, found.text), (found.expected, found.expected_text))
        )
        seed = "" if found.seed is None else f", seed {found.seed}"
        margin = f", margin {found.margin:.2g}" * math.isfinite(found.margin)
        lines.append(
            f"prompt {found.prompt}{seed}, token {found.position}: {ours} for {theirs}{margin}: "
            f"{KINDS[found.kind]}"
        )
    return lines + [f"and {len(ordered) - len(lines)} more"] * (len(ordered) > len(lines))


def _notes(comparison: Any) -> list[str]:
    notes = list(comparison.notes)
    if found := comparison.divergence:
        notes.append(
            f"From the wide model: mean KL divergence {found.kl:.2g}, and the same likeliest token "
            f"at {found.agreement:.1%} of {found.positions} positions."
        )
    if not (comparison.tokens_per_round and comparison.speedup):
        return notes
    speed = (
        f"{comparison.tokens_per_round:.2f} tokens per round, and {comparison.speedup:.2f} times "
        f"the speed of {comparison.setup['baseline']} on these few replies."
    )
    return [*notes, speed]


def _conclusion(comparison: Any) -> str:
    if comparison.passed:
        return "Passed: no difference beyond rounding."
    check = next((check for check in comparison.checks if check.first_divergence), None)
    if check:
        return f"MISMATCH: first diverges from {check.against} at {check.first_divergence}."
    names = dict.fromkeys(check.name for check in comparison.checks if not check.passed)
    return f"MISMATCH in: {', '.join(names)}. No layer diverges."


def _escape(text: str) -> str:
    return html.escape(visible(text))
