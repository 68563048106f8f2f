"""A row's own answers, each with the prompt that the model would have had when it wrote it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specjax.data.marks import ANSWERED
from specjax.data.messages import REASONING_KEYS, Message
from specjax.data.reasoning import is_unfinished, split_thought
from specjax.data.rows import Row
from specjax.data.tally import BadRow
from specjax.data.template import Template

_CONTEXT = 32  # characters of the prompt that may decide how a reply's first word is tokenised


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    loss: BadRow | None
    """Why a part of the reply is missing."""


class Replies:
    def __init__(self, template: Template, limit: int, end_tokens: Sequence[int]) -> None:
        self._template, self._marks, self._limit = template, template.marks, limit
        # A checkpoint's end tokens do not always include the one that its template writes.
        own = template.tokenize(tag) if (tag := template.marks.end_of_turn) else []
        self._ends = [*(own if len(own) == 1 else []), *end_tokens]

    def turns(self, row: Row) -> Iterator[Turn | BadRow]:
        """Yield a `BadRow` for a bad reply, and raise it if it would spoil all later turns."""
        if self._template.is_tokenised(row):
            return self._from_ids(row)
        if (pieces := self._template.rendered_turns(row)) is None:
            return self._from_messages(row)
        return self._from_text(pieces, row)

    def _from_ids(self, row: Row) -> Iterator[Turn | BadRow]:
        ids = row.prompt
        if row.mask is not None and not any(row.mask):
            raise BadRow("has a mask of zeros only", "so it marks no reply. Check how it was made.")
        for start, end in self._template.spans(row) if row.mask else self._unmarked_spans(ids):
            if not start:
                yield BadRow("has a reply with no prompt before it")
                continue
            prompt = self._template.checked(ids[:start], given=True)
            # Some masks leave the end token out, and some take in the new line after it.
            end += end < len(ids) and ids[end] in self._ends
            yield self._turn(prompt, ids[start:end], None)

    def _unmarked_spans(self, ids: list[int]) -> Iterator[tuple[int, int]]:
        header = self._template.tokenize(self._marks.handover) if self._marks.handover else []
        for index, token in enumerate(ids if header else []):
            if token == header[0] and ids[index : (start := index + len(header))] == header:
                yield start, min(start + self._limit + 1, len(ids))

    def _from_text(self, pieces: list[str], row: Row) -> Iterator[Turn | BadRow]:
        handover, cue, marks = self._marks.handover, self._marks.cue, self._marks.reasoning
        for index, reply in enumerate(pieces[1:], 1):
            prompt = handover.join([*pieces[:index], cue])
            if index == len(pieces) - 1 and not split_thought(reply)[1].strip() and row.answers:
                reply = f"{row.answers[0]['content']}{self._marks.end_of_turn}"
            if marks.is_open(cue) and marks.closing in reply and marks.opening not in reply:
                reply = marks.opening + reply
            thought, answer = split_thought(reply)
            if thought and is_unfinished(reply):
                yield self._unfinished(prompt, thought)
            elif answer.strip() and marks.opening in cue:
                yield self._encoded(prompt, *marks.continuation(prompt, thought, answer))
            elif answer.strip():
                yield self._encoded(prompt, reply.removeprefix(cue), None)

    def _from_messages(self, row: Row) -> Iterator[Turn | BadRow]:
        is_text = isinstance(row.prompt, str)
        chat = [{"role": "user", "content": row.prompt}] if is_text else row.prompt
        chat, asked = [*chat, *row.answers], False
        for index, message in enumerate(chat):
            if message["role"] != "assistant":
                asked = asked or message["role"] != "system"
            elif asked:  # A greeting that opens the chat answers nothing.
                history = row.prompt if is_text and index == 1 else chat[:index]
                prompt = self._template.render(history, row)
                yield self._reply(prompt, chat[:index], message, row)

    def _reply(
        self, prompt: str, history: list[Message], message: Message, row: Row
    ) -> Turn | BadRow:
        content = message["content"] if isinstance(message["content"], str) else ""
        marks = self._marks.reasoning
        inline, answer = split_thought(content)
        thought = inline or str(message.get("reasoning_content") or "").strip()
        if not (thought or answer.strip() or "tool_calls" in message):
            return BadRow("has an empty reply")
        if self._spells_an_end(thought + answer):
            return BadRow("has a reply that spells an end token", "where decoding would stop.")
        if inline and is_unfinished(content):
            return self._unfinished(prompt, thought)
        if not self._template.present:
            return self._encoded(prompt, *marks.continuation(prompt, thought, answer), close=True)

        whole = self._template.render([*history, message], row, add_generation_prompt=False)
        reply = whole.removeprefix(prompt)
        misplaced = thought and (thought not in reply or marks.is_off(prompt))
        unopened = marks.is_open(prompt) and (marks.closing not in reply or marks.opening in reply)
        foreign = inline and marks.opening not in content
        if whole.startswith(prompt) and not (misplaced or unopened or foreign):
            return self._encoded(prompt, reply, None, close=True)
        # The template leaves reasoning out, or shows a past reply otherwise than it prompts one.
        bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        whole, probe = (
            self._template.render([*history, turn], row, add_generation_prompt=False)
            for turn in ({**bare, "content": answer}, {"role": "assistant", "content": ANSWERED})
        )
        # In Gemma 4, the answer after a tool's result goes on in the turn of the call.
        before, handover = probe.rpartition(ANSWERED)[0], self._marks.handover
        if (
            not whole.startswith(before)
            and handover
            and prompt.endswith(handover + self._marks.cue)
        ):
            before = before[: before.rfind(handover) + len(handover)]
        if not before or not whole.startswith(before):
            return BadRow("has a reply that the chat template does not show after its prompt")
        answer = split_thought(whole.removeprefix(before))[1]
        return self._encoded(prompt, *marks.continuation(prompt, thought, answer), close=True)

    def _unfinished(self, prompt: str, thought: str) -> Turn | BadRow:
        """Encode a reply that stops within its reasoning, without an end token."""
        fault = BadRow("has a reply that ends within its reasoning")
        marks = self._marks.reasoning
        if marks.is_off(prompt):
            return fault
        opening = "" if marks.is_open(prompt) else f"{marks.opening}\n"
        return self._encoded(prompt, opening + thought, fault)

    def _spells_an_end(self, text: str) -> bool:
        return any(token in self._ends for token in self._template.tokenize(self._clipped(text)))

    def _clipped(self, text: str) -> str:
        """Enough of the text to pass the limit, as tokenizing megabytes takes long."""
        if len(text) <= 16 * self._limit:
            return text
        return text[: (self._limit + 2) * self._template.tokenizer.longest_token]

    def _encoded(
        self, prompt: str, reply: str, loss: BadRow | None, *, close: bool = False
    ) -> Turn:
        prompt_ids, tokenize = self._template.encode(prompt), self._template.tokenize
        reply = self._clipped(reply)
        # On its own, a reply may gain a leading space. After the prompt, it may merge with it.
        before, joined = tokenize(prompt[-_CONTEXT:]), tokenize(prompt[-_CONTEXT:] + reply)
        ids = joined[len(before) :] if joined[: len(before)] == before else tokenize(reply)
        return self._turn(prompt_ids, ids + self._ends[:1] * close, loss)

    def _turn(self, prompt: list[int], reply: list[int], loss: BadRow | None) -> Turn:
        length = next((i for i, token in enumerate(reply, 1) if token in self._ends), len(reply))
        if length > self._limit:
            loss = BadRow("has too long a reply", f"past the limit of {self._limit} tokens.")
        reply = reply[: min(length, self._limit)]
        return Turn(prompt, reply and self._template.check_vocabulary(reply, {}), loss)
