"""The heats of the race, in which each peer finds its fastest settings."""

import hashlib
import itertools
import json
import os
from collections.abc import Sequence
from pathlib import Path

from eval.race.entries import Brief, Entry, Settings
from eval.race.report import Trial, prefill_speed, speed
from eval.race.runners import Request, run_in_turns
from specjax.doctor.limits import processor
from specjax.machine import free_bytes


def tuned(
    entries: Sequence[Entry], requests: Sequence[Request], path: Path
) -> tuple[list[Entry], list[Trial]]:
    """The entries with their fastest settings, and every trial. `path` keeps finished heats."""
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
                some = requests[:1] if isinstance(changes, Brief) else requests
                stored[key] = _heat(f"{entry.name} ({number})", settings, changes, some)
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
    trials = {str(change): Trial(name, change) for change in changes}
    entries = [Entry(str(change), settings | change) for change in changes]
    prompt_tokens = sum(len(request.prompt) for request in requests)
    # All that take turns are in memory together.
    size = os.path.getsize(settings["model"]) if "model" in settings else 0
    most = max(int(0.8 * free_bytes() / (1.3 * size + 1e9)), 2)
    groups = (entries[first : first + most] for first in range(0, len(entries), most))
    for entry, laps, *_ in itertools.chain(*(run_in_turns(some, requests) for some in groups)):
        speeds = speed(laps), prefill_speed(laps, prompt_tokens)
        trials[entry.name] = Trial(name, trials[entry.name].change, *speeds)
        print(f"  {speed(laps):6.1f}  {entry.name}", flush=True)
    return list(trials.values())
