"""An `InferenceClient` for a model behind an OpenAI-compatible server."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from groupwise.config import AssistantOptions, ModelSpec
from groupwise.config.address import Address
from groupwise.data.images.handover import for_server
from groupwise.data.layouts import row_template_kwargs
from groupwise.data.messages import as_openai
from groupwise.errors import GraderError, UsageError
from groupwise.rollout.inference import GroupParams
from groupwise.rollout.openai_server import TRIES, OpenAIServer
from groupwise.rollout.prompting import (
    PLAIN_NEXT_TURN,
    as_rendered,
    conversation,
    own_tools,
    transcript,
)
from groupwise.system.secrets import redact
from groupwise.system.threads import attempt_each
from groupwise.types import Completion, Group, Problem, Progress, Schema, no_progress

log = logging.getLogger(__name__)

START_UP_TRIES = 2
START_UP_TOKENS = 16
"""The lowest `max_tokens` that OpenAI's models take."""
SUSPECT_GROUPS = 3
"""If this many groups come first whose samples are all the same, the user is warned."""
_ABORTED = ("error", "abort", "content_filter")
"""The finish reasons of a reply that says nothing of the model."""


class _NoAnswer(GraderError):
    """The server works, but this reply has no text to grade."""


class _Reply(NamedTuple):
    completion: Completion
    tokens: int
    """As the server counted them. They only move the progress bar."""


