"""A whole comparison: `Engine.compare`."""

import functools
import logging
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.files import Checkpoint
from specjax.data import Template
from specjax.drafters import Plain
from specjax.errors import NotFiniteError, SpecjaxError, some_of
from specjax.machine import device_name
from specjax.parity import passes, quantized, reference, request
from specjax.parity.greedy import check_greedy
from specjax.parity.reference import Reference
from specjax.parity.result import Check, Comparison
from specjax.parity.samples import Sample, check_samples
from specjax.parity.saving import make_reference, require_pytorch
from specjax.parity.tolerance import Rounding, Tolerance
from specjax.parity.trace import Trace
from specjax.serving.detokenize import answered, replies
from specjax.serving.model import Model
from specjax.serving.options import Options
from specjax.serving.programs import Programs
from specjax.serving.reply import Reply
from specjax.serving.request import Request
from specjax.serving.scheduler import Scheduler

logger = logging.getLogger(__name__)

_SAMPLE_LENGTH = 64


def check_against(against: Any) -> Any:
    """Another engine's scheduler, "plain", "transformers", or the `Path` of a file that exists."""
    if against is None or isinstance(against, Scheduler):
        return against or "plain"
    if isinstance(against, str) and against in ("plain", "transformers"):
        if against == "transformers":
            require_pytorch()
        return against
    if isinstance(against, str | os.PathLike) and os.path.isfile(os.path.expanduser(against)):
        return Path(against).expanduser()
    shown = against if isinstance(against, str | Path) else reprlib.repr(against)
    raise SpecjaxError(
        'against must be "transformers", "plain", a saved reference file or another engine, and '
        f"{shown} is none of these. Check the path; prompts go in `prompts`."
    )


def check_saved_for(quantize: str | None) -> None:
    if quantize:
        raise SpecjaxError(
            f"A saved reference holds the outputs of the stored weights, which quantize {quantize} "
            "changes. Leave that out, or compare against transformers or plain."
        )


def compare(
    model: Model,
    scheduler: Scheduler,
    against: Any,
    prompts: Any,
    samples: int | None,
    batch_size: int | None,
    torch_device: str | None,
    options: Mapping[str, Any],
) -> Comparison:
    """See `specjax.Engine.compare`."""
    against, given, ours = check_against(against), request.check_given(options), scheduler.programs
    ways, count = request.read_sampling(given, model.defaults.options, samples, batch_size)
    if torch_device is not None and against != "transformers":
        raise SpecjaxError("torch_device applies only against transformers. Leave it out.")
    other, name = _baseline(model, scheduler, against)
    baseline = other.programs
    max_length, notes, theirs = min(ours.limit, baseline.limit), [], None
    if isinstance(against, Path):
        theirs = _read(against, model, ours.limit, prompts, given, notes)
        prompts = [trace.prompt.tolist() for trace in theirs.traces]
        limits, ends = theirs.limits, theirs.ends
    else:
        ends = list(model.defaults.options.eos_token_id)
        prompts, limits = request.read_prompts(
            prompts,
            given,
            lambda prompt, kwargs: Template(model.tokenizer, max_length, kwargs).ids_of(prompt),
            has_tokenizer=model.tokenizer.present,
            vocab_size=ours.target.config.vocab_size,
            max_length=max_length,
        )
        if against == "transformers":
            checkpoint, kind = _checkpoint(model), model.quantize
            theirs = make_reference(checkpoint, prompts, limits, ends, torch_device, kind)
    if theirs and quantized.Widened.is_needed(_checkpoint(model), model.quantize):
        notes.append(quantized.WIDENED_NOTE)

    seed, requests = given.get("seed", 0), list(zip(prompts, limits, strict=True))
    random, longest = np.random.default_rng(seed), max(len(p) + n for p, n in requests)
    answer, answer_plainly = _greedy(model, scheduler, ends), _greedy(model, other, ends)
    logger.info("Decoding greedily, with the drafter and with %s", name)
    pairs = [(answer(*each), answer_plainly(*each)) for each in requests]

    @functools.cache
    def chain(prompt: tuple[int, ...], reply: tuple[int, ...]) -> Trace:
        return passes.trace(baseline, ours.nodes, np.array(prompt), np.array(reply))

    logger.info("Comparing the layers")
    plain = [chain(tuple(p), tuple(pair[1].tokens)) for p, pair in zip(prompts, pairs, strict=True)]
    chains = [chain(tuple(t.prompt), tuple(t.reply)) for t in theirs.traces] if theirs else plain
    trees = [passes.trace(ours, ours.nodes, t.prompt, t.reply, random) for t in chains]
    has_experts = bool(ours.target.config.mixtures)
    coarse = any(quantized.rounds_inputs_coarsely(side.target) for side in (ours, baseline))
    usual = functools.partial(Rounding.usual, has_experts=has_experts, coarse=coarse)
    rounding = theirs.rounding if theirs else usual(chains)
    is_float32 = ours.target.precision.dtype == baseline.target.precision.dtype == "float32"

    def spell(token: int) -> str:
        return model.tokenizer.spell([token])

    checks = []
    if theirs:
        tolerance = Tolerance(rounding, longest, exact=is_float32)
        *stages, spread = tolerance.judge(chains, theirs.traces)
        checks += [
            Check.of_stages("logits", "transformers", "error", stages),
            Check.of_stages("distribution", "transformers", "total variation", [spread]),
            *check_greedy(answer, theirs.traces, limits, tolerance, "transformers", spell),
        ]
    is_same = baseline.target is ours.target and ours.target.is_shape_invariant
    tolerance = Tolerance(rounding, longest, exact=is_float32 or is_same)
    checks += [
        Check.of_stages("logits in trees", name, "error", tolerance.judge(trees, chains)[:-1]),
        *check_greedy(answer, plain, limits, tolerance, name, spell),
    ]
    if ways:
        # `nodes="auto"` would mostly stop drafting here, and so check plain decoding alone.
        steady = Scheduler(ours) if scheduler.controller else scheduler
        drawn = _draw(model, steady, prompts, ways, count, max_length, seed, batch_size)
        checks += check_samples(drawn, baseline, ours.nodes, tolerance, name, spell, random)

    setup = {
        "target": model.checkpoint.name if model.checkpoint else "A target",
        "dtype": ours.target.precision.dtype,
        "quantize": model.quantize,
        "drafter": type(ours.drafter).__name__,
        "nodes": ours.nodes,
        "kernels": ours.target.precision.implementation,
        "device": device_name(),
        "baseline": name,
        "reference": theirs and theirs.versions,
        "prompts": len(prompts),
        "seed": seed,
        "sampling": [request.as_arguments(way) for way in ways],
    }
    divergence = quantized.against_wide(model, ours, plain, notes)
    return Comparison(setup, checks, *_speed(pairs), notes, divergence)


