"""Rows as the token ids that a model is given when it serves them."""

import itertools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from specjax.data.masks import spans
from specjax.data.reasoning import CHANNEL, THINK
from specjax.data.rows import Row
from specjax.data.tally import BadRow
from specjax.errors import SpecjaxError

_ASKED, _ANSWERED = "SpecjaxAsked", "SpecjaxAnswered"
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_OPEN_REPLY = re.compile(r"\s*<think>\s*(</think>\s*)?")
_WELL_KNOWN_OPENINGS = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|im_start\|>(system|user)\n|<start_of_turn>user\n"
    r"|<\|start_header_id\|>(system|user)<|<\|turn>(system|user)\n|\[INST\].*\[/INST\])",
    re.DOTALL,
)


class Encoder(Protocol):
    """What is needed here of `specjax.text.Tokenizer`."""

    @property
    def bos(self) -> str: ...
    @property
    def longest_token(self) -> int: ...
    def surely_exceeds(self, text: str, limit: int) -> bool: ...
    def has_template(self, template_kwargs: Mapping[str, Any]) -> bool: ...
    def render(self, prompt: Any, template_kwargs: Mapping[str, Any]) -> str: ...
    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...
    def encode(self, prompt: Any, limit: int, template_kwargs: Mapping[str, Any]) -> list[int]: ...


class Template:
    """A chat template with its arguments. Its marks are found by rendering a made-up chat.

    Attributes:
        handover: What stands between a user's words and the reply, in every turn.
        cue: What follows that in a prompt only, such as an empty block of thinking.
        end_of_turn: The tag that closes a reply, if one does.
        reasoning: How the model marks its thoughts.
    """

    def __init__(self, tokenizer: Encoder, limit: int, template_kwargs: Mapping[str, Any]) -> None:
        self.tokenizer, self._limit, self._kwargs = tokenizer, limit, template_kwargs
        self.present = tokenizer.has_template(template_kwargs)
        self.handover = self.cue = self.end_of_turn = self._start = self._opening = ""
        self.reasoning = THINK
        if self.present:
            self._find_marks()
        elif template_kwargs:
            tokenizer.render(_ASKED, template_kwargs)  # It raises, with the reason.

    def prompt_ids(self, row: Row) -> list[int]:
        """The conversation up to its last reply, as `Engine.generate` would encode it."""
        if self.is_tokenised(row):
            marked = self.spans(row) if row.mask else []
            return self.checked(row.prompt[: marked[-1][0]] if marked else row.prompt, given=True)
        if (turns := self.rendered_turns(row)) is None:
            return self.encode(self.render(row.prompt, row))
        if len(turns) > 1 and _OPEN_REPLY.fullmatch(turns[-1]) and not self.cue:
            return self.encode(self.handover.join(turns))
        return self.encode(self.handover.join([*turns[:-1], self.cue]))

    def is_tokenised(self, row: Row) -> bool:
        return isinstance(row.prompt, list) and not (row.prompt and isinstance(row.prompt[0], dict))

    def render(self, prompt: Any, row: Row, **changes: Any) -> str:
        tools = {"tools": row.tools} if row.tools else {}
        try:
            text = self.tokenizer.render(prompt, {**self._kwargs, **tools, **changes})
        except SpecjaxError as error:
            raise BadRow("does not fit the chat template", f"as follows. {error}") from None
        # Many templates pass over a role that they do not know, without a word.
        for message in [] if isinstance(prompt, str) else prompt:
            if message["role"] not in _USUAL_ROLES and str(message["content"]).strip() not in text:
                role = reprlib.repr(message["role"])
                raise BadRow("has a role that the chat template leaves out", f"namely {role}.")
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
            return self.tokenizer.tokenize(text, add_special_tokens=add_special_tokens)
        except SpecjaxError as error:
            raise BadRow("cannot be tokenised", f"as follows. {error}") from None

    def checked(self, ids: Sequence[int], *, given: bool = False) -> list[int]:
        """`given` ids come from the file, so the template's arguments cannot reach them."""
        if len(ids) > self._limit:
            raise self._too_long(f"{len(ids)} tokens")
        return self.check_vocabulary(ids, self._kwargs if given else {})

    def check_vocabulary(self, ids: Sequence[int], kwargs: Mapping[str, Any]) -> list[int]:
        try:
            return self.tokenizer.encode(ids, len(ids), kwargs)
        except SpecjaxError as error:
            raise BadRow("has token ids that cannot be used", f"as follows. {error}") from None

    def rendered_turns(self, row: Row) -> list[str] | None:
        """Text that has been through the template, split where each reply starts; else None.

        The last piece is the last reply, which is empty if the text ends with a question.
        """
        if not isinstance(row.prompt, str) or not self.present:
            return None
        text, bos = row.prompt.lstrip(), self.tokenizer.bos
        while bos and bos != self._opening and text.startswith(bos):
            text = text.removeprefix(bos).lstrip()
        if self.handover and self._opening and text.startswith(self._opening):
            text = self._start + text
            if text.endswith(self.handover.rstrip()):  # A cell's last new line is often trimmed.
                text = text.removesuffix(self.handover.rstrip()) + self.handover
            turns = text.split(self.handover)
            last, end = turns[-1].rstrip(), self.handover.split()[0]
            end = tag[0] if (tag := _TAG.match(end)) else end
            # Rendered without the generation prompt, the text stops at the end of a question.
            if last.endswith(end) and (len(turns) == 1 or self._opening in last):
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
        if not found or not self.handover:
            return found
        # A mask that was shifted for the loss starts on the last token of the handover.
        for header in (self.tokenize(self.handover + cue) for cue in (self.cue, "")):
            for shift in (0, 1):
                if all(row.prompt[: start + shift][-len(header) :] == header for start, _ in found):
                    return [(start + shift, end + shift) for start, end in found]
        return found

    def _too_long(self, size: str) -> BadRow:
        return BadRow(
            "has too long a prompt", f"of {size}, past the limit of {self._limit} tokens."
        )

    def _find_marks(self) -> None:
        asked = [{"role": "user", "content": _ASKED}]
        try:
            prompt = self.tokenizer.render(asked, self._kwargs)
        except SpecjaxError:
            # Some templates insist on a system turn. If that is not it, no row can pass.
            asked.insert(0, {"role": "system", "content": "."})
            prompt = self.tokenizer.render(asked, self._kwargs)
        try:
            chat = [*asked, {"role": "assistant", "content": _ANSWERED}, asked[-1]]
            history = self.tokenizer.render(chat, self._kwargs)
        except SpecjaxError:  # It takes single questions only.
            history = prompt
        before, _, after = prompt.partition(_ASKED)
        between, _, closing = history.partition(_ASKED)[2].partition(_ANSWERED)
        same = sum(itertools.takewhile(bool, map(str.__eq__, after, between)))
        self.reasoning = CHANNEL if "<|turn>" in prompt else THINK
        self.handover = after[:same].partition(self.reasoning.opening)[0]
        self.handover = self.handover if self.handover.strip() else ""
        self.cue = after.removeprefix(self.handover)
        self.end_of_turn = tag[0] if (tag := _TAG.match(closing.lstrip())) else ""
        # Some models open every turn with the token that they call BOS.
        bos = self.tokenizer.bos
        self._start = bos if before.startswith(bos) and bos not in self.handover else ""
        before = before.removeprefix(self._start).lstrip()
        self._opening = tag[0] if (tag := _TAG.match(before)) else before.strip()
