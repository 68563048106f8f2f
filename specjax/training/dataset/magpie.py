"""Prompts that the target writes itself, as in Magpie (arXiv 2406.08464).

Given its chat template up to where a user's message begins, a chat model goes on with a message.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from specjax.data import Template
from specjax.data.marks import ASKED, TAG
from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.serving.options import NOT_IMPLEMENTED
from specjax.text import Tokenizer
from specjax.training.dataset.store import TokenRow

logger = logging.getLogger(__name__)

_SAMPLING = {"temperature": 0.9, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_LONGEST, _SHORTEST = 96, 5  # tokens of a message
_TRIES = 5  # for each prompt that is wanted
_BATCHES = 32  # that are asked for at once
_COMPARED = 80  # Messages that begin with the same letters and digits count as one.
# A model seldom asks for code or mathematics by itself, so some messages get their first words.
MIXED_TOPICS = ("", "Write a function", "", "Solve this math problem:", "")


def opening(
    tokenizer: Tokenizer, template_kwargs: Mapping[str, Any], words: str = ""
) -> list[int] | None:
    """The tokens of a chat up to the user's first `words`, or None if no template frames them."""
    template = Template(tokenizer, 2**20, template_kwargs)
    if not (tokenizer.present and template.present and template.marks.handover):
        return None
    try:
        text = tokenizer.render(ASKED, template_kwargs)
    except SpecjaxError:  # It insists on a system's turn, which only the user's data can give.
        return None
    # A space belongs to the word after it.
    return tokenizer.tokenize((text.partition(ASKED)[0] + words).rstrip(" ")) or None


def write_prompts(
    engine: Engine,
    template_kwargs: Mapping[str, Any],
    count: int,
    *,
    first_words: Sequence[str],
    first_seed: int,
    max_prompt_tokens: int,
    batch: int,
    goes_on: Callable[[int], bool],
) -> list[TokenRow]:
    """`count` different prompts under the template, or fewer if most that are written are junk.

    The messages begin with each of `first_words` in turn. After each prompt, `goes_on` is told
    their number, and may end the work.
    """
    tokenizer = engine.model.tokenizer
    template = Template(tokenizer, max_prompt_tokens, template_kwargs)
    starts = [opening(tokenizer, template_kwargs, words) or [] for words in first_words]
    ends = tokenizer.added_ids(TAG.findall(template.marks.handover)[:1])
    options = _SAMPLING | {
        "eos_token_id": sorted({*ends, *engine.model.defaults.options.eos_token_id}),
        "max_new_tokens": max(min(_LONGEST, max_prompt_tokens - max(map(len, starts))), 1),
        "ignore_settings": tuple(NOT_IMPLEMENTED),
    }
    found: dict[str, TokenRow] = {}
    tried = 0

    def messages(wanted: int) -> Iterator[str]:
        turns = [(tried + number) % len(starts) for number in range(wanted)]
        prompts, seed = [starts[turn] for turn in turns], first_seed + tried
        replies = engine.generate_each(prompts, batch_size=batch, seed=seed, **options)
        for turn, reply in zip(turns, replies, strict=True):
            tokens = [*tokenizer.tokenize(first_words[turn]), *reply.tokens[:-1]]
            is_whole = reply.finish_reason != "length" and len(reply.tokens) > _SHORTEST
            if is_whole and not is_junk(text := tokenizer.spell(tokens).strip()):
                yield text

    has_time = True
    while has_time and len(found) < count and tried < _TRIES * count:
        # As many as should fill the list at the yield so far, since a batch's last rows are slow.
        wanted = (count - len(found)) * (tried + 6) // (len(found) + 5) + 1
        wanted = min(wanted, _TRIES * count - tried, _BATCHES * batch)
        for text in messages(wanted):
            try:
                ids = template.ids_of(text)
            except SpecjaxError:  # It is too long with the template around it.
                continue
            key = re.sub(r"\W+", "", text.casefold())[:_COMPARED]
            found.setdefault(key, TokenRow(np.array(ids), len(ids)))
            if not (has_time := goes_on(len(found))) or len(found) == count:
                break
        tried += wanted
    logger.info("The target wrote %d prompts that are new and usable", min(len(found), count))
    return list(found.values())[:count]


def is_junk(message: str) -> bool:
    """Broken characters, a template's tags, few letters, or the same words over and over."""
    words = message.casefold().split()
    return (
        "\N{REPLACEMENT CHARACTER}" in message
        or "<|" in message
        or 3 * sum(map(str.isalpha, message)) <= len(message)
        or 3 * len(set(words)) <= len(words)
    )
