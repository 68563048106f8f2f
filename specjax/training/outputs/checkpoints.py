"""Orbax checkpoints of a run. An earlier one is removed only once the next is whole."""

import dataclasses
import errno
import os
import re
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from jax.sharding import Mesh

from specjax.errors import SpecjaxError
from specjax.training.parallel import state_shardings
from specjax.training.step import TrainState


@dataclasses.dataclass
class Position:
    """How far a run is. `progress` goes from 0 to 1 and sets the learning rate."""

    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    skipped: int = 0  # passes that were not finite
    anchors: int = 0


class Checkpoints:
    """The state is stored as a list of arrays, so it opens whatever optax calls its fields."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        # Orbax's default, OCDBT, saves nothing that it can restore under a path with brackets.
        handlers = {
            "state": ocp.StandardCheckpointHandler(use_ocdbt="[" not in str(self._folder)),
            "position": ocp.JsonCheckpointHandler(),
        }
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def exist(self) -> bool:
        return self._manager.latest_step() is not None

    def save(self, state: TrainState, position: Position) -> None:
        if position.step == self._manager.latest_step():
            return
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(_named(state)),
            position=ocp.args.JsonSave(dataclasses.asdict(position)),
        )
        try:
            self._manager.save(position.step, args=items, force=True)
        except ValueError as error:  # This is how TensorStore reports a failed write.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else str(error)
            raise OSError(errno.EIO, cause, str(self._folder)) from error

    def restore(self, like: TrainState, mesh: Mesh | None = None) -> tuple[TrainState, Position]:
        """`like` has the shapes. Each device reads its own slices, whichever devices wrote them."""
        default = jax.device_put(0).sharding
        layout = state_shardings(like, mesh) if mesh else jax.tree.map(lambda _: default, like)
        shapes = jax.tree.map(
            lambda x, to: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=to), like, layout
        )
        wanted = _named(shapes)
        items = ocp.args.Composite(
            state=ocp.args.StandardRestore(wanted), position=ocp.args.JsonRestore()
        )
        try:
            found: Any = self._manager.restore(self._manager.latest_step(), args=items)
        except Exception as error:  # Orbax and TensorStore raise many kinds.
            raise SpecjaxError(
                f"The checkpoint in {self._folder} is damaged ({str(error)[:200]}). Restore it, or "
                "delete that folder to train again from the start."
            ) from None
        state = jax.tree.unflatten(jax.tree.structure(like), [found.state[k] for k in wanted])
        return state, Position(**found.position)

    def close(self) -> None:
        self._manager.close()


def _named(state: TrainState) -> dict[str, Any]:
    return {f"{index:05d}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
