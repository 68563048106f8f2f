"""Training drafters: `train(target=..., data=..., out=...)`."""

import time
from collections.abc import Callable
from typing import Any

Progress = Callable[[str, float, str], None]
"""Is called with the stage, the share of it that is done, and a short status."""


def train(*, progress: Progress | None = None, **settings: Any) -> dict[str, Any]:
    """Train a drafter. The settings are the flags of `specjax train`, under their Python names.

    Returns what `training.json` in the folder `out` records, with `tokens_per_round` among it.
    """
    # Orbax and optax take seconds to import, and every command imports `training.recipe`.
    from specjax.training.run import run_job

    return run_job(settings, progress or (lambda *_: None), time.monotonic())
