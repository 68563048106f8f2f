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

from pallas_kernels import cache_folder
from specjax import cache
from specjax.data import data_files
from specjax.data.sources import check_apart
from specjax.drafters import DFlash, Plain, sidecars
from specjax.drafters.block.config import with_target_scales
from specjax.drafters.checkpoint import BUILT_IN, DrafterFiles
from specjax.drafters.stepwise.mtp import MTP
from specjax.engine import Engine, Model
from specjax.errors import SpecjaxError
from specjax.serving.model import TargetFiles
from specjax.serving.options import NOT_IMPLEMENTED
from specjax.sharding.hosts import broadcast, check_same, fail_together, leads
from specjax.sharding.mesh import DATA, make_mesh, replica_count
from specjax.training import budget, estimate
from specjax.training.dataset.corpus import Corpus, split
from specjax.training.dataset.digests import checkpoint_digest, digest, target_digest
from specjax.training.dataset.store import (
    WRITTEN,
    Store,
    TokenRow,
    TokenTable,
    features_path,
)
from specjax.training.dataset.store_keys import READER
from specjax.training.dataset.supply import Supply
from specjax.training.files import read_versioned, size_of
from specjax.training.initial import choose_mask_token
from specjax.training.outputs.folder import RESIZABLE, Record, RunFolder, identify
from specjax.training.plan import Plan, draft_tokens, make_plan, round_up
from specjax.training.recipe import SAMPLING, Recipe
from specjax.training.start import choose_start

logger = logging.getLogger(__name__)

_WRITTEN_LENGTH = 128  # the most tokens of a written prompt, about
_DEFAULT_KINDS = (DFlash.kind, MTP.kind)


