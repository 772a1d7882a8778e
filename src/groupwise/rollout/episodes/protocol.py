"""Parse a turn's tool calls, and render their results, in a model's chat format.

A sampled turn is parsed only to run its tools, and is never rendered again. The tokens that follow
it are cut from the rendering of a stand-in turn, so they are right even if the template rewrites
earlier turns.
"""

import json
import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from groupwise.errors import UsageError
from groupwise.rollout.channels import reply_start
from groupwise.rollout.episodes.formats import (
    CALL_IDS,
    CALL_OPENING,
    CALL_STOPS,
    ESCAPED_STRINGS,
    PLAIN_TOOLS,
    RESPONSE_TEMPLATES,
)
from groupwise.rollout.rendering import Renderer
from groupwise.types import Image, Media, Message, ModelInput, Problem, Schema

log = logging.getLogger(__name__)

# Words that are put through the chat template, to find where it writes each part of a message.
_TURN_SENTINEL = "GroupwiseSaid"
_RESULT_SENTINEL = "GroupwiseGiven"
_CONTROL_SENTINEL = "GroupwiseHeld"
_TOOL_NAME = "groupwise_probe"
_RENDERED_KEYS = ("role", "name", "tool_call_id", "content")
_AWKWARD_TEXT = "Two\nlines"
_QUESTION = {"role": "user", "content": "Hello"}
_RESULT = {"role": "tool", "name": _TOOL_NAME, "content": _RESULT_SENTINEL}
_TOOL = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any."}},
            "required": ["text"],
        },
    },
}


class Turn(NamedTuple):
    """A sampled turn, parsed."""

    message: Message
    text_before_calls: str | None = None
    """What the turn says, without reasoning or calls. None if it begins no call."""

    @property
    def is_malformed(self) -> bool:
        return self.text_before_calls is not None and "tool_calls" not in self.message


def _stand_in(results: Sequence[Message], text: str = _TURN_SENTINEL) -> Message:
    """Return an assistant turn whose calls these results answer or, with none, that only speaks."""
    calls = [
        {"type": "function", "function": {"name": result["name"], "arguments": {"text": text}}}
        | ({"id": result["tool_call_id"]} if "tool_call_id" in result else {})
        for result in results
    ]
    return {
        "role": "assistant",
        **({"content": "", "tool_calls": calls} if calls else {"content": text}),
    }


def _tool_call(parsed: Any) -> dict[str, Any]:
    """Return a parser's call in OpenAI's layout. Raise `TypeError` if it is not a call."""
    function = parsed.get("function", parsed)
    name, arguments = function["name"], function.get("arguments", {})
    if type(name) is not str or type(arguments) is not dict:
        raise TypeError("A call needs a name and a mapping of arguments.")
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    has_id = isinstance(parsed.get("id"), str) and parsed["id"].isalnum()
    return call | {"id": parsed["id"]} if has_id else call


class Escapes:
    """Takes the control tokens that a text spells through a chat template, as ordinary text."""

    def __init__(self, renderer: Renderer, hidden: re.Pattern[str]) -> None:
        self._renderer, self._hidden = renderer, hidden
        self.held: dict[str, str] = {}

    def hide(self, text: str) -> str:
        """Return the text with a stand-in for each control token."""

        def hold(match: re.Match[str]) -> str:
            self.held[number := str(len(self.held))] = match[0]
            return f"{_CONTROL_SENTINEL}{number}X"

        return self._hidden.sub(hold, text)

    def input(self, text: str, images: Collection[Image]) -> ModelInput:
        """Return a rendered text as the model reads it, with what each stand-in holds spelled."""
        ids, media = list[int](), list[Media]()
        for place, piece in enumerate(re.split(rf"{_CONTROL_SENTINEL}(\d+)X", text)):
            if place % 2:
                # Text that was not hidden may spell a stand-in for nothing.
                held = self.held.get(piece, f"{_CONTROL_SENTINEL}{piece}X")
                ids += chain(*map(self._renderer.ids, held))
            else:
                read = self._renderer.input(piece, images)
                media += (replace(shown, start=len(ids) + shown.start) for shown in read.media)
                ids += read.ids
        return ModelInput(tuple(ids), tuple(media))


