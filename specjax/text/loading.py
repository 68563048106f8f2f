"""Loads a tokenizer. What transformers makes of its files is kept, since that takes seconds."""

import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from specjax.errors import SpecjaxError

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
OLDER_FILES = ("vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model")

# What AutoTokenizer would choose for these. Asking it imports PyTorch, which takes seconds.
DIRECT_CLASSES = {
    **dict.fromkeys(("GPT2Tokenizer", "GPT2TokenizerFast"), "GPT2Tokenizer"),
    **dict.fromkeys(("GemmaTokenizer", "GemmaTokenizerFast"), "GemmaTokenizer"),
    **dict.fromkeys(("Qwen2Tokenizer", "Qwen2TokenizerFast"), "Qwen2Tokenizer"),
    **dict.fromkeys(("PreTrainedTokenizerFast", "TokenizersBackend"), "TokenizersBackend"),
}


class Kept:
    """Stands in for a tokenizer of transformers that adds nothing to its pipeline."""

    def __init__(self, stored: bytes) -> None:
        header, _, pipeline = stored.partition(b"\n")
        self.chat_template, self.special_tokens_map = json.loads(header)
        self.backend_tokenizer = own = tokenizers.Tokenizer.from_buffer(pipeline)
        own.no_padding()
        own.no_truncation()
        self.added_tokens_decoder = own.get_added_tokens_decoder()
        self.convert_ids_to_tokens, self.get_vocab = own.id_to_token, own.get_vocab
        self.bos_token, self.eos_token, self.eot_token = (
            self.special_tokens_map.get(f"{name}_token") for name in ("bos", "eos", "eot")
        )

    def encode(self, text: str, *, add_special_tokens: bool, verbose: bool) -> list[int]:
        # Unlike a single text, a batch leaves Python's lock to other threads.
        pipeline = self.backend_tokenizer
        return pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], *, clean_up_tokenization_spaces: bool) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def get_chat_template(self, given: Any, tools: Any) -> Any:
        return self.chat_template if given is None else given


def load(name: str, folder: Path, class_name: str | None) -> Any:
    from specjax import cache  # It imports JAX, which a command does only after this package.

    try:
        paths = [*(folder / each for each in (*FILES, *OLDER_FILES)), *folder.glob("*templates/*")]
        files = [(p.name, hashlib.sha256(p.read_bytes()).digest()) for p in paths if p.is_file()]
    except OSError as error:
        raise _unreadable(name, error) from None
    versions = importlib.metadata.version("transformers"), tokenizers.__version__
    path = (
        cache.cache_folder("tokenizers") / f"{cache.digest(files, class_name, versions)}.tokenizer"
    )
    if (stored := cache.read(path)) is None:
        made = from_transformers(name, folder, class_name)
        is_plain = type(made).__name__ in DIRECT_CLASSES.values() and not made.split_special_tokens
        if not (is_plain and isinstance(made.chat_template, str | None)):
            return made
        header = json.dumps([made.chat_template, made.special_tokens_map])
        cache.write(path, stored := f"{header}\n{made.backend_tokenizer.to_str()}".encode())
    return Kept(stored)


def from_transformers(name: str, folder: Path, class_name: str | None) -> Any:
    def not_about_pytorch(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logging.getLogger("transformers").addFilter(not_about_pytorch)
    try:
        import transformers  # The import takes a second.
    finally:
        logging.getLogger("transformers").removeFilter(not_about_pytorch)
    try:
        path = folder / "tokenizer_config.json"
        declared = json.loads(path.read_bytes()).get("tokenizer_class") if path.is_file() else None
        chosen = class_name or DIRECT_CLASSES.get(declared or "", "AutoTokenizer")
        # A transformers too old to have the class can still follow tokenizer.json.
        loader = getattr(transformers, chosen, transformers.TokenizersBackend)
        return loader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # tokenizers reports a damaged file as a bare Exception.
        raise _unreadable(name, error) from None


def _unreadable(name: str, error: Exception) -> SpecjaxError:
    return SpecjaxError(
        f"The tokenizer of {name} cannot be read ({error}). Download tokenizer.json and "
        "tokenizer_config.json again."
    )