class TrainingJob:
    def __init__(self, recipe: Recipe, *, states_needs: bool = True) -> None:
        self.recipe, self.mesh = recipe, (mesh := _training_mesh(recipe))
        out = Path(recipe.out or "").expanduser()
        self._root = Path(recipe.store).expanduser() if recipe.store else cache_folder("store")
        with fail_together(mesh):
            self.folder = RunFolder(out, self._root, mesh)
            for source in recipe.data or ():
                _check_source(Path(source).expanduser(), {"out": out, "store": self._root})
            self._files = files = TargetFiles(recipe.target, recipe.quantize)
            if states_needs:  # Before the weights, which may have to be downloaded.
                files.check_memory(recipe.dtype or "auto", mesh)
            began = self.folder.bare_kind()
            self.init = choose_start(recipe, files, bool(began))
            # A run keeps the default that it began with, whether or not it would now be short.
            kind = recipe.kind or (began if began in _DEFAULT_KINDS and not self.init else None)
            plan = make_plan(dataclasses.replace(recipe, kind=kind), files.config, self.init)
            if states_needs:
                self._state_memory(plan)
            data = [path for source in recipe.data or () for path in data_files(source)]
            self._read_target = files.plan(recipe.dtype or "auto", mesh)
            self.tokenizer = files.tokenizer()
            self._dtype = files.resolve_dtype(recipe.dtype or "auto")
            data_digest = digest(data)

        self._sources = {
            "target": target_digest(files, mesh),
            "dtype": self._dtype,
            **({"quantize": recipe.quantize} if recipe.quantize else {}),
            # A file's ending says how it is read.
            "data": [data_digest, *sorted({"".join(path.suffixes[-2:]).lower() for path in data})],
        }
        init = {"init": checkpoint_digest(self.init, (), mesh)} if self.init else {}
        self._identity = identify(
            recipe, self._sources | init | {"kind": plan.drafter(files.config).kind}
        )
        free = [
            getattr(recipe, name) for name in ("eval_every", "save_every", "verdict", *RESIZABLE)
        ]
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
        parts = recipe, self.record, self.options, self.tokenizer, self._sources, mesh
        self.supply = Supply(self._root, *parts, lambda: self.engine)

    @property
    def store(self) -> Store:
        return self.supply.store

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
        drafter, supply = plan.drafter(config), self.supply
        unwritten = 0 if self.recipe.keep_answers else plan.max_new_tokens
        tokens, folder = supply.lacking * (_WRITTEN_LENGTH + unwritten), supply.folder
        if data := supply.data:
            count = None if supply.lacking else self.record.examples or split(data, plan)[0]
            tokens += int(np.sum(data.examples.entries(0, count)["length"] + unwritten))
        if supply.lacking:
            logger.info("The target writes %d prompts of its own", supply.lacking)
        if self._is_new and plan.minutes:
            self._check_minutes(plan.minutes)
        held = size_of(features_path(folder, drafter.taps))
        with fail_together(self.mesh):
            plan = estimate.check_disk(
                plan, config, self._dtype, tokens, held, folder, self.folder.path
            )
        self._settle(plan)
        needed = tokens * estimate.feature_bytes(plan, config, self._dtype)
        self._new_features = max(needed - held, 0) if plan.feature_cache else 0

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Call `prepare` first. Evicts older features from the cache to make room."""
        is_cached = leads(self.mesh) and not self.recipe.store
        try:
            with cache.in_use(self.supply.folder):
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

    @functools.cached_property
    def engine(self) -> Engine:
        """The target, for plain decoding. Reading it settles what depends on its weights."""
        with fail_together(self.mesh):
            target = self._read_target()
        draft = self.record.plan.config.get("dflash_config")
        if draft and self._is_new and not self.init and self.recipe.mask_token_id is None:
            draft["mask_token_id"] = broadcast(choose_mask_token(target), self.mesh)
        files = self._files
        model = Model(target, self.tokenizer, files.defaults, None, files.checkpoint)
        return Engine(model._replace(compiles_ahead=False, quantize=files.quantize), Plain())

    def example(self, number: int) -> TokenRow:
        """One of the data's examples as training sees it, or without data one of the target's own.

        The target answers it if the store has not yet.
        """
        store = self.supply.data or self.store
        if not 0 <= number < len(store.examples):
            raise SpecjaxError(f"The examples are numbered 0 to {len(store.examples) - 1}.")
        if self.recipe.keep_answers:
            return store.examples[number]
        if number < len(store.answers):
            return store.answers[number]
        plan = dataclasses.replace(self.record.plan, feature_cache=False)
        return Corpus(store, self.engine.target, plan, self.options).answer_one(number)

    def description(self) -> dict[str, Any]:
        """Facts for the model card. Others may see it, so a path is cut to its last part."""
        recipe, given = self.recipe, self.supply.given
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
            "init": self.init and _public(self._init_name(self.init)),
            **({"quantize": recipe.quantize} if recipe.quantize else {}),
            **({WRITTEN: written} if (written := len(self.store.examples) - given) else {}),
        }

    def _init_name(self, init: DrafterFiles) -> str:
        return BUILT_IN if init.checkpoint is self._files.checkpoint else init.checkpoint.name

    def _check_minutes(self, minutes: float) -> None:
        plan, config, is_warm = self.record.plan, self._files.config, bool(self.init)
        speed = budget.measured_speed(plan.precision) * (self.mesh.size if self.mesh else 1)
        needed = budget.minutes_needed(
            plan,
            config,
            broadcast(speed, self.mesh),
            is_warm=is_warm,
            answered=broadcast(TokenTable(self.supply.folder / "answers").end(), self.mesh),
            columns=draft_tokens(plan.draft_vocabulary, self.init, config),
        )
        budget.check_minutes(minutes, needed, is_warm=is_warm)

    def _settle(self, plan: Plan) -> None:
        """All processes take the first one's plan, with an `answer_batch` that the mesh divides."""
        values = broadcast(dataclasses.asdict(plan), self.mesh)
        values["answer_batch"] = round_up(values["answer_batch"], replica_count(self.mesh))
        self.record.plan = Plan(**values)

    def _state_memory(self, plan: Plan) -> None:
        config, dtype = self._files.config, self._files.stated_dtype(self.recipe.dtype or "auto")
        drafter = plan.drafter(config)
        logger.info(
            "Drafter: %s, %.1fM parameters, %d layers, blocks of %d, taps %s. "
            "A step: %d passes of %d by %d anchors",
            *(drafter.kind, estimate.drafter_size(plan, config) / 1e6),
            *(len(drafter.layers), drafter.block_size, list(drafter.taps)),
            *(plan.accumulate, plan.batch, plan.anchors),
        )
        if not plan.unroll and len(config.layers) - 1 in drafter.taps:
            logger.warning("Tools built on transformers read the last layer's tap after the norm.")
        tokens = draft_tokens(plan.draft_vocabulary, self.init, config)
        plan = dataclasses.replace(plan, draft_vocabulary=tokens)
        estimate.check_memory(plan, config, dtype, self.mesh, self._files.weight_bytes(dtype))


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


def _data_names(source: str) -> list[str]:
    """A folder's files, unless they are many."""
    files = data_files(source) if Path(source).expanduser().is_dir() else []
    return [path.name for path in files] if 0 < len(files) <= 20 else [_public(source)]


def _public(name: str) -> str:
    path = Path(name).expanduser()
    return Path(os.path.abspath(path)).name if path.exists() else name
