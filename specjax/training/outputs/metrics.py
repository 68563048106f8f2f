"""A run's metrics, as JSON lines and as TensorBoard events."""

import collections
import contextlib
import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event  # pyright: ignore[reportAttributeAccessIssue]
from tensorboardX.record_writer import RecordWriter

from specjax.atomic import replacing


class Metrics:
    """Opening drops what came after `step`, which a resumed run is about to repeat."""

    def __init__(self, folder: Path, step: int) -> None:
        self.path = folder / "metrics.jsonl"
        self.path.touch()
        (folder / "tensorboard").mkdir(exist_ok=True)
        self._events = RecordWriter(str(folder / "tensorboard" / "events.out.tfevents.specjax"))
        self._events.write(Event(file_version="brain.Event:2").SerializeToString())
        with replacing(self.path) as partial, self.path.open() as old, partial.open("w") as new:
            for line in old:
                with contextlib.suppress(ValueError):  # A line may have been cut.
                    if (values := json.loads(line))["step"] <= step:
                        new.write(json.dumps(values) + "\n")
                        self._write_event(values)

    def write(self, values: Mapping[str, Any]) -> None:
        """Numbers and lists of them, with a `step`. A number that is not finite becomes null."""
        values = {"time": round(time.time(), 3)} | {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in values.items()
        }
        with self.path.open("a") as file:
            file.write(json.dumps(values) + "\n")
        self._write_event(values)
        self._events.flush()

    def recent(self, name: str, count: int) -> list[Any]:
        """The last values of a figure, those of earlier attempts at the run included."""
        with self.path.open() as file:
            lines = collections.deque((line for line in file if f'"{name}"' in line), count)
        return [json.loads(line)[name] for line in lines]

    def close(self) -> None:
        with contextlib.suppress(OSError):  # All was flushed, unless the disk is full.
            self._events.close()

    def _write_event(self, values: Mapping[str, Any]) -> None:
        event = Event(step=values["step"], wall_time=values["time"])
        for name, value in values.items():
            if isinstance(value, list):
                for position, entry in enumerate(value, 1):
                    event.summary.value.add(tag=f"{name}/{position:02d}", simple_value=entry)
            elif value is not None and name not in ("step", "time"):
                event.summary.value.add(tag=name, simple_value=value)
        self._events.write(event.SerializeToString())
