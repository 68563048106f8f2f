"""`load`, and the `Engine` that it returns."""

import dataclasses
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from specjax.drafting import AnyDrafter, Drafting, plan_drafter
from specjax.errors import SpecjaxError
from specjax.loading import TargetFiles, check_dtype
from specjax.options import Options, fit_length, is_whole, resolve_options
from specjax.reply import Reply, Stream
from specjax.runner import ROUNDS_PER_CALL, Runner
from specjax.sidecars import Origin
from specjax.targets import Decoder
from specjax.text import Prompt, TextStream, Tokenizer
from specjax.text.tokenizer import is_token_ids

Source = str | os.PathLike[str]


class Model(NamedTuple):
    """What the engines of one target share."""

    target: Decoder
    tokenizer: Tokenizer
    defaults: Options
    max_length: int | None


class _Request(NamedTuple):
    prompt: list[int]
    options: Options


def load(
    target: Source,
    drafter: Source | list[Source] | None = "auto",
    *,
    dtype: str = "auto",
    nodes: int | str = "auto",
    width: int | None = None,
    max_length: int | None = None,
    noise_aware: bool | None = None,
    prior: str | None = None,
    mode_switch: int | None = None,
    sliding: str | None = None,
) -> "Engine":
    """Load a target and a drafter. Nothing compiles until the first request.

    Args:
        target: A hub id or a folder.
        drafter: A block drafter's hub id or folder; "lookup", which copies from the context; a list
            of these, for one tree from all; None for plain decoding; or "auto", the best that is
            known for this target.
        dtype: "float32", "bfloat16", or "auto" for the checkpoint's.
        nodes: Draft nodes verified per round, the anchor not counted, or "auto".
        width: Paths kept per depth. 1 gives a chain. None takes the drafter's own setting, or else
            the exact best-first tree.
        max_length: The most tokens that a request may hold. With None, the cache grows in buckets
            up to the model's limit.
        noise_aware: When sampling, build trees with the sampler's own noise. The text is the same.
        prior: Over an MFD drafter's modes: "uniform" (the default) or "gate".
        mode_switch: An MFD-D drafter runs without modes in batches of this many rows or more.
        sliding: What a drafter's sliding layers see: "causal", "window" or "full".
    """
    dtype = check_dtype(dtype)
    files = TargetFiles(target)
    limit = files.config.max_positions
    if max_length is not None and not is_whole(max_length, 2, limit):
        raise SpecjaxError(
            f"max_length must be a whole number from 2 to the model's limit of {limit}, "
            f"not {max_length!r}."
        )
    drafting = Drafting(nodes, width, noise_aware, prior, mode_switch, sliding)
    build_drafter = plan_drafter(drafter, files.config, drafting)
    read_target = files.plan(dtype)
    tokenizer = files.tokenizer()
    model = Model(read_target(), tokenizer, files.defaults, max_length and int(max_length))
    return Engine(model, *build_drafter(model.target))


