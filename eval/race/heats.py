"""The heats of `race.py`, in which each peer finds its fastest settings."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from eval.race.entries import Entry, Settings
from eval.race.report import Trial, prefill_speed, processor, speed
from eval.race.runners import Lap, Request, Runner, RunnerError, in_turn, warmed


def tuned(
    entries: Sequence[Entry], requests: Sequence[Request], path: Path
) -> tuple[list[Entry], list[Trial]]:
    """Each with all its settings, and all that were tried. The file has the heats already run."""
    stored, found, tried = json.loads(path.read_text()) if path.exists() else {}, {}, []
    digest = hashlib.sha256(json.dumps(requests).encode()).hexdigest()[:16]
    for entry in entries:
        settings = (found[entry.parent].settings if entry.parent else {}) | entry.settings
        for number, changes in enumerate(entry.heats, 1):
            if len(changes) == 1:
                settings = settings | changes[0]
                continue
            key = json.dumps([processor(), digest, settings, changes])
            # A heat in which nothing ran is tried again. Its entry is left to fail in the race.
            if not any(Trial(*fields).speed for fields in stored.get(key, ())):
                stored[key] = _heat(f"{entry.name} ({number})", settings, changes, requests)
                path.write_text(json.dumps(stored, indent=1))
            trials = [Trial(*fields) for fields in stored[key]]
            settings = settings | max(trials, key=lambda trial: trial.speed).change
            tried += trials
        found[entry.name] = entry._replace(settings=settings)
    return list(found.values()), tried


def _heat(
    name: str, settings: Settings, changes: Sequence[Settings], requests: Sequence[Request]
) -> list[Trial]:
    print(f"Heat: {name}", flush=True)
    runners: dict[int, Runner] = {}
    laps: list[list[Lap]] = [[] for _ in changes]
    with contextlib.ExitStack() as stack:
        for index, change in enumerate(changes):
            try:
                runners[index] = warmed(stack, settings | change, requests)
            except RunnerError as error:
                print(f"  failed  {change}: {error}")
        for number, request in enumerate(requests):
            for index in in_turn(list(runners), number):
                try:
                    laps[index].append(runners[index].lap(request))
                except RunnerError as error:
                    print(f"  failed  {changes[index]}: {error}")
                    del runners[index]
    trials = [Trial(name, change) for change in changes]
    prompt_tokens = sum(len(request.prompt) for request in requests)
    for index in runners:
        own = laps[index]
        trials[index] = Trial(name, changes[index], speed(own), prefill_speed(own, prompt_tokens))
        print(f"  {speed(own):6.1f}  {changes[index]}", flush=True)
    return trials