class ToolProtocol:
    """One model's format for tool calls and their results.

    If the chat template does not write tools, needs calls to have ids, or does not escape their
    strings, making this gives the renderer a template that supplies what is missing.
    """

    def __init__(
        self, renderer: Renderer, stop_ids: frozenset[int], reasoning_tag: str = "think"
    ) -> None:
        if renderer.format != "chat":
            raise UsageError(
                "Tools, environments and agents need a chat template. Leave prompt_format unset, "
                "or give chat_template."
            )
        self._renderer, self._tag = renderer, reasoning_tag
        self._tokenizer = tokenizer = renderer.tokenizer
        added, template = (
            tokenizer.get_added_vocab(),
            tokenizer.get_chat_template(renderer.template),
        )
        controls = sorted(filter(str.strip, added), key=len, reverse=True)
        self._control = re.compile("|".join(re.escape(c) for c in controls if c[1:]) or "(?!)")
        self._response_template: Any = None
        if self._needs_ids():
            renderer.template = CALL_IDS + template
        if not self._writes_tools():
            renderer.template = PLAIN_TOOLS + template
        exchange = self._exchange([_RESULT], _AWKWARD_TEXT)
        if "<|tool_call_start|>" in exchange and _AWKWARD_TEXT in exchange:
            renderer.template = ESCAPED_STRINGS + template
        self.stop_ids = stop_ids | {added[s] for s in CALL_STOPS if s in added and s in exchange}
        """The model's stop tokens, and the one with which its template waits for a result."""
        stops = filter(None, map(tokenizer.convert_ids_to_tokens, self.stop_ids))
        self._stop = re.compile("|".join(map(re.escape, stops)) or "(?!)")

    def check(self, *, has_user_turns: bool) -> None:
        """Find the parser that reads back what the template writes, or refuse the template."""
        turn = _stand_in([_RESULT])
        call_text = self._call_text(_TOOL_NAME)
        tokenizers_template = getattr(self._tokenizer, "response_template", None)
        for self._response_template in filter(None, (*RESPONSE_TEMPLATES, tokenizers_template)):
            calls = self.parse(call_text, "", [_TOOL]).message.get("tool_calls", ())
            if [call["function"] for call in calls] == [turn["tool_calls"][0]["function"]]:
                break
        else:
            raise UsageError(
                f"Groupwise cannot read this model's tool calls, which look like "
                f"{call_text!r:.200}. Give its tokenizer a response_template, or give a "
                "chat_template without tools."
            )
        self.following([_RESULT], [_TOOL], last=0)
        if has_user_turns:
            self.following([_QUESTION], [_TOOL], last=0)
            self._warn_of_rewriting()

    def _call_text(self, name: str) -> str:
        """Return a turn that calls a tool, as the template writes it, without its stop token."""
        turn = _stand_in([{"name": name}])
        prompt, written = (
            text.partition(_QUESTION["content"])[2]
            for text in (
                self._renderer.write([_QUESTION], [_TOOL]),
                self._renderer.write([_QUESTION, turn], [_TOOL], closed=True),
            )
        )
        return self._stop.split(written[reply_start(prompt, written) :])[0]

    def parse(
        self, text: str, opened: str, tools: Sequence[Schema], *, before: Sequence[int] = ()
    ) -> Turn:
        """Read a turn. `before` is its input's ids, and `opened` a reasoning tag that they open."""
        tagged, channel_call = text, ""
        if channels := self._renderer.channels:
            if (start := channels.call_start(text)) is not None:
                thought, answer = channels.split(text[:start])
                tagged, channel_call = f"{thought}</{self._tag}>{answer or ''}", text[start:]
            else:
                inside = channels.opens(self._tokenizer.decode(before[-16:]))
                tagged = channels.tagged(text, inside=inside)
        thought, closed, answer = (opened + tagged).rpartition(f"</{self._tag}>")
        message: Message = {"role": "assistant", "content": answer.strip()}
        if thought := thought.strip().removeprefix(f"<{self._tag}>").strip():
            message["reasoning_content"] = thought
        if not closed and f"<{self._tag}>" in answer:  # A call inside reasoning is not run.
            return Turn(message)
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            parsed = self._tokenizer.parse_response(
                channel_call or answer, self._response_template, prefix="", tools=list(tools)
            )
            regions = parsed.get("tool_calls") or ()  # In some formats, each is a list of calls.
            found = chain(*(region if isinstance(region, list) else [region] for region in regions))
            if calls := list(map(_tool_call, found)):
                content = parsed.get("content") or ""
                return Turn(message | {"content": content, "tool_calls": calls}, content)
        if channel_call:
            return Turn(message | {"content": answer + channel_call}, answer)
        begun = re.search(CALL_OPENING, answer)
        return Turn(message, answer[: begun.start()].lstrip() if begun else None)

    def text_of(self, ids: Sequence[int]) -> str:
        """Return a turn's text with control tokens, which may mark a call, but no stop token."""
        kept = [token for token in ids if token not in self.stop_ids]
        return str(self._tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def following(
        self,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        *,
        last: int,
        row: Problem | None = None,
        images: Collection[Image] = (),
    ) -> tuple[ModelInput, str]:
        """Return what lies between a turn's `last` token and the next turn, and holds `messages`.

        Also returns the reasoning tag that this opens, if any. Where a message spells a control
        token, it is tokenised as ordinary text, so a tool's result cannot forge a turn.
        """
        escapes = self.escapes()
        escaped = [
            {key: escapes.hide(message[key]) for key in _RENDERED_KEYS if key in message}
            for message in messages
        ]
        turn = _stand_in([message for message in escaped if message["role"] == "tool"])
        renderer = self._renderer.for_row(row) if row else self._renderer
        written = renderer.write([_QUESTION, turn, *escaped], tools)
        text = written.rpartition(_TURN_SENTINEL)[2]
        between = escapes.input(text[self._turn_end(turn, text) :], images)
        if last in self.stop_ids:  # A turn that a stop string has ended still lacks its stop token.
            moved = (replace(media, start=media.start - 1) for media in between.media)
            between = ModelInput(between.ids[1:], tuple(moved))
        return between, self._renderer.opened(text)

    def escapes(self) -> Escapes:
        """Return a new `Escapes`, for the messages of one rendering."""
        hidden = re.compile(f"{_CONTROL_SENTINEL}|{_TURN_SENTINEL}|{self._control.pattern}")
        return Escapes(self._renderer, hidden)

    def call_frame(self, name: str) -> tuple[str, str]:
        """Return what the model writes before and after the JSON arguments of a call to a tool."""
        written = self._call_text(name)
        arguments, begun = json.dumps({"text": _TURN_SENTINEL}), re.search(CALL_OPENING, written)
        before, has_json, after = written[begun.start() if begun else 0 :].partition(arguments)
        if not (begun and has_json):
            raise UsageError(
                "A tool call can be forced, or offered beside a response format, only if the model "
                "writes its arguments as JSON. Leave tool_choice and the format out."
            )
        return before, after.rstrip()

    def _turn_end(self, turn: Message, text: str) -> int:
        """Return where the token that ends `turn` is in `text`, which follows its sentinel."""
        if stop := self._stop.search(text):
            return stop.start()
        # gpt-oss stops at <|return|>, which its template makes <|end|> once a user has replied.
        closed = self._renderer.write([_QUESTION, turn], [_TOOL], closed=True)
        if stop := self._stop.search(closed.rpartition(_TURN_SENTINEL)[2]):
            return stop.start()
        raise UsageError(
            "The chat template ends a turn with none of the model's stop tokens, so the model "
            "could not pause for a tool. Name the template's own in stop."
        )

    def _exchange(self, results: Sequence[Message], argument: str = _TURN_SENTINEL) -> str:
        """Return a question, calls and their results as the template writes them, or else ""."""
        with suppress(UsageError):
            return self._renderer.write(
                [_QUESTION, _stand_in(results, argument), *results], [_TOOL]
            )
        return ""

    def _needs_ids(self) -> bool:
        """Return whether the template fails, or mixes up results, unless calls have ids."""
        results = [_RESULT, _RESULT | {"name": "groupwise_other"}]
        with_ids = [result | {"tool_call_id": f"{n:09}"} for n, result in enumerate(results, 1)]
        return self._exchange(with_ids) not in ("", self._exchange(results))

    def _writes_tools(self) -> bool:
        """Return whether the chat template writes tools' schemas, calls and results."""
        exchange = self._exchange([_RESULT])
        is_written = _TURN_SENTINEL in exchange and _RESULT_SENTINEL in exchange
        return is_written and _TOOL_NAME in self._renderer.write([_QUESTION], [_TOOL])

    def _warn_of_rewriting(self) -> None:
        thoughts = dict.fromkeys(("reasoning_content", "thinking"), _TURN_SENTINEL)
        turn = {"role": "assistant", "content": "Hi", **thoughts}
        is_written = _TURN_SENTINEL in self._renderer.write([_QUESTION, turn], closed=True)
        is_kept = _TURN_SENTINEL in self._renderer.write([_QUESTION, turn, _QUESTION])
        if is_written and not is_kept:
            log.warning(
                "The chat template drops earlier reasoning at each user turn. Episodes keep it, so "
                "that no token is computed twice. Where the model is served, it will see less."
            )
