"""OpenAI's Chat Completions and Completions, which both answer with a list of choices."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from groupwise.data.tool_calls import with_json_arguments
from groupwise.serve.answer import Answer
from groupwise.serve.apis.body import (
    MOST_CHOICES,
    Arguments,
    Body,
    Content,
    Count,
    Function,
    Json,
    Part,
    Settings,
    Stops,
    offer,
    tool_call,
)
from groupwise.serve.calls import Call, Refusal, Reply
from groupwise.types import Message, Schema

OPENAI_LABELS: tuple[str, ...] = (
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)


class StreamOptions(Settings):
    labels = ("include_obfuscation",)
    include_usage: bool = False


class Format(Part):
    """Chat Completions has the schema inside `json_schema`, and Responses beside `type`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = Field(default={})
    schema_: Json | None = Field(default=None, alias="schema")

    @property
    def as_schema(self) -> Schema | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        schema = self.json_schema.get("schema", self.schema_)
        if not isinstance(schema, dict):
            raise Refusal("A format of the type json_schema needs a schema, which is an object.")
        return schema


class ToolChoice(Part):
    """A word, or an object that names the function: Chat Completions inside `function`."""

    type: Literal["auto", "none", "required", "function"] = "auto"
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("function"), dict):
            return given | given["function"]
        return {"type": given} if isinstance(given, str) else given

    def offer(self, functions: list[Any]) -> Json:
        return offer(functions, "required" if self.type == "function" else self.type, self.name)


class Choices(Body):
    labels = OPENAI_LABELS
    ends_with_done = True
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """What a response is called, and what a piece of a stream is."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    stop: Stops = Field(default=[])
    stream_options: StreamOptions | None = None

    @abstractmethod
    def _choice(self, reply: Reply) -> Json:
        """Return what a choice holds, apart from its index and its finish reason."""

    def _opening(self) -> Iterator[Json]:
        """Yield the choices with which a stream begins."""
        return iter(())

    def _numbered(self, index: int, reply: Reply) -> Json:
        return {"index": index, **self._choice(reply), "finish_reason": reply.finish_reason}

    def _holding(self, answer: Answer, choices: list[Json], *, usage: bool = False) -> Json:
        made = {"id": self.id_prefix + answer.id, "object": self.objects[self.stream]}
        counts = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.reply_tokens}
        used = {"usage": counts | {"total_tokens": sum(counts.values())}} if usage else {}
        return {**made, "created": answer.created, "model": answer.model, "choices": choices} | used

    def response(self, answer: Answer) -> Json:
        choices = [self._numbered(index, reply) for index, reply in enumerate(answer.replies)]
        return self._holding(answer, choices, usage=True)

    async def events(self, answer: Answer) -> AsyncIterator[Json]:
        for choice in self._opening():
            yield self._holding(answer, [choice])
        async for index, piece in answer.pieces():
            yield self._holding(answer, [self._numbered(index, piece)])
        if self.stream_options and self.stream_options.include_usage:
            yield self._holding(answer, [], usage=True)


class CalledFunction(Part):
    name: str
    arguments: Arguments


class ChatToolCall(Part):
    id: str
    function: CalledFunction


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning_content: str = ""
    tool_calls: list[ChatToolCall] = Field(default=[])
    tool_call_id: str = ""

    @property
    def as_message(self) -> Message:
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        optional = dict(self) | {"tool_calls": calls}
        role = "system" if self.role == "developer" else self.role
        return {k: v for k, v in optional.items() if v} | {"role": role, "content": self.content}


class ChatTool(Part):
    type: Literal["function"]
    function: Function


class ChatCompletion(Choices):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    labels = (*OPENAI_LABELS, "prediction", "verbosity")
    neutral: ClassVar = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "top_logprobs": 0,
        "modalities": ["text"],
    }

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    tools: list[ChatTool] = Field(default=[])
    tool_choice: ToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: str | None = None

    def call(self) -> Call:
        return self._call(
            messages=[message.as_message for message in self.messages],
            **self.tool_choice.offer([tool.function for tool in self.tools]),
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format.as_schema,
            reasoning_effort=self.reasoning_effort,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            seed=self.seed,
            stop=self.stop,
            n=self.n,
            logprobs=self.logprobs,
        )

    def _opening(self) -> Iterator[Json]:
        delta = {"role": "assistant", "content": ""}
        return ({"index": index, "delta": delta, "finish_reason": None} for index in range(self.n))

    def _choice(self, reply: Reply) -> Json:
        message = reply.message
        if calls := list(map(with_json_arguments, reply.tool_calls)):
            numbered = [call | {"index": index} for index, call in enumerate(calls)]
            message |= {
                "content": reply.text or None,
                "tool_calls": numbered if self.stream else calls,
            }
        if self.stream:
            del message["role"]
        tokens = [
            # Half a character has lost its bytes in decoding.
            {"token": text, "logprob": logprob, "top_logprobs": []}
            | {"bytes": None if "\ufffd" in text else list(text.encode())}
            for text, logprob in reply.tokens
        ]
        logprobs = {"content": tokens} if self.logprobs else None
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}


def _one_prompt(prompt: Any) -> str | tuple[int, ...]:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if prompt and isinstance(prompt, str):
        return prompt
    if prompt and isinstance(prompt, list) and all(type(token) is int for token in prompt):
        return tuple(prompt)
    raise ValueError("give one text or one list of token ids, and send other prompts separately")


class Completion(Choices):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")
    neutral: ClassVar = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "best_of": 1,
        "echo": False,
        "suffix": "",
    }

    prompt: Annotated[str | tuple[int, ...], BeforeValidator(_one_prompt)]
    logprobs: int | None = None

    def call(self) -> Call:
        if self.logprobs:
            message = "Only the sampled tokens' log-probabilities are supported. Give logprobs=0."
            raise Refusal(message, param="logprobs", code="unsupported_parameter")
        return self._call(
            prompt=self.prompt,
            max_tokens=self.max_tokens,
            seed=self.seed,
            stop=self.stop,
            n=self.n,
            logprobs=self.logprobs is not None,
        )

    def _choice(self, reply: Reply) -> Json:
        logprobs = {
            "tokens": [token.text for token in reply.tokens],
            "token_logprobs": [token.logprob for token in reply.tokens],
        }
        return {"text": reply.text, "logprobs": None if self.logprobs is None else logprobs}