class Engine:
    """A target with a drafter, made by `load`.

    A prompt is a string (one user turn under the chat template, or plain text if there is none), a
    list of `{"role", "content"}` messages, or a list of token ids.

    The options are `max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p`,
    `repetition_penalty`, `presence_penalty`, `eos_token_id`, `seed`, `stop`, `logprobs` and
    `chat_template_kwargs`. They default to the checkpoint's `generation_config.json`.

    Attributes:
        target, drafter: The modules, as the functions of `specjax.core` take them.
        vocab_size: The number of logits per position.
        max_length: The most tokens that a request may hold.
        nodes: The most draft nodes in a round.
        dtype, kernels: The precision, and the name of the kernels in use.
    """

    def __init__(self, model: Model, drafter: AnyDrafter, origin: Origin | None = None) -> None:
        self._model, self._origin = model, origin
        self.target, self.drafter = model.target, drafter
        self.vocab_size = model.target.config.vocab_size
        self.max_length = model.max_length or model.target.config.max_positions
        self.nodes = drafter.nodes
        self.dtype = model.target.precision.dtype
        self.kernels = model.target.precision.implementation
        self._runner = Runner(
            self.target, drafter, self.nodes, self.max_length, fixed=bool(model.max_length)
        )

    def __repr__(self) -> str:
        drafter = type(self.drafter).__name__
        return f"<Engine: {self.dtype}, {self.kernels} kernels, {drafter} with {self.nodes} nodes>"

    def with_drafter(
        self,
        drafter: Source | list[Source] | None,
        *,
        nodes: int | str = "auto",
        width: int | None = None,
        noise_aware: bool | None = None,
        prior: str | None = None,
        mode_switch: int | None = None,
        sliding: str | None = None,
    ) -> "Engine":
        """Another engine over the same target weights. The arguments are those of `load`."""
        drafting = Drafting(nodes, width, noise_aware, prior, mode_switch, sliding)
        build_drafter = plan_drafter(drafter, self.target.config, drafting)
        return Engine(self._model, *build_drafter(self.target))

    def generate(self, prompt: Prompt, **options: Any) -> Reply:
        return self._complete(self._request(prompt, self._resolve(options), options))

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Reply]:
        """A reply for each prompt, in order. Request `i` equals `generate` with `seed + i`."""
        return list(self.generate_each(prompts, **options))

    def generate_each(self, prompts: Iterable[Prompt], **options: Any) -> Iterator[Reply]:
        """`generate_many`, a reply at a time. Every prompt is checked before the first runs."""
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise SpecjaxError("prompts must be a list of prompts. For a single one, use generate.")
        resolved, requests = self._resolve(options), []
        for index, prompt in enumerate(prompts):
            seeded = dataclasses.replace(resolved, seed=(resolved.seed + index) % 2**64)
            try:
                requests.append(self._request(prompt, seeded, options))
            except SpecjaxError as error:
                raise SpecjaxError(f"Prompt {index} (counting from 0): {error}") from None
        return map(self._complete, requests)

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """The reply's text, in pieces as the rounds produce it."""
        request = self._request(prompt, self._resolve(options), options)
        return Stream(self._run(request, rounds_per_call=1))

    def encode(self, prompt: Prompt, **options: Any) -> list[int]:
        """The ids that `generate` would start from. Raises whatever `generate` would raise."""
        return self._request(prompt, self._resolve(options), options).prompt

    def logits(self, token_ids: Prompt) -> Float[np.ndarray, "length vocabulary"]:
        """The target's float32 logits after each token."""
        return self._runner.logits(self._model.tokenizer.encode(token_ids, self.max_length, {}))

    def _resolve(self, given: Mapping[str, Any]) -> Options:
        options = resolve_options(self._model.defaults, given, self.vocab_size)
        if not options.stop:
            return options
        self._model.tokenizer.require("a stop string")
        # The text never shows a special token, so a stop string that spells one is an end token.
        special = self._model.tokenizer.special_ids(options.stop)
        ends = {*options.eos_token_id, *(token for token in special if token < self.vocab_size)}
        return dataclasses.replace(options, eos_token_id=tuple(ends))

    def _request(self, prompt: Any, options: Options, given: Mapping[str, Any]) -> _Request:
        ids = self._model.tokenizer.encode(prompt, self.max_length, options.chat_template_kwargs)
        if self._origin and not is_token_ids(prompt):
            self._origin.check_mode(options.chat_template_kwargs)
        explicit = given.get("max_new_tokens") is not None
        return _Request(ids, fit_length(options, len(ids), self.max_length, explicit=explicit))

    def _complete(self, request: _Request) -> Reply:
        pieces = self._run(request, 1 if request.options.stop else ROUNDS_PER_CALL)
        while True:
            try:
                next(pieces)
            except StopIteration as end:
                return end.value

    def _run(self, request: _Request, rounds_per_call: int) -> Generator[str, None, Reply]:
        prompt, options = request
        sampler, stop = options.for_loop([options.seed], self.vocab_size)
        text, count = TextStream(self._model.tokenizer.decode, options.stop), 0
        reports = self._runner.run(prompt, sampler, stop, rounds_per_call)
        progress = next(reports)
        while True:
            while count < len(progress.tokens) and not text.stopped:
                text.push(progress.tokens[count])
                count += 1
            if text.stopped or progress.done:
                break
            if piece := text.take():
                yield piece
            progress = next(reports)
        reports.close()
        if piece := text.finish():
            yield piece

        tokens, rounds = progress.tokens[:count], progress.rounds
        if surplus := len(progress.tokens) - count:  # A stop string ended within the last round.
            rounds = [*rounds[:-1], rounds[-1] - surplus]
        return Reply(
            tokens=tokens,
            text=text.text,
            finish_reason="stop"
            if text.stopped or tokens[-1] in options.eos_token_id
            else "length",
            logprobs=progress.logprobs[:count] if options.logprobs else None,
            rounds=rounds,
            tokens_per_round=sum(rounds) / len(rounds) if rounds else 0.0,
            tokens_per_second=sum(rounds) / progress.decode_seconds if rounds else 0.0,
            prompt_length=len(prompt),
            seed=options.seed,
            compile_seconds=progress.compile_seconds,
            prefill_seconds=progress.prefill_seconds,
            decode_seconds=progress.decode_seconds,
        )
