"""Runs a checkpoint in transformers. This is the only module that needs PyTorch."""

import contextlib
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float

from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.sources import ADAPTER_CONFIG
from specjax.errors import SpecjaxError, first_line
from specjax.parity.adapters import attach, require_peft
from specjax.parity.quantized import Widened
from specjax.parity.tolerance import Rounding
from specjax.parity.trace import Trace, fed_text, make_trace, probes, wanted_logits

logger = logging.getLogger(__name__)

_WITHOUT = "Comparing with plain decoding needs no transformers: --against plain."
_SAFELY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_RUN = 32  # inputs that share a scale


def versions() -> str:
    return f"transformers {transformers.__version__}, PyTorch {torch.__version__}"


def record(
    checkpoint: Checkpoint,
    prompts: Sequence[list[int]],
    limits: Sequence[int],
    ends: Sequence[int],
    device: str,
    quantize: str | None = None,
) -> tuple[list[Trace], Rounding]:
    """Greedy replies of at most `limits` tokens in float32, and what bfloat16 changes in them."""
    if checkpoint.adapter and not quantize:
        require_peft()
    checkpoint.tensors()  # transformers may read only what has been checked and downloaded.
    _check_device(device)
    widened = Widened(checkpoint, quantize) if Widened.is_needed(checkpoint, quantize) else None
    with _undisturbed(checkpoint):
        model, exact, routing = _load(checkpoint, torch.float32, device, widened), [], []
        for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True), 1):
            logger.info("transformers answers prompt %d of %d", number, len(prompts))
            trace, leads = _trace(model, np.array(prompt), _answer(model, prompt, limit, ends))
            exact.append(trace)
            routing.append(leads)
        del model
        gc.collect()
        # Converting the model would also round the rope's frequencies, which loading does not.
        model = _load(checkpoint, torch.bfloat16, device, widened)
        is_coarse, head = widened and widened.has_int4, model.get_output_embeddings().weight
        with _CoarseInputs(head) if is_coarse else contextlib.nullcontext():
            rounded = [_trace(model, trace.prompt, trace.reply)[0] for trace in exact]
    if not all(np.isfinite(trace.logits).all() for trace in exact + rounded):
        raise SpecjaxError(
            f"In transformers, {checkpoint.name} gives logits that are not numbers. Its weights "
            "are damaged: download it again."
        )
    return exact, Rounding.measured(rounded, exact, routing)


def _check_device(device: Any) -> None:
    try:
        torch.zeros(1, device=device).tolist()
    except Exception as error:  # The type depends on the backend that is missing.
        raise SpecjaxError(
            f"PyTorch cannot use the device {device!r} ({first_line(error).rstrip('.')}). "
            "Leave torch_device out to use the CPU."
        ) from None


@contextlib.contextmanager
def _undisturbed(checkpoint: Checkpoint) -> Iterator[None]:
    """No TF32 and no chatter, until the user's own settings come back."""
    chatter = transformers.logging
    verbosity, has_bars = chatter.get_verbosity(), chatter.is_progress_bar_enabled()
    precision = torch.get_float32_matmul_precision()
    chatter.set_verbosity_error()
    chatter.disable_progress_bar()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
            yield
    except SpecjaxError:
        raise
    except Exception as error:  # A model that it only half supports may raise anything.
        raise _cannot_run(checkpoint, first_line(error).rstrip(".")) from error
    finally:
        torch.set_float32_matmul_precision(precision)
        chatter.set_verbosity(verbosity)
        if has_bars:
            chatter.enable_progress_bar()


def _load(
    checkpoint: Checkpoint, dtype: torch.dtype, device: str, widened: Widened | None = None
) -> Any:
    family = checkpoint.config.get("model_type")
    if family not in transformers.CONFIG_MAPPING:
        raise _cannot_run(
            checkpoint,
            f"it has no family {family}, and code from a checkpoint is never run. A newer "
            "transformers may have it",
        )
    base = checkpoint.base or checkpoint
    if (base.folder / ADAPTER_CONFIG).is_file():
        raise _cannot_run(
            checkpoint, f"it would add the adapter that lies in {base.folder}. Move that away"
        )
    logger.info("Loading %s in transformers, in %s", checkpoint.name, str(dtype).split(".")[-1])
    loader: Any = transformers.AutoModelForCausalLM
    folder, given = base.folder, {"config": _config(base), "use_safetensors": True}
    if widened:
        folder, (loader, given) = None, _from_values(given["config"], widened, dtype)
    model, report = loader.from_pretrained(
        folder,
        dtype=dtype,
        # Left open, these could be set by the checkpoint, to a kernel from the hub.
        attn_implementation="sdpa",
        experts_implementation="eager",
        output_loading_info=True,
        **given,
        **_SAFELY,
    )
    parts = model.get_decoder(), model.get_output_embeddings()
    used = tuple(f"{name}." for name, module in model.named_modules() if module in parts)
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(used)):
        raise _cannot_run(checkpoint, f"it finds no {missing[0]}, and would make one up")
    if widened and (lost := sorted(report["unexpected_keys"])):
        raise _cannot_run(checkpoint, f"it has no place for {lost[0]}")
    if checkpoint.adapter and not (widened and widened.is_merged):
        attach(model, checkpoint.adapter.path, checkpoint.config)
    model.generation_config = transformers.GenerationConfig()
    return model.to(device).eval()


