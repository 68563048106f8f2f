"""What 8 and 4 bits lose, in specjax and in llama.cpp, and the memory that specjax then needs.

The text is chats of the prompts with the wide model's answers, cut into chunks. Each library is
held against its own wide model, on the second half of each chunk, as llama-perplexity does it.
"""

import gc
import multiprocessing
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import specjax
from eval.common.decoding import mixed_prompts
from eval.common.report import Row, print_table, run
from eval.quantization.peak import peak_memory
from eval.race.entries import GGUF_TYPES, gguf, llama_program
from pallas_kernels import thread_count
from specjax.cli.flags import DEFAULT_TARGET
from specjax.parity.divergence import divergence

_WIDTHS = (8, 4)


def memory(target: str = DEFAULT_TARGET, small: str = DEFAULT_TARGET) -> None:
    """The runtime's own memory is the peak with the `small` model, less that model's weights."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        own = np.subtract(*pool.apply(peak_memory, (small, "int4")))
        found = {bits: pool.apply(peak_memory, (target, f"int{bits}")) for bits in _WIDTHS}
    print(f"The runtime's own: {own / 1e6:.0f} MB")
    print_table(
        {"Bits": bits, "Weights, MB": round(size / 1e6), "Peak, MB": round(peak / 1e6)}
        | {"Less the runtime's, over the weights": f"{(peak - own) / size:.2f}"}
        for bits, (peak, size) in found.items()
    )


def loss(
    prompts: list[str],
    llama_cpp: Path,
    out: Path,
    target: str = DEFAULT_TARGET,
    limit: int = 2,
    max_new_tokens: int = 96,
    chunk: int = 256,
) -> None:
    """Prints the mean KL divergence from the wide model, and how often the best token agrees.

    Args:
        llama_cpp: Its source, with `llama-perplexity` and `llama-quantize` built in `build`.
        out: The folder for its models and the text. The race's may serve.
        limit: The prompts of each file.
    """
    out.mkdir(parents=True, exist_ok=True)
    text, base = out / "chats.txt", out / "wide.logits"
    wide = specjax.load(target, None, dtype="float32")
    asked = mixed_prompts(wide, prompts, limit, max_new_tokens)
    replies = wide.generate_many(asked, max_new_tokens=max_new_tokens, temperature=0)
    # llama-perplexity would read a special token's spelling as plain text.
    chats = (ids + reply.tokens for ids, reply in zip(asked, replies, strict=True))
    text.write_text("\n".join(map(wide.model.tokenizer.decode, chats)))

    def perplexity(kind: str, *flags: object) -> str:
        model = gguf(llama_cpp, target, kind, out)
        command = [llama_program(llama_cpp, "llama-perplexity"), "--model", model, *flags]
        command += ["--file", text, "--ctx-size", chunk, "--batch-size", chunk]
        command += ["--kl-divergence-base", base, "--threads", thread_count()]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
        return done.stdout + done.stderr

    perplexity("f16")
    count = np.fromfile(base, "<i4", 3, offset=8)[2]  # After a mark, the chunk and the vocabulary.
    chunks = np.fromfile(base, "<i4", count * chunk, offset=20).reshape(count, chunk).tolist()

    def logits(engine: specjax.Engine) -> np.ndarray:
        return np.concatenate([engine.logits(ids)[chunk // 2 : -1] for ids in chunks])

    exact = logits(wide)
    del wide

    def rows() -> Iterator[Row]:
        for bits in _WIDTHS:
            gc.collect()
            narrow = specjax.load(target, None, dtype="bfloat16", quantize=f"int{bits}")
            ours, kind = divergence(exact, logits(narrow)), GGUF_TYPES[bits][0]
            printed = perplexity(kind, "--kl-divergence")
            kl, same = (
                float(re.findall(rf"{name}: *([\d.]+)", printed)[-1])
                for name in ("Mean +KLD", "Same top p")
            )
            size = Path(gguf(llama_cpp, target, kind, out)).stat().st_size
            own_size = narrow.target.bytes_per_weight * narrow.target.config.parameter_count()
            yield _row(f"specjax int{bits}", own_size, ours.kl, ours.agreement)
            yield _row(f"llama.cpp {kind}", size, kl, same / 100)

    print(f"{len(exact)} positions in {count} chunks")
    print_table(rows())


def _row(name: str, size: float, kl: float, agreement: float) -> Row:
    figures = {"MB": round(size / 1e6), "Mean KL": f"{kl:.5f}", "Same best": f"{agreement:.1%}"}
    return {"Library and weights": name, **figures}


if __name__ == "__main__":
    run({"loss": loss, "memory": memory}, __doc__)
