"""Applies the chat template and tokenizes prompts, from Python, files and the command line."""

import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from specjax.data.marks import ASKED, TAG, Marks, find_marks
from specjax.data.masks import spans
from specjax.data.messages import is_message, message_of, tools_of
from specjax.data.rows import Row
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError
from specjax.text import TemplateRefusal, Tokenizer, escapes
from specjax.text.tokenizer import SHORTEN

_TOO_LONG = "has too long a prompt"
_OPEN_REPLY = re.compile(r"\s*<think>\s*(</think>\s*)?")
_WELL_KNOWN_OPENINGS = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|im_start\|>(system|user)\n|<start_of_turn>user\n"
    r"|<\|start_header_id\|>(system|user)<|<\|turn>(system|user)\n|\[INST\].*\[/INST\])",
    re.DOTALL,
)


class Template:
    """A chat template with its arguments, and the most tokens in a prompt.

    A `raw` one leaves text as it is. In a `literal` one, no special token comes from a message.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        template_kwargs: Mapping[str, Any],
        *,
        raw: bool = False,
        literal: bool = False,
    ) -> None:
        self.tokenizer, self._limit, self._kwargs = tokenizer, limit, template_kwargs
        self._raw, self.present = raw, tokenizer.has_template(template_kwargs) and not raw
        self._is_literal = literal and tokenizer.present

    @functools.cached_property
    def marks(self) -> Marks:
        return Marks() if self._raw else find_marks(self.tokenizer, self._kwargs)

    def checked_early(self) -> "Template":
        """Refuse wrong arguments now, so that no row takes the blame for them."""
        _ = self.marks
        return self

    def ids_of(self, prompt: Any) -> list[int]:
        """Tokenize a string, messages or ids. Unlike in a row, a final answer is kept."""
        if isinstance(prompt, np.ndarray | jax.Array):
            prompt = prompt.tolist()
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
            raise SpecjaxError(
                "A prompt must be a string, a list of messages or a list of token ids, "
                f"not {reprlib.repr(prompt)}."
            )
        if not isinstance(prompt, str) and not (prompt and isinstance(prompt[0], Mapping)):
            return self._check_ids(prompt, self._limit, self._kwargs)
        try:
            if not isinstance(prompt, str):
                turns = (dict(turn) if isinstance(turn, Mapping) else turn for turn in prompt)
                prompt = [message_of(turn) if is_message(turn) else turn for turn in turns]
            return self.encode(self._text(Row(prompt, "", [], [], None), has_answer=False))
        except BadRow as fault:
            remedy = f" {SHORTEN}" * (fault.reason == _TOO_LONG)
            raise SpecjaxError(f"The request {fault}{remedy}") from None

    def prompt_ids(self, row: Row) -> list[int]:
        """Tokenize a row's conversation up to its answer."""
        if self.is_tokenised(row):
            marked = self.spans(row) if row.mask else []
            return self.checked(row.prompt[: marked[-1][0]] if marked else row.prompt, given=True)
        return self.encode(self._text(row, has_answer=True))

    def with_system(self, row: Row, system: str) -> Row:
        if self.is_tokenised(row) or self.rendered_turns(row) is not None:
            raise BadRow("is already templated", "so no system's turn can join it.")
        turns = (
            [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        )
        if turns[0]["role"] == "system":
            raise BadRow("has a system's turn of its own", "so leave out one of the two.")
        return row._replace(prompt=[{"role": "system", "content": system}, *turns])

    def _text(self, row: Row, *, has_answer: bool) -> str:
        if self._raw and not isinstance(row.prompt, str):
            raise BadRow("has messages", "and raw uses no template for them. Give it as text.")
        if self._is_literal:
            prompt = escapes.hide_in_prompt(self.tokenizer, row.prompt)
            kwargs = {**self._kwargs, **({"tools": row.tools} if row.tools else {})}
            kwargs.pop("chat_template", None)
            hidden = escapes.hide(self.tokenizer, kwargs)
            return prompt if self._raw else self.render(prompt, row, **hidden)
        if self._raw:
            return row.prompt
        if (turns := self.rendered_turns(row)) is None:
            return self.render(row.prompt, row)
        if self._kwargs.get("tools"):
            raise BadRow("is already templated", "so tools cannot join it. Give it as messages.")
        marks, last = self.marks, turns[-1]
        if _OPEN_REPLY.fullmatch(last):
            keeps_last = not marks.cue
        else:
            # A reply that is not closed is there to be continued, except in a transcript.
            is_answer = (
                row.columns == ("text",) or not marks.end_of_turn or marks.end_of_turn in last
            )
            keeps_last = bool(last.strip()) and not (has_answer and is_answer)
        return marks.handover.join([*turns[:-1], last if keeps_last else marks.cue])

    def is_tokenised(self, row: Row) -> bool:
        return isinstance(row.prompt, list) and not (row.prompt and isinstance(row.prompt[0], dict))

    def render(self, prompt: Any, row: Row, **changes: Any) -> str:
        kwargs = {**self._kwargs, **({"tools": row.tools} if row.tools else {}), **changes}
        if (tools := kwargs.get("tools")) and not (
            isinstance(tools, list | tuple) and any(map(callable, tools))
        ):
            kwargs["tools"] = tools_of(tools, of_chat=True)
        try:
            text = self.tokenizer.render(prompt, kwargs)
            # Many templates pass over a role that they do not know, without a word.
            probed = {"assistant"}
            for index, turn in enumerate([] if isinstance(prompt, str) else prompt):
                # A template may take a system's turn only as the first.
                kind = turn["role"] if index or turn["role"] == "assistant" else ""
                if kind in probed or str(turn["content"]).strip() in text:
                    continue
                probed.add(kind)
                probe = [*prompt[:index], {**turn, "content": ASKED}, *prompt[index + 1 :]]
                if ASKED.lower() not in self.tokenizer.render(probe, kwargs).lower():
                    role = reprlib.repr(turn["role"])
                    raise BadRow("has a role that the chat template leaves out", f"namely {role}.")
        except TemplateRefusal as error:
            raise BadRow("does not fit the chat template", f"as follows. {error}") from None
        return text

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered prompt."""
        if self.tokenizer.surely_exceeds(text, self._limit):
            raise self._too_long(f"{len(text)} characters")
        ids = self.tokenize(text, add_special_tokens=not self.present)
        bos = self.tokenizer.bos
        # Without a template the tokenizer adds a BOS, which the text may have already.
        if not self.present and bos and text.startswith(bos) and ids[:2] == self.tokenize(bos * 2):
            ids = ids[1:]
        return self.checked(ids)

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        try:
            tokenize = escapes.tokenize if self._is_literal else Tokenizer.tokenize
            return tokenize(self.tokenizer, text, add_special_tokens=add_special_tokens)
        except SpecjaxError as error:
            raise BadRow("cannot be tokenised", f"as follows. {error}") from None

    def checked(self, ids: Sequence[int], *, given: bool = False) -> list[int]:
        """Check the length and the ids. `given` ids are pre-tokenized, and take no template."""
        if len(ids) > self._limit:
            raise self._too_long(f"{len(ids)} tokens")
        return self.check_vocabulary(ids, self._kwargs if given else {})

    def check_vocabulary(self, ids: Sequence[int], kwargs: Mapping[str, Any]) -> list[int]:
        try:
            return self._check_ids(ids, len(ids), kwargs)
        except SpecjaxError as error:
            raise BadRow("has token ids that cannot be used", f"as follows. {error}") from None

    def rendered_turns(self, row: Row) -> list[str] | None:
        """Split already templated text where each reply starts. None for any other prompt.

        The last piece is the last reply, which is empty if the text ends with a question.
        """
        if not isinstance(row.prompt, str) or not self.present:
            return None
        text, bos = row.prompt.lstrip(), self.tokenizer.bos
        handover, opening = self.marks.handover, self.marks.opening
        while bos and bos != opening and text.startswith(bos):
            text = text.removeprefix(bos).lstrip()
        if handover and opening and text.startswith(opening):
            text = self.marks.start + text
            if text.endswith(handover.rstrip()):  # A cell's last new line is often trimmed.
                text = text.removesuffix(handover.rstrip()) + handover
            turns = text.split(handover)
            last, end = turns[-1].rstrip(), handover.split()[0]
            end = tag[0] if (tag := TAG.match(end)) else end
            # Rendered without the generation prompt, the text stops at the end of a question.
            if last.endswith(end) and (len(turns) == 1 or opening in last):
                turns[-1:] = [last.removesuffix(end), ""]
            if len(turns) > 1:
                return turns
        if _WELL_KNOWN_OPENINGS.match(row.prompt):
            raise BadRow(
                "is already templated, but cut or for another model", "so give it as messages."
            )
        return None

    def spans(self, row: Row) -> list[tuple[int, int]]:
        """Where the mask of a tokenised row puts the replies."""
        found = spans(row.mask or [])
        if not found or not self.marks.handover:
            return found
        # A mask that was shifted for the loss starts on the last token of the handover.
        for header in (self.tokenize(self.marks.handover + cue) for cue in (self.marks.cue, "")):
            for shift in (0, 1):
                if all(row.prompt[: start + shift][-len(header) :] == header for start, _ in found):
                    return [(start + shift, end + shift) for start, end in found]
        return found

    def _check_ids(self, ids: Sequence[Any], limit: int, kwargs: Mapping[str, Any]) -> list[int]:
        if kwargs:
            raise SpecjaxError("chat_template_kwargs cannot apply to token ids. Pass messages.")
        return self.tokenizer.check_ids(ids, limit)

    def _too_long(self, size: str) -> BadRow:
        return BadRow(_TOO_LONG, f"of {size}, past the limit of {self._limit} tokens.")
