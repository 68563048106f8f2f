"""Finds a verdict: in memory, in the cache folder, or by a check on the card."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh

from pallas_kernels.tuning import store
from pallas_kernels.tuning.contest import Clock, Contest, LostCardError, hold, summary
from pallas_kernels.tuning.verdicts import Trial, Verdict, agreed, from_json

logger = logging.getLogger(__name__)

Gather = Callable[[Any], list[Any]]
"""Gives each process's value, which travels as JSON."""

_PAUSE = 300.0  # After so many seconds without a check, the budget starts anew.
_FATAL = "ended the process that last checked it"


@dataclasses.dataclass(eq=False)
class Tuner:
    """Once checks have taken `budget` seconds, each tries only its likeliest candidate.

    It checks on local devices of one `platform`, and with `afresh` it ignores stored verdicts.
    """

    afresh: bool = False
    budget: float = 25.0
    platform: str = "gpu"
    clock: Clock = time.perf_counter

    def __post_init__(self) -> None:
        self.verdicts: dict[tuple[str, bool], Verdict] = {}
        self._lock = threading.Lock()  # Two checks at once would spoil each other's times.
        self._noticed: set[str] = set()
        self._checks, self._spent, self._ended = 0, 0.0, 0.0

    @property
    def device(self) -> Any:
        """The default device, if it is of the platform."""
        device = jax.config.values["jax_default_device"]
        device = device if hasattr(device, "platform") else jax.local_devices(backend=device)[0]
        return device if device.platform == self.platform else None

    def decide(
        self,
        case: Verdict,
        facts: str,
        candidates: Sequence[str],
        contest: Contest,
        gather: Gather | None = None,
    ) -> Verdict:
        """`case` with its trials. `facts` tell it from other cases of its name and shapes.

        With `gather`, all processes must ask for the same cases in the same order.
        """
        key, device = store.digest([case, facts]), self.device
        with self._lock:
            if known := self.verdicts.get((key, bool(gather))):
                return known
            pool = ThreadPoolExecutor(len(candidates) + 2)

            def submit(work: Callable[..., Any], *arguments: Any) -> Future:
                """A trace and a mesh belong to the thread that began them."""
                return pool.submit(_untraced, device, work, *arguments)

            try:
                name = store.digest([key, candidates, store.setting_of(device)])
                record = store.Record(name, candidates, afresh=self.afresh)
                verdict = self._find(case, record, candidates, contest, submit)
                if gather:
                    verdict = agreed(list(map(from_json, submit(gather, verdict).result())))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
            self.verdicts[key, bool(gather)] = verdict
            if verdict.faults:
                self.set_aside(case.name, verdict.faults[0].problem or "")
            elif verdict.unchecked:
                words = f"could not be checked ({verdict.unchecked}), so XLA runs for now."
                self._notice("unchecked", f"The GPU's {case.name} {words}")
            return verdict

    def set_aside(self, name: str, problem: str) -> None:
        self._notice(
            name,
            f"A variant of the GPU's {name} is set aside, as it {problem}. The text is not "
            "affected. Please report this, with the output of `specjax doctor`.",
        )

    def _find(
        self,
        case: Verdict,
        record: store.Record,
        candidates: Sequence[str],
        contest: Contest,
        submit: Callable[..., Future],
    ) -> Verdict:
        fatal, stored = record.fatal(), None if self.afresh else record.read()
        if stored and stored.choice not in fatal:
            return stored
        began, self._checks = self.clock(), self._checks + 1
        logger.info("Check %d on this card: %s of %s", self._checks, case.name, case.shapes)
        self._spent *= began - self._ended < _PAUSE
        names = [name for name in candidates if name not in fatal]
        names = names if self._spent < self.budget else names[:1]
        excluded = tuple(Trial(name, problem=_FATAL) for name in fatal)
        try:
            trials = hold(contest, names, record, submit, self.clock)
        except LostCardError as error:
            raise LostCardError(
                f"The GPU's {case.name} with {error}. Start again, and it will be set aside."
            ) from None
        except Exception as error:  # Memory has run out, or XLA itself has failed.
            return case._replace(trials=excluded, unchecked=summary(error))
        finally:
            self._ended = self.clock()
            self._spent += self._ended - began
        record.write(verdict := case._replace(trials=(*excluded, *trials)))
        return verdict

    def _notice(self, subject: str, message: str) -> None:
        """One for an operation, however many of its shapes and tiles are concerned."""
        if subject not in self._noticed:
            self._noticed.add(subject)
            logger.warning("%s", message)


# JAX keeps traces apart by this, so none that was made with one tuner's choices serves another.
_IN_USE: Any = jax.make_user_context(Tuner())
_SHARED: dict[Any, Gather] = {}


def current_tuner() -> Tuner | None:
    return _IN_USE.value


def using_tuner(tuner: Tuner | None) -> Any:
    """A context for this thread. With None every operation is XLA's, as suits `jax.eval_shape`."""
    return _IN_USE(tuner)


def kernel_choices() -> dict[str, str]:
    """For each case so far, a digest of what runs. A time that was measured depends on these."""
    tuner = current_tuner()
    if not (tuner and tuner.verdicts):
        return {}
    setting, verdicts = store.setting_of(tuner.device), tuner.verdicts.copy()
    return {key: store.digest([setting, found.choice]) for (key, _), found in verdicts.items()}


def tune_together(mesh: Mesh, gather: Gather) -> None:
    """From now on, the processes agree on whatever is traced for a mesh of this shape."""
    _SHARED[mesh.shape_tuple] = gather


def gather_for(meshes: Iterable[Any]) -> Gather | None:
    return next(filter(None, (_SHARED.get(mesh.shape_tuple) for mesh in meshes)), None)


def _untraced(device: Any, work: Callable[..., Any], *arguments: Any) -> Any:
    with using_tuner(None), jax.default_device(device):
        return work(*arguments)
