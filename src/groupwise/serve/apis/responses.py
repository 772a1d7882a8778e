"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from groupwise.data.tool_calls import with_json_arguments
from groupwise.serve.answer import Answer
from groupwise.serve.apis.body import (
    Arguments,
    Block,
    Body,
    Content,
    Count,
    Function,
    Json,
    Part,
    Settings,
    Text,
    block_steps,
    blocks_of,
    tool_call,
)
from groupwise.serve.apis.completions import OPENAI_LABELS, Format, ToolChoice
from groupwise.serve.calls import Call
from groupwise.types import Message


class InputMessage(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(Part):
    type: Literal["reasoning"]
    content: Text = ""


class FunctionCall(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class FunctionOutput(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _as_items(given: Any) -> Any:
    """Return the input as a list of items. A message need not say that it is one."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


Item = Annotated[
    InputMessage | Reasoning | FunctionCall | FunctionOutput, Field(discriminator="type")
]


class Tool(Function):
    type: Literal["function"]


class TextSettings(Settings):
    labels = ("verbosity",)
    format: Format = Format()


class ReasoningSettings(Settings):
    labels = ("summary",)  # The reasoning is returned whole.
    effort: str | None = None


class Response(Body):
    labels = (*OPENAI_LABELS, "stream_options")
    neutral: ClassVar = {"background": False, "top_logprobs": 0, "truncation": "disabled"}

    input: Annotated[list[Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Tool] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[])
    """That one lets a client send reasoning back, which it can do here as it is."""

    def call(self) -> Call:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self._call(
            messages=[*system, *self._messages()],
            **self.tool_choice.offer(self.tools),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.as_schema,
            reasoning_effort=self.reasoning.effort,
            max_tokens=self.max_output_tokens,
        )

    def _messages(self) -> list[Message]:
        """Return the input as messages. An assistant's reasoning, text and calls are one."""
        messages: list[Message] = []
        for item in self.input:
            if isinstance(item, FunctionOutput):
                messages += [{"role": "tool", "content": item.output, "tool_call_id": item.call_id}]
                continue
            if isinstance(item, InputMessage) and item.role != "assistant":
                role = "user" if item.role == "user" else "system"
                messages.append({"role": role, "content": item.content})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, FunctionCall):
                made = tool_call(item.call_id, item.name, item.arguments)
                turn.setdefault("tool_calls", []).append(made)
            elif item.content:
                key = "reasoning_content" if isinstance(item, Reasoning) else "content"
                turn[key] = "\n".join(filter(None, (turn.get(key), item.content)))
        return messages

    def response(self, answer: Answer) -> Json:
        (reply,) = answer.replies
        is_cut = reply.finish_reason == "length"
        return self._begun(answer) | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [_item(answer, *numbered) for numbered in enumerate(blocks_of(reply))],
            "usage": {
                "input_tokens": answer.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.length,
                "output_tokens_details": {"reasoning_tokens": reply.reasoning_length},
                "total_tokens": answer.prompt_tokens + reply.length,
            },
        }

    def _begun(self, answer: Answer) -> Json:
        choice = self.tool_choice
        return {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": answer.created,
            "model": answer.model,
            "status": "in_progress",
            "output": [],
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "tool_choice": dict(choice) if choice.name else choice.type,
            "tools": [dict(tool) for tool in self.tools],
        }

    async def events(self, answer: Answer) -> AsyncIterator[Json]:
        numbers = count()

        def event(kind: str, fields: Json) -> Json:
            return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

        for kind in ("created", "in_progress"):
            yield event(kind, {"response": self._begun(answer)})
        async for step, number, block in block_steps(answer):
            for kind, fields in _step_events(step, _item(answer, number, block), block):
                yield event(kind, {"output_index": number, **fields})
        response = self.response(answer)
        yield event(response["status"], {"response": response})


def _item(answer: Answer, number: int, block: Block) -> Json:
    suffix = f"{answer.id}{number:02}"
    if block.kind == "tool_call":
        called = {"call_id": block.value["id"], **with_json_arguments(block.value)["function"]}
        return {"id": f"fc_{suffix}", "type": "function_call", "status": "completed", **called}
    if block.kind == "reasoning":
        content = [{"type": "reasoning_text", "text": block.value}]
        return {"id": f"rs_{suffix}", "type": "reasoning", "summary": [], "content": content}
    return {
        "id": f"msg_{suffix}",
        "type": "message",
        "role": "assistant",
        "status": "incomplete" if answer.replies[0].finish_reason == "length" else "completed",
        "content": [{"type": "output_text", "text": block.value, "annotations": []}],
    }


def _step_events(step: str, item: Json, block: Block) -> Iterator[tuple[str, Json]]:
    """Yield the events for one step of a block, whose value `item` holds."""
    (part,) = item.get("content", [None])
    place = {"item_id": item["id"]} | ({"content_index": 0} if part else {})
    name, key = (part["type"], "text") if part else ("function_call_arguments", "arguments")
    value = (part or item)[key]
    written: Json = place | ({"logprobs": []} if block.kind == "text" else {})
    if step == "start":
        empty: Json = {"content": []} if part else {"arguments": ""}
        yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
        if part:
            yield "content_part.added", place | {"part": part | {"text": ""}}
    elif step == "delta":
        yield f"{name}.delta", written | {"delta": value}
    else:
        yield f"{name}.done", written | {key: value}
        if part:
            yield "content_part.done", place | {"part": part}
        yield "output_item.done", {"item": item}
