"""What the APIs have in common: checking a request's body, and a reply as a run of blocks."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import from_json

from groupwise.data.messages import IMAGE_PARTS
from groupwise.data.tool_calls import ToolCall
from groupwise.serve.answer import Answer
from groupwise.serve.apis.attachments import Attachments
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.types import Image, Schema

Json = dict[str, Any]

MOST_TEXT_BYTES = 4 * 10**6
"""Of a body, apart from its images."""
MOST_CHOICES = MOST_TOOLS = 128
MOST_STOPS, LONGEST_STOP = 16, 256
SMALLEST = 1e-9
"""A temperature or a top_p this low leaves only the likeliest token. float32 may lose a lower."""
IMAGE_OUT_OF_PLACE = "only a user's message or a tool's result can have an image. Move it there"


def text_of(content: Any) -> Any:
    """Return content that is a list of text parts as one text."""
    return joined(list(map(_text_in, content))) if isinstance(content, list) else content


def content_of(content: Any, info: ValidationInfo) -> Any:
    """Return content that is a list of text and image parts as one text, with the images' tags."""
    if not isinstance(content, list) or info.data.get("role", "user") not in ("user", "tool"):
        return text_of(content)
    return joined([image_in(p, info) if _type(p) in IMAGE_PARTS else _text_in(p) for p in content])


def image_in(part: Json, info: ValidationInfo) -> Image:
    assert isinstance(info.context, Attachments)
    return info.context.add(part)


def joined(parts: Sequence[str | Image]) -> str:
    """Put a line break between two texts. Beside an image, a chat template puts nothing."""
    return "".join(
        ("\n" if kind is str else "").join(p if isinstance(p, str) else p.tag for p in run)
        for kind, run in groupby(parts, type)
    )


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _text_in(part: Any) -> str:
    if (kind := _type(part)) in IMAGE_PARTS:
        raise ValueError(IMAGE_OUT_OF_PLACE)
    if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
        raise ValueError(f"only text and images are supported, and a part is a {kind!r:.40}")
    if not isinstance(text := part.get("text"), str):
        raise ValueError("a text part has no text")
    return text


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(text_of)]
Content = Annotated[str, BeforeValidator(content_of)]
"""It may have images, unless a `role` before it is the system's or the assistant's."""
Arguments = Annotated[
    Json, BeforeValidator(lambda a: from_json(a or "{}") if type(a) is str else a)
]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], BeforeValidator(listed), Field(max_length=MOST_STOPS)]


