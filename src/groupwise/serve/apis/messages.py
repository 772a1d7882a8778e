"""Anthropic's Messages API."""

from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, ValidationInfo, model_validator

from groupwise.data.tool_calls import with_json_arguments
from groupwise.serve.answer import Answer
from groupwise.serve.apis.body import (
    IMAGE_OUT_OF_PLACE,
    Block,
    Body,
    Content,
    Count,
    Function,
    Json,
    Part,
    Settings,
    Stops,
    Text,
    block_steps,
    blocks_of,
    image_in,
    joined,
    offer,
    tool_call,
)
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.types import Image, Message

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class TextBlock(Part):
    type: Literal["text"]
    text: str


class ImageBlock(Part):
    type: Literal["image"]
    image: InstanceOf[Image]

    @model_validator(mode="before")
    @classmethod
    def _decoded(cls, given: Json, info: ValidationInfo) -> Json:
        return given | {"image": image_in(given, info)}


class Thinking(Part):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool = False


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


InputBlock = Annotated[
    TextBlock | ImageBlock | Thinking | ToolUse | ToolResult, Field(discriminator="type")
]


class Turn(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[InputBlock], BeforeValidator(_as_blocks)]

    @model_validator(mode="after")
    def _only_a_user_shows_images(self) -> Self:
        if self.role != "user" and any(isinstance(block, ImageBlock) for block in self.content):
            raise ValueError(IMAGE_OUT_OF_PLACE)
        return self

    def messages(self) -> Iterator[Message]:
        """Yield a message for each tool result, and then one for the rest of the turn."""
        results = [block for block in self.content if isinstance(block, ToolResult)]
        for result in results:
            content = "Error: " * result.is_error + result.content
            yield {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}
        shown = [block for block in self.content if isinstance(block, TextBlock | ImageBlock)]
        said = Reply(
            joined([b.text if isinstance(b, TextBlock) else b.image for b in shown]),
            "\n".join(b.thinking for b in self.content if isinstance(b, Thinking)),
            [tool_call(b.id, b.name, b.input) for b in self.content if isinstance(b, ToolUse)],
        )
        if said.text or not results:
            yield said.message | {"role": self.role}


class Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json = Field(alias="input_schema")


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingSettings(Settings):
    type: Literal["adaptive", "disabled"]


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Settings):
    effort: str | None = None
    format: OutputFormat | None = None


class Messages(Body):
    labels = ("cache_control", "inference_geo", "metadata", "service_tier", "speed")

    messages: Annotated[list[Turn], Field(min_length=1)]
    system: Text = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = Field(default=[])
    tools: list[Tool] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig = OutputConfig()

    def call(self) -> Call:
        system = [{"role": "system", "content": self.system}] if self.system else []
        choice, output, effort = self.tool_choice, self.output_config, self.output_config.effort
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "high"
        is_forced = choice.type in ("any", "tool")
        return self._call(
            messages=[*system, *(message for turn in self.messages for message in turn.messages())],
            **offer(self.tools, "required" if is_forced else choice.type, choice.name),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            response_format=output.format and output.format.schema_,
            reasoning_effort=effort,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
        )

    def response(self, answer: Answer) -> Json:
        (reply,) = answer.replies
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": list(map(_content, blocks_of(reply))),
            **_ending(reply),
            "usage": {"input_tokens": answer.prompt_tokens, "output_tokens": reply.length},
        }

    async def events(self, answer: Answer) -> AsyncIterator[Json]:
        yield {"type": "message_start", "message": self.response(answer)}  # Nothing is read yet.
        async for step, index, block in block_steps(answer):
            event = {"type": f"content_block_{step}", "index": index}
            if step == "start":
                event["content_block"] = _content(block, is_empty=True)
            elif step == "delta":
                event["delta"] = _delta(block)
            yield event
        (reply,) = answer.replies
        usage = {"output_tokens": reply.length}
        yield {"type": "message_delta", "delta": _ending(reply), "usage": usage}
        yield {"type": "message_stop"}

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        kind = "api_error" if refusal.status >= 500 else "invalid_request_error"
        error = {"type": _ERRORS.get(refusal.status, kind), "message": str(refusal)}
        return {"type": "error", "error": error}


def _ending(reply: Reply) -> Json:
    reason = reply.finish_reason and _STOP_REASONS[reply.finish_reason]
    if reason == "end_turn" and reply.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    return {"stop_reason": reason, "stop_sequence": None}


def _content(block: Block, *, is_empty: bool = False) -> Json:
    if block.kind == "tool_call":
        function = block.value["function"]
        used = {"id": block.value["id"], "name": function["name"]}
        return {"type": "tool_use", **used, "input": {} if is_empty else function["arguments"]}
    text = "" if is_empty else block.value
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _delta(block: Block) -> Json:
    if block.kind == "tool_call":
        arguments = with_json_arguments(block.value)["function"]["arguments"]
        return {"type": "input_json_delta", "partial_json": arguments}
    name = "thinking" if block.kind == "reasoning" else "text"
    return {"type": f"{name}_delta", name: block.value}