def _config(checkpoint: Checkpoint) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, **_SAFELY)
    text = config.get_text_config()
    # Of a multimodal wrapper only the text model may be built, which would lose these settings.
    if getattr(config, "tie_word_embeddings", False):
        text.tie_word_embeddings = True
    if fp8 := vars(config).get("quantization_config") or vars(text).get("quantization_config"):
        # Beside a GPU, it would otherwise round activations too, with a kernel from the hub.
        config.quantization_config = text.quantization_config = {**fp8, "dequantize": True}
    return config


def _from_values(config: Any, widened: Widened, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The class and the arguments that load a wide model, so that no format's library is needed."""
    text = config.get_text_config()
    text.vocab_size = widened.config.vocab_size
    for level in (config, text):
        vars(level).pop("quantization_config", None)
        level.tie_word_embeddings = widened.config.tied_head
    loader: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    tensors = {
        name: torch.from_numpy(values).to(dtype if was_narrow else torch.float32)
        for name, values, was_narrow in widened
    }
    is_text = loader.config_class is type(text)
    return loader, {"config": text if is_text else config, "state_dict": tensors}


def _answer(model: Any, prompt: list[int], limit: int, ends: Sequence[int]) -> np.ndarray:
    ids = torch.tensor([prompt], device=model.device)
    settings = transformers.GenerationConfig(
        do_sample=False, max_new_tokens=limit, eos_token_id=list(ends) or None, pad_token_id=0
    )
    text = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=settings)
    return text[0, len(prompt) :].cpu().numpy()


def _trace(
    model: Any, prompt: np.ndarray, reply: np.ndarray
) -> tuple[Trace, Float[np.ndarray, "probes stages"]]:
    """One pass over the text. Also returns `Rounding.routing`."""
    text, wanted = fed_text(prompt, reply), wanted_logits(prompt, reply)
    layers, probed, streams = model.get_decoder().layers, probes(len(text)), []
    routers = _Routers(len(text), len(layers) + 3, stage=lambda: len(streams))

    def keep(stream: Any) -> None:
        stream = stream[0] if isinstance(stream, tuple) else stream
        streams.append(stream[0, probed].float().cpu().numpy())

    with contextlib.ExitStack() as hooks, routers:
        hooks.enter_context(layers[0].register_forward_pre_hook(lambda _, given: keep(given)))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda _, given, new: keep(new)))
        tensor = functools.partial(torch.tensor, device=model.device)
        output = model(tensor(text[None]), use_cache=False, logits_to_keep=tensor(wanted))
    logits = dict(zip(wanted.tolist(), output.logits[0].float().cpu().numpy(), strict=True))
    upstream = np.minimum.accumulate(np.minimum.accumulate(routers.leads, axis=0), axis=1)
    return make_trace(prompt, reply, np.stack(streams, axis=1), logits), upstream[probed]


class _Routers(torch.overrides.TorchFunctionMode):
    """Notes by what share of its score each token's last expert led the first one left out.

    The families' routers have nothing in common but that they call `topk`.
    """

    def __init__(self, length: int, stages: int, stage: Callable[[], int]) -> None:
        super().__init__()
        self.leads, self._stage = np.full((length, stages), np.inf), stage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, torch.Tensor.topk):
            scores, picked = args[0].float().cpu().numpy(), result[0].shape[-1]
            if picked < scores.shape[-1] and scores.size == len(self.leads) * scores.shape[-1]:
                self._note(scores.reshape(len(self.leads), -1), picked)
        return result

    def _note(self, scores: Float[np.ndarray, "length choices"], picked: int) -> None:
        last, first_out = np.sort(scores)[:, [-picked, -picked - 1]].T
        usual = np.abs(np.nan_to_num(scores, neginf=0.0)).mean(axis=-1)
        lead = (last - first_out) / np.maximum(np.maximum(np.abs(last), usual), 1e-20)
        column = self.leads[:, self._stage()]
        np.minimum(column, np.minimum(lead, 1), out=column)


class _CoarseInputs(torch.overrides.TorchFunctionMode):
    """Rounds the inputs of the layers' products to 8 bits, as the CPU kernels do against 4 bits.

    The harm depends on a model's outliers, so it is measured along with that of bfloat16.
    """

    def __init__(self, head: Any) -> None:
        super().__init__()
        self._head = head

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and args[1] is not self._head:
            x, width = args[0], args[0].shape[-1]
            runs = torch.nn.functional.pad(x.float(), (0, -width % _RUN)).unflatten(-1, (-1, _RUN))
            steps = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
            args = (((runs / steps).round() * steps).flatten(-2)[..., :width].to(x), *args[1:])
        return func(*args, **kwargs or {})


def _cannot_run(checkpoint: Checkpoint, reason: str) -> SpecjaxError:
    return SpecjaxError(f"{versions()} cannot run {checkpoint.name}: {reason}. {_WITHOUT}")
