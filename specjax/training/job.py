"""A recipe with its files: everything that is checked and planned before the target is loaded."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from pallas_kernels import cache_folder, make_writable
from specjax import cache
from specjax.data import data_files
from specjax.data.sources import check_apart
from specjax.drafters import Plain, sidecars
from specjax.drafters.block.config import with_target_scales
from specjax.drafters.checkpoint import open_drafter
from specjax.drafters.stepwise.mtp import declares_head
from specjax.engine import Engine, Model
from specjax.errors import SpecjaxError
from specjax.serving.model import TargetFiles
from specjax.serving.options import NOT_IMPLEMENTED
from specjax.sharding.hosts import broadcast, check_same, fail_together, leads
from specjax.sharding.mesh import DATA, make_mesh, replica_count
from specjax.training import estimate
from specjax.training.dataset.corpus import Corpus, split
from specjax.training.dataset.digests import checkpoint_digest, digest, target_digest
from specjax.training.dataset.store import Store, TokenRow
from specjax.training.dataset.store_keys import READER, open_store
from specjax.training.files import read_versioned, size_of
from specjax.training.hosts import check_shared
from specjax.training.initial import choose_mask_token
from specjax.training.outputs.folder import RESIZABLE, Record, RunFolder, identify
from specjax.training.plan import Plan, draft_tokens, make_plan, round_up
from specjax.training.recipe import SAMPLING, Recipe

logger = logging.getLogger(__name__)


class TrainingJob:
    def __init__(self, recipe: Recipe, *, states_needs: bool = True) -> None:
        self.recipe, self.mesh = recipe, (mesh := _training_mesh(recipe))
        out = Path(recipe.out or "").expanduser()
        self._root = Path(recipe.store).expanduser() if recipe.store else cache_folder("store")
        with fail_together(mesh):
            self.folder = RunFolder(out, self._root, mesh)
            for source in recipe.data or ():
                _check_source(Path(source).expanduser(), {"out": out, "store": self._root})
            self._files = files = TargetFiles(recipe.target)
            self.init = None
            if recipe.init:
                self.init = open_drafter(recipe.init, files.config, files.checkpoint)
            elif recipe.kind == "mtp" and declares_head(files.checkpoint):
                logger.info("This trains a new head. --init mtp fine-tunes the target's own.")
            plan = make_plan(recipe, files.config, self.init)
            if states_needs:  # Before the weights and the data, which may have to be downloaded.
                self._state_memory(plan)
                files.check_memory(recipe.dtype or "auto", mesh)
            data = [path for source in recipe.data or () for path in data_files(source)]
            self._read_target = files.plan(recipe.dtype or "auto", mesh)
            self.tokenizer = files.tokenizer()
            self._dtype = files.resolve_dtype(recipe.dtype or "auto")
            data_digest = digest(data)

        self._sources = {
            "target": target_digest(files, mesh),
            "dtype": self._dtype,
            # A file's ending says how it is read.
            "data": [data_digest, *sorted({"".join(path.suffixes[-2:]).lower() for path in data})],
        }
        init = {"init": checkpoint_digest(self.init, (), mesh)} if self.init else {}
        self._identity = identify(
            recipe, self._sources | init | {"kind": plan.drafter(files.config).kind}
        )
        free = [getattr(recipe, name) for name in ("eval_every", "save_every", *RESIZABLE)]
        check_same([sorted(self._identity.items()), free], "settings or data", mesh)
        with fail_together(mesh):
            found = self.folder.read(self._identity, recipe)
        self._is_new, self.record = (
            found is None,
            found or Record(self._identity, plan, reader=READER),
        )
        scales = files.config.embedding_scale, files.config.logit_cap
        config = with_target_scales(self.record.plan.config, *scales)
        self._settle(dataclasses.replace(self.record.plan, config=config))

        given = {name: getattr(recipe, name) for name in (*SAMPLING, "chat_template_kwargs")}
        if self.record.plan.temperature is not None:
            unfiltered = {"temperature": self.record.plan.temperature, "top_k": 0, "top_p": 1.0}
            given = unfiltered | {name: value for name, value in given.items() if value is not None}
        given |= {"max_new_tokens": self.record.plan.max_new_tokens, "seed": 0}
        given["ignore_settings"] = tuple(NOT_IMPLEMENTED)  # as any request to this drafter must
        defaults = files.defaults
        if names := " ".join(defaults.unsupported):
            logger.warning(
                "Answers are written as with --ignore-settings %s. Decode so too.", names
            )
        if self.record.reader == 1:  # Its answers so far were written this way.
            defaults = files.stated_defaults
            given |= {"suppress_tokens": (), "begin_suppress_tokens": ()}
        self.options = defaults.resolve(given, files.config.vocab_size)

    @functools.cached_property
    def store(self) -> Store:
        plan = self.record.plan
        given = self.recipe, plan, self.options, self.tokenizer, self._sources, self.record.reader
        if not self.recipe.store:
            with fail_together(self.mesh):
                _check_writable(self._root)
        check_shared(self._root, "store", self.mesh)
        with fail_together(self.mesh):
            store = open_store(self._root, *given)
        for line in store.report:
            logger.info("%s", line)
        return store

    def result(self) -> dict[str, Any] | None:
        """`training.json`, once there is one."""
        path = self.folder.path / sidecars.RECORD
        return read_versioned(path, sidecars.FORMAT) if path.exists() else None

    def has_ended(self) -> bool:
        """Whether training came to its end. `training.json` is written just after the weights."""
        result = self.result()
        return bool(result.get("finished")) if result else self.record.finished

    def prepare(self) -> None:
        """Read the data, say how much disk the run takes, and refuse it if that cannot fit."""
        plan, config = self.record.plan, self._files.config
        drafter = plan.drafter(config)
        entries = self.store.examples.entries(0, self.record.examples or split(self.store, plan)[0])
        unwritten = 0 if self.recipe.keep_answers else plan.max_new_tokens
        tokens = int(np.sum(entries["length"] + unwritten))
        held = size_of(self.store.features_path(drafter.taps))
        with fail_together(self.mesh):
            plan = estimate.check_disk(
                plan, config, self._dtype, tokens, held, self.store.folder, self.folder.path
            )
        self._settle(plan)
        needed = tokens * estimate.feature_bytes(plan, config, self._dtype)
        self._new_features = max(needed - held, 0) if plan.feature_cache else 0

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Call `prepare` first. Evicts older features from the cache to make room."""
        is_cached = leads(self.mesh) and not self.recipe.store
        try:
            with cache.in_use(self.store.folder):
                if is_cached:
                    cache.trim(self._new_features)
                yield
        finally:
            if is_cached:
                cache.trim()

    def check_unchanged(self) -> None:
        """Refuse a folder in which another process began a run before this one claimed it."""
        with fail_together(self.mesh):
            if self._is_new and self.folder.read(self._identity, self.recipe):
                raise SpecjaxError(
                    f"Another process has trained in {self.folder.path}. Run this again."
                )

    def load(self) -> Engine:
        """Read the target, for plain decoding, and settle what depends on its weights."""
        with fail_together(self.mesh):
            target = self._read_target()
        draft = self.record.plan.config.get("dflash_config")
        if draft and self._is_new and not self.init and self.recipe.mask_token_id is None:
            draft["mask_token_id"] = broadcast(choose_mask_token(target), self.mesh)
        return Engine(Model(target, self.tokenizer, self._files.defaults, None), Plain())

    def example(self, number: int) -> TokenRow:
        """An example as training sees it. The target answers it if the store has not yet."""
        if not 0 <= number < len(self.store.examples):
            raise SpecjaxError(f"The examples are numbered 0 to {len(self.store.examples) - 1}.")
        if self.recipe.keep_answers:
            return self.store.examples[number]
        if number < len(self.store.answers):
            return self.store.answers[number]
        plan = dataclasses.replace(self.record.plan, feature_cache=False)
        return Corpus(self.store, self._read_target(), plan, self.options).answer_one(number)

    def description(self) -> dict[str, Any]:
        """Facts for the model card. Others may see it, so a path is cut to its last part."""
        recipe = self.recipe
        return {
            "target": _public(recipe.target or ""),
            "target_digest": self._sources["target"],
            "dtype": self._dtype,
            "data": [name for source in recipe.data or () for name in _data_names(source)],
            "data_digest": self._sources["data"][0],
            "skip_examples": recipe.skip_examples or 0,
            "keep_answers": bool(recipe.keep_answers),
            "chat_template_kwargs": dict(self.options.chat_template_kwargs),
            "sampling": {name: getattr(self.options, name) for name in SAMPLING},
            "init": recipe.init and _public(recipe.init),
        }

    def _settle(self, plan: Plan) -> None:
        """All processes take the first one's plan, with an `answer_batch` that the mesh divides."""
        values = broadcast(dataclasses.asdict(plan), self.mesh)
        values["answer_batch"] = round_up(values["answer_batch"], replica_count(self.mesh))
        self.record.plan = Plan(**values)

    def _state_memory(self, plan: Plan) -> None:
        config, dtype = self._files.config, self._files.stated_dtype(self.recipe.dtype or "auto")
        drafter = plan.drafter(config)
        logger.info(
            "Drafter: %.1fM parameters, %d layers, blocks of %d, taps %s. "
            "A step: %d passes of %d by %d anchors",
            estimate.drafter_size(plan, config) / 1e6,
            *(len(drafter.layers), drafter.block_size, list(drafter.taps)),
            *(plan.accumulate, plan.batch, plan.anchors),
        )
        if not plan.unroll and len(config.layers) - 1 in drafter.taps:
            logger.warning("Tools built on transformers read the last layer's tap after the norm.")
        tokens = draft_tokens(plan.draft_vocabulary, self.init, config)
        plan = dataclasses.replace(plan, draft_vocabulary=tokens)
        estimate.check_memory(plan, config, dtype, self.mesh)


