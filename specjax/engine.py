"""`load`, and the `Engine` that it returns."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from pallas_kernels import Implementation
from specjax import cache, parity
from specjax.checkpoints.weights import QUANTIZE
from specjax.core.interfaces import Drafter
from specjax.data.marks import turn_ends
from specjax.drafters.load import AnyDrafter, plan_drafter
from specjax.drafters.options import Drafting
from specjax.drafters.sidecars import Origin
from specjax.errors import NotFiniteError, SpecjaxError
from specjax.layers.placement import place_modules
from specjax.pictures.draft import Draft
from specjax.serving import detokenize
from specjax.serving.compilation.store import keeping_programs
from specjax.serving.guided.grammar import Grammar
from specjax.serving.inspection import inspect_round
from specjax.serving.model import Model, TargetFiles, check_dtype
from specjax.serving.options import (
    Options,
    check_batch_size,
    check_options,
    check_prompts,
    of_prompt,
    template_arguments,
    template_for,
)
from specjax.serving.programs import Programs
from specjax.serving.progress import waiting
from specjax.serving.reply import Reply, Stream
from specjax.serving.request import Request
from specjax.serving.scheduler import Scheduler
from specjax.settings import GIGABYTES, is_whole
from specjax.sharding.hosts import broadcast, check_same, fail_together
from specjax.sharding.mesh import make_mesh
from specjax.text import Prompt
from specjax.text.tokenizer import is_token_ids

Source = str | os.PathLike[str]

# transformers may change a tokenizer's settings when it encodes, which fails beside another call.
_ENCODING = threading.Lock()


def load(
    target: Source,
    drafter: Source | list[Source] | Drafter | None = "auto",
    *,
    dtype: str = "auto",
    quantize: str | None = None,
    nodes: int | str = "auto",
    width: int | None = None,
    max_length: int | None = None,
    noise_aware: bool | None = None,
    prior: str | None = None,
    mode_switch: int | None = None,
    sliding: str | None = None,
    confidence: float | None = None,
    quantize_drafter: str | None = None,
    mesh: Mesh | Mapping[str, int] | str | None = None,
    prefix_cache_gb: float | None = None,
) -> "Engine":
    """Load a target and a drafter. Nothing compiles until the first request.

    Args:
        target: A hub id or a folder.
        drafter: The hub id or folder of a drafter, or of a smaller model with the same tokenizer;
            "mtp", the head stored in the target; "lookup", which copies from the context; a list of
            these, for one tree from all; None for plain decoding; "auto", the best that is known
            for this target; or your own `core.Drafter`.
        dtype: "float32", "bfloat16", or "auto" for the checkpoint's.
        quantize: "int8" or "int4" rounds the weights as they are read. The text is then that of the
            quantised model, whatever the drafter.
        nodes: Draft nodes verified per round, the anchor not counted. "auto" follows measured cost
            and acceptance, down to no drafting, unless a `width` is given.
        width: Paths kept per depth. 1 gives a chain. None takes the drafter's own setting, or else
            the exact best-first tree.
        max_length: The most tokens that a request may hold. With None, the cache grows in buckets
            up to the model's limit.
        noise_aware: When sampling, build trees with the sampler's own noise. The text is the same.
        prior: Over an MFD drafter's modes: "uniform" (the default) or "gate".
        mode_switch: An MFD-D drafter runs without modes in batches of this many rows or more.
        sliding: What a drafter's sliding layers see: "causal", "window" or "full".
        confidence: A token-by-token drafter stops drafting once no path is this likely, and drops
            far less likely nodes.
        quantize_drafter: The weights of a smaller model that drafts: "int8", "int4" or "none". By
            default they are narrow where that is faster. The text is the same.
        mesh: The devices to spread the models over: a `jax.sharding.Mesh` with some of the axes
            "data", "expert" and "model", or their sizes, as in `{"model": 4}` or "data=2,model=4".
        prefix_cache_gb: The most memory for earlier requests' states, from which later prompts
            continue. None takes a tenth of what is free, and 0 turns that off.
    """
    dtype, mesh = check_dtype(dtype), make_mesh(mesh)
    with fail_together(mesh), keeping_programs(), waiting(lambda: "loading"):
        if prefix_cache_gb is not None:
            prefix_cache_gb = GIGABYTES.check("prefix_cache_gb", prefix_cache_gb)
        if quantize is not None:
            quantize = QUANTIZE.check("quantize", quantize)
        cache.trim()
        files = TargetFiles(target, quantize)
        limit = files.config.max_positions
        if max_length is not None and not is_whole(max_length, 2, limit):
            raise SpecjaxError(
                f"max_length must be a whole number from 2 to the model's limit of {limit}, "
                f"not {max_length!r}."
            )
        drafting = Drafting(
            nodes, width, noise_aware, prior, mode_switch, sliding, confidence, quantize_drafter
        )
        files.check_memory(dtype, mesh)  # before a drafter is downloaded
        build_drafter = plan_drafter(drafter, files.config, drafting, files.checkpoint, TargetFiles)
        read_target = files.plan(dtype, mesh)
        tokenizer, defaults = files.tokenizer(), files.defaults
        max_length = max_length and int(max_length)
        model = Model(
            read_target(), tokenizer, defaults, max_length, files.checkpoint, prefix_cache_gb
        )._replace(quantize=quantize)
    with keeping_programs():
        return Engine(model, *build_drafter(model.target), adapts=drafting.adapts(drafter))


class Engine:
    """A target with a drafter, made by `load`. Threads that call it at once share a batch.

    A prompt is a string (one user turn under the chat template, or plain text if there is none), a
    list of `{"role", "content"}` messages, or a list of token ids.

    The options are the fields of `specjax.serving.options.Options`, such as `max_new_tokens`,
    `temperature`, `seed` and `stop`. They default to the checkpoint's `generation_config.json`.

    Attributes:
        target, drafter: The modules, as the functions of `specjax.core` take them.
        vocab_size: The number of logits per position.
        max_length: The most tokens that a request may hold.
        nodes: The most draft nodes in a round.
        dtype, kernels: The precision, and the name of the kernels in use.
        mesh: The devices, or None for the default one.
        tokenizer: transformers' tokenizer.
        model: The target with its tokenizer and defaults, which `with_drafter` shares.
        origin: What the drafter was trained for, if its checkpoint says.
        choice: Which drafter "auto" took, and why. A notebook shows it with the engine.
        scheduler: Its `add`, `cancel` and `step` drive the engine one step at a time.
    """

    def __init__(
        self,
        model: Model,
        drafter: AnyDrafter,
        origin: Origin | None = None,
        choice: str | None = None,
        *,
        adapts: bool = False,
    ) -> None:
        self.model, self.origin, self.choice = model, origin, choice
        self.mesh = model.target.precision.mesh
        drafter = place_modules(drafter, self.mesh)
        self.target, self.drafter = model.target, drafter
        self.vocab_size = model.target.config.vocab_size
        self.max_length = model.max_length or model.target.config.max_positions
        self.nodes = drafter.nodes
        self.dtype = model.target.precision.dtype
        self.kernels: Implementation = model.target.precision.implementation
        programs = Programs(self.target, drafter, self.max_length, fixed=bool(model.max_length))
        self.scheduler = Scheduler(
            programs,
            adapts=adapts,
            prefix_bytes=model.prefix_cache_gb and 1e9 * model.prefix_cache_gb,
            compiles_ahead=model.compiles_ahead,
        )

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer.of_transformers

    def __repr__(self) -> str:
        types = " with ".join(filter(None, (self.dtype, self.model.quantize)))
        drafter = f"{type(self.drafter).__name__} with {self.nodes} nodes"
        choice = f". {self.choice}" * bool(self.choice)
        return f"<Engine: {types}, {self.kernels} kernels, {drafter}{choice}>"

    def with_drafter(
        self,
        drafter: Source | list[Source] | Drafter | None,
        *,
        nodes: int | str = "auto",
        width: int | None = None,
        noise_aware: bool | None = None,
        prior: str | None = None,
        mode_switch: int | None = None,
        sliding: str | None = None,
        confidence: float | None = None,
        quantize_drafter: str | None = None,
    ) -> "Engine":
        """Another engine over the same target weights. The arguments are those of `load`."""
        drafting = Drafting(
            nodes, width, noise_aware, prior, mode_switch, sliding, confidence, quantize_drafter
        )
        build_drafter = plan_drafter(
            drafter, self.target.config, drafting, self.model.checkpoint, TargetFiles
        )
        with keeping_programs():
            return Engine(self.model, *build_drafter(self.target), adapts=drafting.adapts(drafter))

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        request = self.request(prompt, options)
        check_same([request], "requests", self.mesh)
        reader = detokenize.Detokenizer(request, self.model.tokenizer)
        with contextlib.closing(self.scheduler.run([request])) as updates:
            return detokenize.answered(next(filter(None, map(reader.read, updates))))

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Any]:
        """A reply for each prompt, in order. Request `i` equals `generate` with `seed + i`.

        It takes the arguments of `generate_each`.
        """
        return list(self.generate_each(prompts, **options))

    def generate_each(
        self,
        prompts: Iterable[Prompt],
        *,
        batch_size: int | None = None,
        per_prompt: Sequence[Mapping[str, Any]] | None = None,
        return_errors: bool = False,
        **options: Any,
    ) -> Iterator[Any]:
        """A `Reply` for each prompt, in order. Every request is checked before the first runs.

        Args:
            batch_size: The most requests that decode together. None follows from free memory.
            per_prompt: For each prompt, options that override the shared ones.
            return_errors: Put a bad request's `SpecjaxError` in its place, and answer the others.
        """
        with fail_together(self.mesh):
            prompts = check_prompts(prompts)
            _check_batch(len(prompts), batch_size, per_prompt, return_errors)
        check_same([len(prompts), return_errors, per_prompt], "requests", self.mesh)
        shared, free = self.resolve(options), self.scheduler.footprint.free()

        def checked(index: int) -> Request | SpecjaxError:
            seed = (shared.seed + index) % 2**64
            try:
                if per_prompt and (own := check_options(per_prompt[index])):
                    return self.request(prompts[index], {**options, "seed": seed, **own}, free=free)
                seeded = dataclasses.replace(shared, seed=seed)
                return self.request(prompts[index], options, seeded, free)
            except SpecjaxError as error:
                named = of_prompt(index, error)
            if not return_errors:
                raise named
            return named

        requests = [checked(index) for index in range(len(prompts))]
        errors = [None if isinstance(request, Request) else request for request in requests]
        good = [request for request in requests if isinstance(request, Request)]
        replies = detokenize.replies(
            self.scheduler, good, self.model.tokenizer, batch_size, return_errors=return_errors
        )
        return (error or next(replies) for error in errors)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """The reply's text, in pieces as the rounds produce it."""
        request = self.request(prompt, options)
        check_same([request], "requests", self.mesh)
        return Stream(detokenize.pieces(self.scheduler, request, self.model.tokenizer))

    def draft(self, prompt: Prompt, *, round: int = 0, **options: Any) -> Draft:
        """The tree of one round, with its probabilities and the accepted path.

        Under `nodes="auto"` every round has the largest tree, so the reply's rounds may differ.
        """
        request = self.request(prompt, options)
        check_same([request, round], "requests", self.mesh)
        return inspect_round(self.scheduler.programs, self.model.tokenizer, request, round)

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would start from. Raises whatever `generate` would raise."""
        return list(self.request(prompt, options).prompt)

    def logits(self, token_ids: Prompt) -> Float[np.ndarray, "length vocabulary"]:
        """The target's float32 logits after each token."""
        with fail_together(self.mesh):
            ids = self._encode(token_ids, {})
        check_same(ids, "requests", self.mesh)
        logits = self.scheduler.programs.logits(ids)
        if not np.isfinite(logits).all():
            raise NotFiniteError
        return logits

    def compare(
        self,
        against: "Engine | Source" = "transformers",
        prompts: Iterable[Prompt] | None = None,
        *,
        samples: int | None = None,
        batch_size: int | None = None,
        torch_device: str | None = None,
        **options: Any,
    ) -> parity.Comparison:
        """Check logits, greedy tokens and sampling, and tell rounding from faults.

        Args:
            against: "transformers", or a file from `save_reference`, each along with plain
                decoding; "plain" for that alone; or another engine in its place.
            prompts: None takes four built-in ones, or the file's.
            samples: Tokens to draw for the test of sampling: 1024 by default, and 0 for no test.
            batch_size: The most sampled replies that decode together.
            torch_device: Where PyTorch runs: by default, on the CPU.
            options: `max_new_tokens` (48) for greedy replies; `seed` (0), the temperature, the
                filters and the penalties for sampled ones; and `chat_template_kwargs`.
        """
        other = against.scheduler if isinstance(against, Engine) else against
        return parity.compare(
            self.model, self.scheduler, other, prompts, samples, batch_size, torch_device, options
        )

    def resolve(self, given: Mapping[str, Any]) -> Options:
        """The given options of `generate`, checked, over the checkpoint's defaults."""
        with fail_together(self.mesh):
            defaults = self.model.defaults
            options = defaults.resolve(given, self.vocab_size)
            own = options.chat_template_kwargs.get("chat_template")
            if own and given.get("eos_token_id") is None:
                ends = turn_ends(self.model.tokenizer, {"chat_template": str(own)})
                ends = defaults.ending_at(ends).options.eos_token_id
                options = dataclasses.replace(options, eos_token_id=ends)
            if options.has_grammar and not options.eos_token_id:
                options = dataclasses.replace(options, eos_token_id=self._any_end())
            if options.stop:
                self.model.tokenizer.require("a stop string")
        options = dataclasses.replace(options, seed=broadcast(options.seed, self.mesh))
        if not options.stop:
            return options
        # The text leaves out special tokens, so a stop string that spells one is an end token.
        special = self.model.tokenizer.special_ids(options.stop)
        ends = {*options.eos_token_id, *(token for token in special if token < self.vocab_size)}
        return dataclasses.replace(options, eos_token_id=tuple(ends))

    @functools.cached_property
    def _turn_ends(self) -> tuple[int, ...]:
        return tuple(sorted(turn_ends(self.model.tokenizer, {})))

    def _any_end(self) -> tuple[int, ...]:
        """The end tokens of a grammar's reply, for a model whose replies otherwise never end."""
        tokenizer = self.model.tokenizer
        tokenizer.require("a grammar")
        if ends := self._turn_ends or tokenizer.end_ids:
            return tuple(ends)
        raise SpecjaxError(
            "A grammar needs an end token, and the model has none. Give eos_token_id."
        )

    def _encode(self, prompt: Any, options: Mapping[str, Any]) -> list[int]:
        with _ENCODING:
            return template_for(self.model.tokenizer, self.max_length, options).ids_of(prompt)

    def request(
        self,
        prompt: Any,
        given: Mapping[str, Any] | None = None,
        options: Options | None = None,
        free: int | None = None,
    ) -> Request:
        """A checked request for `scheduler`, with the `given` options of `generate`.

        Many requests may share their resolved `options`, and one reading of the `free` bytes.
        """
        given = given or {}
        options = options or self.resolve(given)
        free = self.scheduler.footprint.free() if free is None else free
        with fail_together(self.mesh):
            ids, tokenizer = self._encode(prompt, vars(options)), self.model.tokenizer
            if self.origin and not (is_token_ids(prompt) or options.raw):
                self.origin.check_mode(template_arguments(vars(options)))
            options = self.model.defaults.fit(options, given, len(ids), self.max_length)
            request = Request(ids, options, turn_ends=self._turn_ends)
            if options.has_grammar:
                request.grammar = Grammar(tokenizer, self.vocab_size, options)
            self.scheduler.footprint.check(request, free)
        return request


def _check_batch(count: int, batch_size: Any, per_prompt: Any, return_errors: Any) -> None:
    check_batch_size(batch_size)
    if per_prompt is not None and not (
        isinstance(per_prompt, Sequence)
        and len(per_prompt) == count
        and all(isinstance(own, Mapping) for own in per_prompt)
    ):
        raise SpecjaxError(
            f"per_prompt must be a list of {count} dictionaries, one for each prompt."
        )
    if not isinstance(return_errors, bool):
        raise SpecjaxError(f"return_errors must be True or False, not {return_errors!r}.")
