"""A call to a model and its replies, as they are in every API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from groupwise.data.tool_calls import ToolCall
from groupwise.types import Image, Message, Schema, TokenIds


class Refusal(Exception):
    """A call that gets no reply. Each API words this in its own shape.

    A `UsageError` that is raised for a call counts as one with status 400.
    """

    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True)
class Call:
    """What a client asks for. A setting that it has left out is None."""

    messages: Sequence[Message] = ()
    """As a chat template takes them: content is text, and a tool call's arguments are a mapping.
    If the last is the assistant's, the reply continues it."""
    prompt: str | TokenIds | None = None
    """In place of messages: text or ids to continue as they are, with no template."""
    tools: Sequence[Schema] = ()
    must_call: Sequence[str] = ()
    """If there are any, the reply has to be a call to one of the tools with these names."""
    parallel_tool_calls: bool = True
    response_format: Schema | None = None
    """A JSON Schema that the reply's text has to obey."""
    reasoning_effort: str | None = None
    """For a chat template that has such a setting. "none" turns its thinking off."""
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    n: int = 1
    logprobs: bool = False
    images: Sequence[Image] = ()
    """Those whose tags stand in `messages`."""


class Token(NamedTuple):
    text: str
    logprob: float


@dataclass(frozen=True)
class Reply:
    """One of a call's `n` replies or, in a stream, what it has gained since the last piece."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    """Each has an id. In a stream they come whole, in the last piece."""
    tokens: Sequence[Token] = ()
    """All that were sampled but the stop token, if the call asked for `logprobs`."""
    length: int = 0
    """How many tokens were sampled, with the stop token."""
    reasoning_length: int = 0
    """How many tokens `reasoning` has, once the reply is whole."""
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    """None until the reply is whole."""
    stop_string: str | None = None
    """The one of the call's `stop` that ended the reply. It is not part of `text`."""

    @property
    def message(self) -> Message:
        """The reply as it stands among a later call's messages."""
        optional = {"reasoning_content": self.reasoning, "tool_calls": list(self.tool_calls)}
        return {"role": "assistant", "content": self.text} | {
            key: value for key, value in optional.items() if value
        }
