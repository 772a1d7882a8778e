"""The `Codec`, which renders a call as token ids, and reads sampled ids as a reply."""

import copy
import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from groupwise.config import ModelSpec
from groupwise.errors import UsageError
from groupwise.rollout.channels import HARMONY
from groupwise.rollout.constraints import Constraints
from groupwise.rollout.episodes.formats import CALL_OPENING
from groupwise.rollout.episodes.protocol import ToolProtocol
from groupwise.rollout.prompting import PLAIN_NEXT_TURN
from groupwise.rollout.rendering import Renderer
from groupwise.serve.calls import Call, Refusal, Reply, Token
from groupwise.types import (
    Constraint,
    FinishReason,
    ModelInfo,
    ModelInput,
    Problem,
    ResponseFormat,
    SamplingParams,
    StopRule,
)

_CALL_AHEAD = re.compile(rf"{CALL_OPENING}|\A\s*\{{")
"""Matches a turn that has begun a tool call, or may be one as a whole."""


class Encoded(NamedTuple):
    """A call as the sampler takes it."""

    input: ModelInput
    opened: str
    """The thought that the input leaves open, which belongs to the reply."""
    stop: StopRule


class Codec:
    """One model's prompts and replies. Any thread may use it."""

    def __init__(self, spec: ModelSpec, renderer: Renderer, info: ModelInfo) -> None:
        self.renderer, self._spec, self._info = renderer, spec, info
        self.refuses_images = info.refuses_images
        self._tags = f"<{spec.reasoning_tag}>", f"</{spec.reasoning_tag}>"
        self._stop = renderer.stop_rule(info.stop_ids, spec.stop)
        limits = (spec.max_prompt_length, info.context_length and info.context_length - 1)
        self._longest_prompt = min(filter(None, limits), default=None)
        self._added = renderer.tokenizer.get_added_vocab()
        openers = (token for text, token in self._added.items() if re.fullmatch(CALL_OPENING, text))
        self._call_openers = {token for token in openers if not renderer.decode([token])}
        """The special tokens that open a tool call, which a reply's text does not show."""
        self._longest_token = max(map(len, renderer.tokenizer.get_vocab()))
        self._constraints = Constraints(renderer, info.stop_ids)
        self._token_text = cache(self._spelling)
        self._tool_renderer = copy.copy(renderer)  # The protocol may change its template.
        self._protocol: ToolProtocol | str
        try:
            self._protocol = ToolProtocol(self._tool_renderer, self._stop.ids, spec.reasoning_tag)
            self._protocol.check(has_user_turns=False)
        except UsageError as error:  # Only a call that has tools is refused for this.
            self._protocol = str(error)

    @property
    def protocol(self) -> ToolProtocol:
        """The model's format for tools. Raises `UsageError` if there is none that can be read."""
        if isinstance(self._protocol, str):
            raise UsageError(self._protocol)
        return self._protocol

    def encode(self, call: Call) -> Encoded:
        """Render a call as training renders a problem, with the system prompt and templates."""
        if isinstance(call.prompt, tuple):
            if not all(0 <= token < self._info.vocabulary for token in call.prompt):
                last = self._info.vocabulary - 1
                raise Refusal(f"This model's token ids go from 0 to {last}.", param="prompt")
            return self.continuing(call, ModelInput(call.prompt))
        self._check_length(self._fewest_tokens(call))  # Tokenising a huge call would take seconds.
        if call.prompt is not None:
            ids = self.renderer.tokenizer(call.prompt, verbose=False)["input_ids"]
            return self.continuing(call, ModelInput(tuple(ids)))
        renderer = copy.copy(self._tool_renderer if call.tools and self.protocol else self.renderer)
        renderer.tools_for = lambda _: call.tools
        problem = Problem(
            list(call.messages), columns=self.columns(call), images=tuple(call.images)
        )
        if escaped := self._with_results_as_text(renderer, problem):
            return self.continuing(call, *escaped)
        (prompt,) = renderer.encode([problem])
        return self.continuing(call, prompt.input, prompt.prefill)

    def _fewest_tokens(self, call: Call) -> int:
        texts = [str(call.prompt or ""), *map(str, call.tools)]
        texts += [message["content"] for message in call.messages]
        in_images = sum(
            self.renderer.images.expansion(image).placeholders
            * sum(text.count(image.tag) for text in texts)
            for image in call.images
        )
        return max(len(call.messages), sum(map(len, texts)) // self._longest_token, in_images)

    def _with_results_as_text(
        self, renderer: Renderer, problem: Problem
    ) -> tuple[ModelInput, str] | None:
        """Return the input and its open thought, if a tool's result spells a control token.

        That must not forge a turn, or stand for an image.
        """
        if not any(message["role"] == "tool" for message in problem.messages):
            return None
        escapes = self.protocol.escapes()
        messages = [
            m | {"content": escapes.hide(m["content"])} if m["role"] == "tool" else m
            for m in problem.messages
        ]
        if not escapes.held:
            return None
        text = renderer.render(replace(problem, prompt=messages))
        return escapes.input(text, problem.images), renderer.prefill(problem, text)

    def columns(self, call: Call) -> dict[str, Any]:
        """Return the call's effort as a row gives it to a template. Others have no use for it."""
        if not (effort := call.reasoning_effort) or self.renderer.format != "chat":
            return {}
        template = self.renderer.tokenizer.get_chat_template(self.renderer.template)
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return {"chat_template_kwargs": {k: v for k, v in variables.items() if k in template}}

    def continuing(self, call: Call, input: ModelInput, opened: str = "") -> Encoded:
        """Encode a call whose token ids are known already."""
        self._check_length(len(input))
        ids = self.protocol.stop_ids if call.tools else self._stop.ids
        ids |= {self._added[text] for text in call.stop if text in self._added}
        own = self._stop.strings if call.prompt is None else self._spec.stop
        return Encoded(input, opened, replace(self._stop, ids=ids, strings=(*own, *call.stop)))

    def _check_length(self, tokens: int) -> None:
        if self._longest_prompt and tokens > self._longest_prompt:
            raise Refusal(
                f"The prompt is too long: it has at least {tokens} tokens, and the maximum context "
                f"length for a prompt is {self._longest_prompt}. Shorten it.",
                code="context_length_exceeded",
            )

    def params(self, call: Call, encoded: Encoded, defaults: SamplingParams) -> SamplingParams:
        """Return `defaults` with the call's settings, and no more tokens than the context holds."""
        max_tokens = call.max_tokens or defaults.max_tokens
        if context := self._info.context_length:
            max_tokens = min(max_tokens, context - len(encoded.input))
        return replace(
            defaults,
            max_tokens=max_tokens,
            temperature=defaults.temperature if call.temperature is None else call.temperature,
            top_k=defaults.top_k if call.top_k is None else call.top_k,
            top_p=defaults.top_p if call.top_p is None else call.top_p,
            stop=encoded.stop,
            constraint=self._constraint(call, encoded),
        )

    def _constraint(self, call: Call, encoded: Encoded) -> Constraint | None:
        """Return the mask for a forced tool call, or for a reply that has a format or is a call."""
        response_format: ResponseFormat | None = call.response_format
        if response_format is None and call.prompt is None:
            response_format = self._spec.response_format
        if response_format is None and not call.must_call:
            return None
        functions = [tool["function"] for tool in call.tools]
        choices: list[tuple[ResponseFormat, tuple[str, str]]] = [
            (
                {"type": "object"} | function["parameters"],
                self.protocol.call_frame(function["name"]),
            )
            for function in functions
            if not call.must_call or function["name"] in call.must_call
        ]
        if response_format is not None and not call.must_call:
            choices.append((response_format, ("", "")))
        return self._constraints.compile_any(choices, encoded.input.ids, encoded.opened)

    def decode(
        self,
        call: Call,
        encoded: Encoded,
        ids: Sequence[int],
        logprobs: Sequence[float],
        finish_reason: FinishReason | None,
    ) -> Reply:
        """Read a reply. One that is unfinished has only the text that no later token can change."""
        reply = Reply(length=len(ids), finish_reason=finish_reason)
        stop_token = ids[-1] if ids and ids[-1] in encoded.stop.ids else None
        if call.logprobs:
            texts = map(self._token_text, ids if stop_token is None else ids[:-1])
            reply = replace(reply, tokens=tuple(map(Token, texts, logprobs)))
        if call.prompt is not None:
            text = self._continuation(encoded.input.ids, ids)
        else:
            text = self.renderer.reply(ids, encoded.input.ids)
        # A stop string that is a special token is not in the text.
        stops = [s for s in call.stop if s in text or self._added.get(s, -1) == stop_token]
        if stop := min(stops, key=text.find, default=None):
            text, reply = text.partition(stop)[0], replace(reply, stop_string=stop)
        elif not finish_reason:
            text = _settled(text, [*call.stop, *self._tags, "<tool_call>", PLAIN_NEXT_TURN])
        if call.prompt is not None:
            return replace(reply, text=text)
        reasoning, text = self._split(text, is_open=bool(encoded.opened))
        reply = replace(reply, text=text, reasoning=reasoning)
        if call.tools:
            reply = self._with_tool_calls(call, encoded, ids, reply)
        if finish_reason and reply.reasoning:
            reply = replace(reply, reasoning_length=len(self.renderer.ids(reply.reasoning)))
        return reply

    def _continuation(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """Return the text that ids add. Some tokenizers drop the space that a text begins with."""
        context, whole = (self.renderer.decode([*before[-4:], *more]) for more in ((), ids))
        return whole[len(context) :] if whole.startswith(context) else self.renderer.decode(ids)

    def _spelling(self, token: int) -> str:
        """Return a token's text as it stands within a reply, or a special token's name."""
        text = self._continuation(self.renderer.ids("a"), [token])
        return text or str(self.renderer.tokenizer.decode([token]))

    def _split(self, text: str, *, is_open: bool) -> tuple[str, str]:
        """Return the reasoning that a reply begins with, and the rest."""
        opening, closing = self._tags
        if not (is_open or text.lstrip().startswith(opening)):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
        return reasoning.strip(), answer.lstrip()

    def _with_tool_calls(
        self, call: Call, encoded: Encoded, ids: Sequence[int], reply: Reply
    ) -> Reply:
        """Return the reply with its tool calls taken out of its text. A malformed one stays."""
        written, text = self.protocol.text_of(ids), reply.text.strip()
        channels = self.renderer.channels
        is_channel_call = channels and channels.call_start(written) is not None
        if not reply.finish_reason:
            # In this format, only a message's whole header says whether it is a call.
            in_header = channels and channels.markers == HARMONY and "<|message|>" not in written
            if in_header or is_channel_call:
                return replace(reply, text="", reasoning="")
            is_call = _CALL_AHEAD.search(written) or _CALL_AHEAD.search(text)
            return replace(reply, text="" if is_call else text)
        if reply.stop_string:
            written = written.partition(reply.stop_string)[0]
        turn = self.protocol.parse(written, encoded.opened, call.tools, before=encoded.input.ids)
        calls = turn.message.get("tool_calls", [])[: None if call.parallel_tool_calls else 1]
        if not calls or reply.finish_reason == "length":
            return replace(reply, text=text)
        if is_channel_call:
            reply = replace(reply, reasoning=turn.message.get("reasoning_content", ""))
        before = self._before_calls(encoded, ids) if re.search(CALL_OPENING, written) else None
        # The ids differ from turn to turn, and are the same when a run is repeated.
        digest = hashlib.sha256(repr((encoded.input.ids, tuple(ids))).encode()).hexdigest()[:22]
        return replace(
            reply,
            text=(turn.message["content"] if before is None else before).strip(),
            tool_calls=[{"id": f"call_{digest}{n:02}"} | made for n, made in enumerate(calls)],
            finish_reason="tool_calls",
        )

    def _before_calls(self, encoded: Encoded, ids: Sequence[int]) -> str:
        """Return the text before a reply's first call, which a stream has sent already."""
        end = next((n for n, token in enumerate(ids) if token in self._call_openers), len(ids))
        text = self.renderer.reply(ids[:end], encoded.input.ids)
        return re.split(CALL_OPENING, self._split(text, is_open=bool(encoded.opened))[1])[0]


def _settled(text: str, markers: Sequence[str]) -> str:
    """Return an unfinished text without half a character, the start of a marker, or last spaces."""
    text = text.rstrip("\ufffd")
    starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
    return text[: len(text) - max(map(len, filter(text.endswith, starts)), default=0)].rstrip()
