"""`/v1/chat/completions`."""

import uuid
from typing import Any

import pydantic_core

from specjax.server.answer import LEAST_LOGPROB, Answer
from specjax.server.bodies import ChatBody, Function, Tool
from specjax.server.calls import ToolCall
from specjax.server.driver import Piece
from specjax.server.errors import Refusal
from specjax.server.message import MessageReader

_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Chat(Answer):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    _body: ChatBody

    def prepare(self) -> None:
        body, options = self._body, self._options
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if (most := body.max_completion_tokens) and options.setdefault(
            "max_new_tokens", most
        ) != most:
            raise Refusal(
                400, "max_tokens and max_completion_tokens differ. Give one.", "max_tokens"
            )
        options |= {
            "logprobs": body.logprobs,
            "top_logprobs": body.top_logprobs,
            "tools": [tool.model_dump(exclude_none=True) for tool in body.tools],
            "continue_final_message": body.continue_final_message,
            "chat_template_kwargs": self._template_arguments(),
            "split_special_tokens": True,
        }
        functions, arguments = self._callable_tools(), options["chat_template_kwargs"]
        tools = {each.name: each.parameters or _NO_ARGUMENTS for each in functions}
        strict = {each.name for each in functions if each.strict}
        thinks = options.keys() & {"json_schema", "regex"} and self._tokenizer.thinks(arguments)
        if thinks and arguments.setdefault("enable_thinking", False):
            raise Refusal(400, "A reply in a set format leaves no room for thinking.")
        self._ask([list(map(_message, body.messages))], options)
        first = self.requests[0]
        prompt = None if first.grammar else self._tokenizer.spell(first.prompt[-8:])
        self._readers = [MessageReader(prompt, tools, strict) for _ in self.requests]

    def _template_arguments(self) -> dict[str, Any]:
        body, arguments = self._body, dict(self._body.chat_template_kwargs)
        if barred := arguments.keys() & {"chat_template", "tools"}:
            problem = f"chat_template_kwargs cannot set {min(barred)} here."
            raise Refusal(400, problem, "chat_template_kwargs")
        if body.add_generation_prompt is not None:
            arguments["add_generation_prompt"] = body.add_generation_prompt
        if body.reasoning_effort == "none":
            arguments["enable_thinking"] = False
        elif body.reasoning_effort:  # A template that has no use for it refuses it.
            arguments["reasoning_effort"] = body.reasoning_effort
        return arguments

    def _callable_tools(self) -> list[Function]:
        """If the reply must be a call, or else fit a schema, this sets the grammar for that."""
        choice, options = self._body.tool_choice, self._options
        functions = [tool.function for tool in self._body.tools if choice != "none"]
        if isinstance(choice, Tool):
            functions = [each for each in functions if each.name == choice.function.name]
        if choice not in ("auto", "none") and not functions:
            raise Refusal(400, "tool_choice needs a tool that is among the tools.", "tool_choice")
        if not functions or (choice == "auto" and not options.keys() & {"json_schema", "regex"}):
            return functions
        if "regex" in options:
            problem = 'A reply under a regex can call no tools. Set tool_choice to "none".'
            raise Refusal(400, problem, "tool_choice")
        # With an id of its own, a schema's references stay within it.
        replies = [{**options["json_schema"], "$id": "reply"}] if choice == "auto" else []
        for number, each in enumerate(functions):
            arguments = {**(each.parameters or _NO_ARGUMENTS), "$id": f"tool-{number}"}
            fields = {"name": {"const": each.name}, "arguments": arguments}
            call = {"properties": fields, "required": list(fields), "additionalProperties": False}
            replies.append({"type": "object", **call})
        is_strict = choice == "auto" or any(each.strict for each in functions)
        options["json_schema"] = {"anyOf": replies, "x-guidance": {"lenient": not is_strict}}
        return functions

    def _choice(self, piece: Piece) -> dict[str, Any] | None:
        body, reply = self._body, piece.reply
        reasoning, content, calls = self._readers[piece.choice].read(
            piece.text, is_last=bool(reply)
        )
        message: dict[str, Any] = {}
        if not piece.span.start:
            message = {"role": "assistant", "content": None if calls else ""}
        if content:
            message["content"] = content
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls := calls[: None if body.parallel_tool_calls else 1]:
            numbered = ({"index": i} if body.stream else {} for i in range(len(calls)))
            message["tool_calls"] = [i | _call(c) for i, c in zip(numbered, calls, strict=True)]
        if not (message or reply or body.logprobs):
            return None
        reason = reply and reply.finish_reason
        return {
            "delta" if body.stream else "message": message,
            "logprobs": {"content": self._logprobs(piece)} if body.logprobs else None,
            "finish_reason": "tool_calls" if calls and reason == "stop" else reason,
        }

    def _logprobs(self, piece: Piece) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, spelled = self._tokenizer.piece(token), list(self._tokenizer.bytes_of(token))
            return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": spelled}

        update, found = piece.update, []
        for index in piece.span:
            top = update.ranks[index].top.items() if self._body.top_logprobs else ()
            own = entry(update.tokens[index], update.logprobs[index])
            found.append(own | {"top_logprobs": [entry(*pair) for pair in top]})
        return found


def _message(given: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise Refusal(400, f"Each message needs a role out of {', '.join(_ROLES)}.", "messages")
    calls, content = given.get("tool_calls") or [], given.get("content")
    try:  # The readers of files would also take Python's literals, of any depth.
        for function in (call["function"] for call in calls):
            if isinstance(arguments := function.get("arguments"), str):
                function["arguments"] = pydantic_core.from_json(arguments or "{}")
    except (TypeError, KeyError, AttributeError):
        raise Refusal(400, "tool_calls must be a list of calls of functions.", "messages") from None
    except ValueError as error:
        raise Refusal(400, f"A call's arguments must be JSON ({error}).", "messages") from None
    if given.get("function_call"):
        raise Refusal(400, "function_call is not supported. Send tool_calls.", "messages")
    return given | {
        "role": _ROLES[role],
        "content": "" if content is None and role == "assistant" else content,
    }


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
