"""Where a run's examples come from: its data, and the prompts that the target adds to that."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from pallas_kernels import make_writable
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.serving.options import Options
from specjax.sharding.hosts import broadcast, fail_together
from specjax.text import Tokenizer
from specjax.training.dataset import magpie
from specjax.training.dataset.store import WRITTEN, Store, TokenRow, folder_of
from specjax.training.dataset.store_keys import inputs_of, open_store
from specjax.training.hosts import check_shared
from specjax.training.outputs.folder import Record
from specjax.training.recipe import Recipe

logger = logging.getLogger(__name__)

_WRITING_SHARE = 0.15  # of `minutes`, at most
_SEEDS_APART = 2**20  # So a run that skips examples gets other prompts.


@dataclasses.dataclass
class Supply:
    """`sources` identifies the target and the data. `engine` loads the target when it must."""

    root: Path
    recipe: Recipe
    record: Record
    options: Options
    tokenizer: Tokenizer
    sources: Mapping[str, Any]
    mesh: Mesh | None
    engine: Callable[[], Engine]
    report: Callable[[float], None] = lambda share: None

    @functools.cached_property
    def data(self) -> Store | None:
        """The store of the data alone."""
        if not self.recipe.store:
            with fail_together(self.mesh):
                _check_writable(self.root)
        check_shared(self.root, "store", self.mesh)
        if not self.recipe.data:
            return None
        given = self.recipe, self.record.plan, self.options, self.tokenizer, self.sources
        with fail_together(self.mesh):
            store = open_store(self.root, *given, self.record.reader)
        for line in store.report:
            logger.info("%s", line)
        return store

    @property
    def given(self) -> int:
        return len(self.data.examples) if self.data else 0

    @functools.cached_property
    def lacking(self) -> int:
        """The prompts that the target is to write."""
        count = max(self.record.plan.least_examples - self.given, 0)
        if count and not magpie.opening(self.tokenizer, self.options.chat_template_kwargs):
            if not self.given or self.recipe.write_prompts:
                raise SpecjaxError(
                    "The target can write prompts only under a chat template that takes a user's "
                    "message alone, and has none. Give all the prompts: --data FILE."
                )
            return 0
        return count

    @property
    def folder(self) -> Path:
        """That of `store`, which need not exist yet."""
        return folder_of(self.root, self._inputs) if self.lacking else self.store.folder

    @functools.cached_property
    def store(self) -> Store:
        """Written prompts lie between the data that is trained on and the data that is held out."""
        if self.data and not self.lacking:
            return self.data
        exists = broadcast((self.folder / "store.json").exists(), self.mesh)
        rows = list(self.data.examples.rows()) if self.data else []
        cut = len(rows) - min(self.record.plan.held_out, len(rows) // 4)
        rows[cut:cut] = [] if exists else self._write()
        with fail_together(self.mesh):
            return Store(self.root, self._inputs, lambda: rows, list)

    @property
    def _inputs(self) -> dict[str, Any]:
        plan = self.record.plan
        own = {"reader": self.record.reader, WRITTEN: self.lacking, "held_out": plan.held_out}
        return inputs_of(self.recipe, plan, self.options, self.sources) | own

    def _write(self) -> list[TokenRow]:
        """A resumed run whose store is lost needs as many as it had, however long they take."""
        plan, given, began = self.record.plan, self.given, time.monotonic()
        seconds = _WRITING_SHARE * 60 * (plan.minutes or math.inf)
        least = max(3 * plan.held_out, (self.record.examples or 0) + plan.held_out)

        def goes_on(count: int) -> bool:
            spent = (time.monotonic() - began) / seconds
            self.report(min(max(count / self.lacking, spent), 1))
            return given + count < least or broadcast(spent < 1, self.mesh)

        written = magpie.write_prompts(
            self.engine(),
            self.options.chat_template_kwargs,
            self.lacking,
            first_words=("",) if given else magpie.MIXED_TOPICS,
            first_seed=_SEEDS_APART * (self.recipe.skip_examples or 0),
            max_prompt_tokens=plan.max_prompt_tokens,
            batch=plan.answer_batch,
            goes_on=goes_on,
        )
        if not given and len(written) < min(self.lacking, 3):
            raise SpecjaxError("The target writes no usable prompts. Give some: --data FILE.")
        return written


def _check_writable(store: Path) -> None:
    try:
        make_writable(store)
    except OSError as error:
        raise SpecjaxError(
            f"Answers cannot be kept in {store} ({error.strerror}). Name a folder for them with "
            "--store, or set SPECJAX_CACHE."
        ) from None
