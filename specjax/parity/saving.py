"""Has transformers make a reference, for a comparison now or in a file for a later one."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints.files import Checkpoint
from specjax.data import Template
from specjax.errors import SpecjaxError
from specjax.parity import reference, request
from specjax.parity.reference import Reference
from specjax.serving.model import TargetFiles


def save_reference(
    target: str | os.PathLike[str] | TargetFiles,
    path: str | os.PathLike[str],
    prompts: Any = None,
    *,
    max_new_tokens: int | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    torch_device: str | None = None,
) -> None:
    """Run `target` in transformers, and save its outputs for `Engine.compare(path)`.

    JAX loads no weight and takes no device.
    """
    options = {"max_new_tokens": max_new_tokens, "chat_template_kwargs": chat_template_kwargs}
    given, destination = request.check_given(options), reference.check_destination(path)
    require_pytorch()
    files = target if isinstance(target, TargetFiles) else TargetFiles(target)
    tokenizer, limit = files.tokenizer(), files.config.max_positions
    prompts, limits = request.read_prompts(
        prompts,
        given,
        lambda prompt, kwargs: Template(tokenizer, limit, kwargs).ids_of(prompt),
        has_tokenizer=tokenizer.present,
        vocab_size=files.config.vocab_size,
        max_length=limit,
    )
    ends = files.defaults.options.eos_token_id
    reference.write(
        make_reference(files.checkpoint, prompts, limits, ends, torch_device), destination
    )


def make_reference(
    checkpoint: Checkpoint,
    prompts: list[list[int]],
    limits: list[int],
    ends: Sequence[int],
    device: str | None,
    quantize: str | None = None,
) -> Reference:
    pytorch, device = require_pytorch(), "cpu" if device is None else device
    traces, rounding = pytorch.record(checkpoint, prompts, limits, ends, device, quantize)
    origin = checkpoint.name, reference.digests(checkpoint), pytorch.versions()
    return Reference(traces, rounding, limits, list(ends), *origin)


def require_pytorch() -> Any:
    try:
        from specjax.parity import pytorch
    except (ImportError, OSError) as error:
        raise SpecjaxError(
            f"Comparing with transformers needs PyTorch ({error}). Install it with `pip install "
            "torch`, which the extra specjax[compare] does too. Or do without: --against plain, "
            "or --against FILE with a file that --save wrote on another machine."
        ) from None
    return pytorch