def _training_mesh(recipe: Recipe) -> Mesh | None:
    mesh = make_mesh(recipe.mesh)
    if mesh is None and jax.process_count() > 1:
        raise SpecjaxError(
            f"{jax.process_count()} processes are joined, and would all train alone in one folder. "
            f"Give them a mesh, such as {DATA}={jax.device_count()}."
        )
    if mesh and (recipe.answer_batch or 0) % mesh.shape[DATA]:
        raise SpecjaxError(
            f"answer_batch must be a multiple of {mesh.shape[DATA]}, the mesh's data axis."
        )
    return mesh


def _check_source(source: Path, written: dict[str, Path]) -> None:
    """Data is read twice, to identify it and to tokenise it, and must be the same on resuming."""
    if source.exists() and not source.is_file() and not source.is_dir():
        raise SpecjaxError(f"{source} is a pipe or a device. Save the data to a file first.")
    check_apart(source, written)


def _check_writable(store: Path) -> None:
    try:
        make_writable(store)
    except OSError as error:
        raise SpecjaxError(
            f"Answers cannot be kept in {store} ({error.strerror}). Name a folder for them with "
            "--store, or set SPECJAX_CACHE."
        ) from None


def _data_names(source: str) -> list[str]:
    """A folder's files, unless they are many."""
    files = data_files(source) if Path(source).expanduser().is_dir() else []
    return [path.name for path in files] if 0 < len(files) <= 20 else [_public(source)]


def _public(name: str) -> str:
    path = Path(name).expanduser()
    return Path(os.path.abspath(path)).name if path.exists() else name
