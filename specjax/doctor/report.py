"""The doctor's findings, as text for a bug report, which names no user and no folder."""

import contextlib
import dataclasses
import getpass
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from pallas_kernels import Trial, Verdict, thread_count, uses_cpu_kernels, versions
from specjax.doctor.limits import processor
from specjax.doctor.rounds import RoundTime
from specjax.engine import Engine
from specjax.pictures.glyphs import visible

_VARIABLES = ("SPECJAX_KERNELS", "SPECJAX_THREADS", "XLA_FLAGS")


@dataclasses.dataclass(frozen=True)
class Report:
    """`times` are of a plain step, and then of a drafted round if the engine drafts."""

    engine: Engine
    verdicts: list[Verdict]
    bandwidth: float
    context: int
    times: list[RoundTime]

    @property
    def passed(self) -> bool:
        return not any(verdict.faults for verdict in self.verdicts)

    def __str__(self) -> str:
        sections = self._setup(), self._kernels(), self._speed(), [self._conclusion()]
        return "\n\n".join("\n".join(map(visible, lines)) for lines in sections if lines)

    def _setup(self) -> list[str]:
        engine, device = self.engine, jax.local_devices()[0]
        packages = {name: _version(name) for name in ("specjax", "flax")} | versions()
        facts = [processor()]
        if uses_cpu_kernels(engine.kernels):
            facts += [f"{thread_count()} threads"]
        if device.platform != "cpu":
            facts += [f"compute capability {getattr(device, 'compute_capability', 'unknown')}"]
            facts += [" ".join(device.client.platform_version.split())]
        if engine.mesh:
            facts += [f"{axis}={size}" for axis, size in engine.mesh.shape.items()]
            facts += [f"processes={jax.process_count()}"]
        name = engine.model.checkpoint.name if engine.model.checkpoint else "unnamed"
        name = Path(name).resolve().name if os.path.exists(name) else name
        config, members = engine.target.config, getattr(engine.drafter, "members", [engine.drafter])
        python = platform.python_version()
        rows = {
            "versions": ", ".join(f"{package} {version}" for package, version in packages.items()),
            "system": f"{platform.system()} {platform.machine()}, Python {python}",
            "device": ", ".join(facts),
            "target": f"{anonymous(name)}, {len(config.layers)} layers of {config.hidden_size}, "
            f"{engine.dtype}",
            "drafter": " + ".join(type(member).__name__ for member in members),
            "kernels": engine.kernels,
        }
        settings = [f"{name}={anonymous(x)}" for name in _VARIABLES if (x := os.environ.get(name))]
        return [*(f"{title:10}{text}" for title, text in rows.items()), *settings]

    def _kernels(self) -> list[str]:
        chooses = not uses_cpu_kernels(self.engine.kernels)
        return [line for verdict in self.verdicts for line in _lines(verdict, chooses=chooses)]

    def _speed(self) -> list[str]:
        def speed(one: RoundTime) -> str:
            return f"{_duration(one.seconds)}, {one.share_of(self.bandwidth):.0%} of the bandwidth"

        step, *rounds = self.times
        return [
            f"bandwidth {self.bandwidth / 1e9:.1f} GB/s",
            f"step      {speed(step)}, with {self.context} tokens cached",
            *(
                f"round     {speed(x)}, {x.seconds / step.seconds:.2f} steps for {x.drafts} drafts"
                for x in rounds
            ),
        ]

    def _conclusion(self) -> str:
        if names := dict.fromkeys(verdict.name for verdict in self.verdicts if verdict.faults):
            is_used = uses_cpu_kernels(self.engine.kernels)
            remedy = "Set SPECJAX_KERNELS=xla" if is_used else "What failed is set aside"
            return f"FAILED: {', '.join(names)}. {remedy}. Please report this."
        if not self.verdicts:
            return "No kernel of specjax's own was checked."
        unchecked = sum(bool(verdict.unchecked) for verdict in self.verdicts)
        return (
            f"{len(self.verdicts) - unchecked} of {len(self.verdicts)} checks ran, and all passed."
        )


def anonymous(text: str) -> str:
    """Without the folders of any path, and without the user's name."""
    if len(home := os.path.expanduser("~")) > 1:
        text = text.replace(home, "/~")
    text = re.sub(r"(?<![\w.-])[~.]*/(?:[^\s/]+/)*", "", text)
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return text


def _lines(verdict: Verdict, *, chooses: bool) -> Iterator[str]:
    """The CPU kernels run whatever their times."""
    yield f"{verdict.name}: {verdict.shapes}"
    if verdict.unchecked:
        yield f"  not checked: {anonymous(verdict.unchecked)}"
    for trial in verdict.trials:
        state = "chosen" if chooses and trial.name == verdict.choice else "ok"
        yield f"  {'FAILED' if trial.problem else state:7}{_figures(trial)}".rstrip()


def _figures(trial: Trial) -> str:
    time = "" if trial.seconds is None else _duration(trial.seconds)
    error = "" if trial.error is None else f"error {trial.error:.1e}"
    return f"{time:>10}  {error:15}{trial.name} {anonymous(trial.problem or '')}"


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