def _baseline(model: Model, scheduler: Scheduler, against: Any) -> tuple[Scheduler, str]:
    if not isinstance(against, Scheduler):
        if scheduler.programs.nodes:
            limit, fixed = scheduler.programs.limit, bool(model.max_length)
            scheduler = Scheduler(Programs(model.target, Plain(), limit, fixed=fixed))
        return scheduler, "plain decoding"
    ours, theirs = (
        f"{len(config.layers)} layers of {config.hidden_size} and {config.vocab_size} tokens"
        for config in (model.target.config, against.programs.target.config)
    )
    if ours != theirs:
        raise SpecjaxError(
            f"This engine's target has {ours}, and the other's {theirs}. Load one model in both."
        )
    is_plain = against.programs.target is model.target and not against.programs.nodes
    return against, "plain decoding" if is_plain else "the other engine"


def _checkpoint(model: Model) -> Checkpoint:
    if model.checkpoint is None:
        raise SpecjaxError('This target has no checkpoint for transformers. Use against="plain".')
    return model.checkpoint


def _read(
    path: Path,
    model: Model,
    max_length: int,
    prompts: Any,
    given: Mapping[str, Any],
    notes: list[str],
) -> Reference:
    check_saved_for(model.quantize)
    fixed = given.keys() & {"max_new_tokens", "chat_template_kwargs"}
    if fixed or prompts is not None:
        raise SpecjaxError(
            f"A saved reference has its own {min(fixed, default='prompts')}. Give that when saving."
        )
    theirs, changed = reference.read(path, _checkpoint(model), model.target.config)
    longest = max(len(t.prompt) + n for t, n in zip(theirs.traces, theirs.limits, strict=True))
    if longest > max_length:
        raise SpecjaxError(f"{path} holds a request of {longest} tokens. Raise max_length to that.")
    if changed:
        notes.append(f"The checkpoint differs from the saved one in {some_of(changed, 3)}.")
    return theirs


def _greedy(
    model: Model, scheduler: Scheduler, ends: Sequence[int]
) -> Callable[[Sequence[int], int], Reply]:
    @functools.cache
    def answer(prompt: tuple[int, ...], limit: int) -> Reply:
        options = Options(max_new_tokens=limit, eos_token_id=tuple(ends), logprobs=True)
        return _answer(model, scheduler, [Request(prompt, options)])[0]

    answer((0,), min(2, scheduler.programs.limit - 1))  # A program's first run is slow.
    return lambda prompt, limit: answer(tuple(prompt), limit)


def _draw(
    model: Model,
    scheduler: Scheduler,
    prompts: list[list[int]],
    ways: Sequence[Options],
    count: int,
    max_length: int,
    seed: int,
    batch_size: int | None,
) -> Iterator[Sample]:
    """`count` tokens in each way, in replies to the prompts in turn, each with its own seed."""
    planned: list[tuple[int, Options, int]] = []
    for way in ways:
        left = count
        while left:
            number = len(planned) % len(prompts)
            length = min(_SAMPLE_LENGTH, left, max_length - len(prompts[number]))
            planned.append((number, way, length))
            left -= length
    logger.info("Sampling %d tokens in %d replies", count * len(ways), len(planned))
    requests = [
        Request(
            prompts[number],
            Options(**request.as_arguments(way), max_new_tokens=n, seed=(seed + index) % 2**64),
        )
        for index, (number, way, n) in enumerate(planned)
    ]
    found = _answer(model, scheduler, requests, batch_size)
    logger.info("Checking the samples")
    for (number, way, _), reply in zip(planned, found, strict=True):
        yield Sample(number, prompts[number], way, reply)


def _answer(
    model: Model, scheduler: Scheduler, requests: list[Request], batch_size: int | None = None
) -> list[Reply]:
    """Logits that are not finite are a fault to be traced to its layer, like any other."""
    free = scheduler.footprint.free()
    for each in requests:
        scheduler.footprint.check(each, free)
    found = replies(scheduler, requests, model.tokenizer, batch_size, return_errors=True)
    return [
        reply.reply if isinstance(reply, NotFiniteError) else answered(reply) for reply in found
    ]


def _speed(pairs: Sequence[tuple[Reply, Reply]]) -> tuple[float | None, float | None]:
    """Tokens per round and the speed-up, if both engines ran rounds."""
    sides = list(zip(*pairs, strict=True))
    ours, theirs = ([count for reply in side for count in reply.rounds] for side in sides)
    if not (ours and theirs):
        return None, None
    spent, their_spent = (sum(reply.decode_seconds for reply in side) for side in sides)
    return sum(ours) / len(ours), sum(ours) / spent / (sum(theirs) / their_spent)