class Part(BaseModel):
    """An object in a request. Clients send a reply back with all its fields, so extras pass."""

    model_config = ConfigDict(strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Settings(Part):
    """An object of parameters. One that is not supported is refused by name."""

    model_config = ConfigDict(extra="forbid")

    labels: ClassVar[Sequence[str]] = ()
    """Parameters for billing, logs or caches, which cannot change a reply."""
    neutral: ClassVar[Mapping[str, Any]] = {}
    """Parameters that are not supported, each with the value at which it does nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_parameters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if name not in cls.labels and cls.neutral.get(name) != value
        }


class Body(Settings):
    """A request to one of the APIs, which also knows how that API answers."""

    model: str = ""
    """Any name is accepted, since programs have theirs written into them."""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None

    ends_with_done: ClassVar[bool] = False
    """Whether a stream's last line is `[DONE]`."""

    _images: Sequence[Image] = ()

    @classmethod
    def parse(cls, data: bytes, refuses_images: str | None) -> Self:
        """Check a body. This decodes its images, so it is not for the event loop."""
        body = cls._validated(data, attachments := Attachments(refuses_images))
        if len(data) - attachments.size > MOST_TEXT_BYTES:
            too_long = f"The body has over {MOST_TEXT_BYTES:,} bytes beside images. Shorten it."
            raise Refusal(too_long, 413)
        body._images = attachments.images
        return body

    @classmethod
    def _validated(cls, data: bytes, attachments: Attachments) -> Self:
        try:
            given = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error}.") from None
        try:
            return cls.model_validate(given, context=attachments)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
        param = ".".join(map(str, fault["loc"]))[:200]
        if fault["type"] == "extra_forbidden":
            message = f"{param} is not supported by this server. Leave it out."
            raise Refusal(message, param=param, code="unsupported_parameter")
        reason = "it must be an object" if fault["type"] == "model_type" else fault["msg"]
        reason = reason.removeprefix("Value error, ")[:500].removesuffix(".")
        raise Refusal(f"{param or 'The body'} is not valid: {reason}.", param=param or None)

    def _call(self, **settings: Any) -> Call:
        temperature = self.temperature and max(self.temperature, SMALLEST)
        top_p = None if self.top_p is None else max(self.top_p, SMALLEST)
        return Call(
            images=self._images, temperature=temperature, top_p=top_p, top_k=self.top_k, **settings
        )

    @abstractmethod
    def call(self) -> Call: ...

    @abstractmethod
    def response(self, answer: Answer) -> Json:
        """Return a finished answer as the body of a response."""

    @abstractmethod
    def events(self, answer: Answer) -> AsyncIterator[Json]:
        """Yield an answer as server-sent events. One that has a `type` is named for it."""

    @classmethod
    def error(cls, refusal: Refusal) -> Json:
        """Return an error, as a response's body or as the event that ends a stream."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        details = {"message": str(refusal), "param": refusal.param, "code": refusal.code}
        return {"error": {"type": kinds.get(refusal.status, kind), **details}}


class Function(Part):
    """A tool that a client offers."""

    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: Json = Field(default={"type": "object", "properties": {}})

    @property
    def as_schema(self) -> Schema:
        function = {"name": self.name, "description": self.description}
        return {"type": "function", "function": function | {"parameters": self.parameters}}


def offer(functions: Sequence[Function], choice: str, name: str | None = None) -> Json:
    """Return a `Call`'s tools. `choice` is auto, none or required, and `name` picks one tool."""
    if len(functions) > MOST_TOOLS:
        raise Refusal(f"A call may offer at most {MOST_TOOLS} tools.", param="tools")
    names = [function.name for function in functions if name in (None, function.name)]
    if choice == "required" and not names:
        wanted = f"the tool {name!r:.80}" if name else "a tool"
        raise Refusal(f"tool_choice asks for {wanted}, which tools lacks.", param="tool_choice")
    tools = [] if choice == "none" else [function.as_schema for function in functions]
    return {"tools": tools, "must_call": names if choice == "required" else ()}


def tool_call(call_id: str, name: str, arguments: Json) -> ToolCall:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Block(NamedTuple):
    """A part of a reply, as the Responses and Messages APIs divide it."""

    kind: Literal["reasoning", "text", "tool_call"]
    value: Any
    """Text, or a `ToolCall`."""


def blocks_of(reply: Reply) -> Iterator[Block]:
    if reply.reasoning:
        yield Block("reasoning", reply.reasoning)
    if reply.text or (reply.finish_reason and not reply.tool_calls):
        yield Block("text", reply.text)
    yield from (Block("tool_call", call) for call in reply.tool_calls)


async def block_steps(answer: Answer) -> AsyncIterator[tuple[str, int, Block]]:
    """Yield the step, the block's number and the block, as a reply is streamed.

    A block has a "start", a "delta" for each piece of it, and a "stop" with the whole of it.
    """
    number, whole = -1, None
    async for _, piece in answer.pieces():
        for block in blocks_of(piece):
            if whole and whole.kind == block.kind != "tool_call":
                whole = Block(block.kind, whole.value + block.value)
            else:
                if whole:
                    yield "stop", number, whole
                number, whole = number + 1, block
                yield "start", number, block
            if block.value:
                yield "delta", number, block
    if whole:
        yield "stop", number, whole