class ServedModel:
    """Each completion is a request of its own, since servers ignore `n`, cap it, or count seeds."""

    most_at_once: int | None = None

    def __init__(self, spec: ModelSpec, url: str, options: AssistantOptions) -> None:
        self._spec, self._url, self._server = spec, Address(url), OpenAIServer(url, options)
        self._concurrency = options.server_concurrency
        self._identical_groups = self._varied_groups = 0
        try:
            self._model = spec.model or self._only_model()
            # A wrong URL or key should show now, rather than after a first batch has been sampled.
            self._complete(Problem("Hello"), GroupParams(START_UP_TOKENS), tries=START_UP_TRIES)
        except GraderError as error:
            # In so few tokens, a model that thinks cannot answer.
            if not (isinstance(error, _NoAnswer) or "output limit" in str(error)):
                raise UsageError(f"{error} Check that it is running, and its URL.") from error

    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        return list(problems)

    def generate(
        self, problems: Sequence[Problem], params: GroupParams, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        rng = np.random.default_rng((self._spec.seed, params.stream[1]))
        count = params.count
        schemas: Sequence[Schema | None] = params.json_schemas or [None] * len(problems)
        jobs = [
            (problem, params, int(rng.integers(2**31)), schema)
            for problem, schema in zip(problems, schemas, strict=True)
            for _ in range(count)
        ]
        replies: list[_Reply | GraderError] = []
        tokens = 0
        for reply in attempt_each(lambda job: self._complete(*job), jobs, self._concurrency):
            replies.append(reply)
            tokens += reply.tokens if isinstance(reply, _Reply) else 0
            progress(tokens, len(replies) / len(jobs))
        return [
            self._group(problem, replies[index * count : (index + 1) * count])
            for index, problem in enumerate(problems)
        ]

    def _only_model(self) -> str:
        names = self._server.model_names(START_UP_TRIES)
        if len(names) != 1:
            some = ", ".join(names[:5])
            raise UsageError(f"The server at {self._url} has {len(names)} models. Name one: {some}")
        return names[0]

    def _complete(
        self,
        problem: Problem,
        params: GroupParams,
        seed: int = 0,
        schema: Schema | None = None,
        tries: int = TRIES,
    ) -> _Reply:
        fields = _request_fields(problem, params, self._spec) | {"model": self._model, "seed": seed}
        if schema:
            json_schema = {"name": "reply", "strict": True, "schema": schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        response = self._server.complete(fields, tries)
        try:
            choice, tag = response.choices[0], self._spec.reasoning_tag
            reason = choice.finish_reason
            text = choice.text if "prompt" in fields else _message_text(choice.message, tag)
            tokens = int(getattr(response.usage, "completion_tokens", None) or 0)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise GraderError(f"The server at {self._url} sent no completion.") from error
        if reason in _ABORTED or (text is None and reason != "length"):
            raise _NoAnswer(
                f"The server at {self._url} gave no answer (finish_reason {reason!r:.30})."
            )
        text = redact(str(text or ""))  # A gateway may answer with an error that quotes the key.
        # A server may refuse `stop`, as vLLM does more than four, and then write past them.
        if ends := [text.index(stop) + len(stop) for stop in self._spec.stop if stop in text]:
            return _Reply(Completion.from_text(text[: min(ends)]), tokens)
        if reason == "length":
            return _Reply(Completion.from_text(text, "length"), tokens)
        text = _with_stop_string(text, self._spec.stop, getattr(choice, "stop_reason", None))
        return _Reply(Completion.from_text(text), tokens)

    def _group(
        self, problem: Problem, replies: Sequence[_Reply | GraderError]
    ) -> Group | GraderError:
        """Return a problem's completions as a group, or the first failure among them."""
        completions = []
        for reply in replies:
            if isinstance(reply, GraderError):
                return reply
            completions.append(reply.completion)
        if len(completions) > 1:
            is_identical = len(set(completions)) == 1
            self._identical_groups += is_identical
            self._varied_groups += not is_identical
            if self._identical_groups == SUSPECT_GROUPS and not self._varied_groups:
                log.warning(
                    "The server at %s gives every sample of a prompt the same text. It may be "
                    "ignoring temperature, and then more samples add nothing.",
                    self._url,
                )
        return Group(problem, (), tuple(completions))


def _request_fields(problem: Problem, params: GroupParams, spec: ModelSpec) -> dict[str, Any]:
    """Return the prompt and every sampling setting, so that no default of the server's applies."""
    fields: dict[str, Any] = {
        "max_tokens": params.max_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p or spec.top_p,
        "top_k": spec.top_k if params.top_k is None else params.top_k,
        "min_p": 0.0,
    }
    if stop := [*spec.stop, PLAIN_NEXT_TURN] if spec.prompt_format == "plain" else spec.stop:
        fields["stop"] = stop
    messages = conversation(problem, spec)
    if problem.images and (problem.marker or spec.prompt_format in ("plain", "raw")):
        raise UsageError(
            f"{problem.where} has an image, which a server takes only in a chat. Leave "
            "prompt_format unset, and give a prompt that holds no chat template."
        )
    if spec.prompt_format in ("plain", "raw"):
        fields["prompt"] = transcript(messages, spec.prompt_format)
    elif problem.marker:
        fields["prompt"] = as_rendered(problem, spec)
    else:
        fields["messages"] = for_server(list(map(as_openai, messages)), problem.images)
        if tools := own_tools(problem, spec):
            fields["tools"] = tools
        if kwargs := spec.chat_template_kwargs | row_template_kwargs(problem.columns):
            fields["chat_template_kwargs"] = kwargs
    return fields


def _message_text(message: Any, reasoning_tag: str) -> str | None:
    """Return a chat message's text with its reasoning in tags, as a local model would write it."""
    calls = "".join(
        f'<tool_call>{{"name": "{call.function.name}", "arguments": {call.function.arguments}}}'
        "</tool_call>"
        for call in getattr(message, "tool_calls", None) or ()
    )
    if (content := message.content) is None and not calls:
        return None
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    content = f"{content or ''}{calls}"
    thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    if isinstance(thought, str):
        return f"<{reasoning_tag}>{thought}</{reasoning_tag}>{content}"
    return str(content)


def _with_stop_string(text: str, stops: Sequence[str], stop_reason: Any) -> str:
    """Return `text` ending with the stop string that ended it, which servers leave out.

    vLLM names the string in `stop_reason`. Elsewhere, a closing tag is known by its opening tag.
    """
    for stop in stops:
        tag = re.fullmatch(r"\s*</([^<>]+)>\s*", stop)
        if stop == stop_reason or (tag and f"<{tag[1]}>" in text):
            return text + stop
    return text
