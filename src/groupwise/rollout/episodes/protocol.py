"""Read the calls in a turn, and write what follows it, in a model's own chat format.

A sampled turn is parsed only to run its tools, and is never rendered again. What follows it is cut
from the rendering of a stand-in turn, so it holds whatever a template does to its history.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from groupwise.backends.common.packing import common_length
from groupwise.errors import UsageError
from groupwise.rollout.channels import HARMONY
from groupwise.rollout.episodes.formats import CALL_OPENING, PLAIN_TOOLS, RESPONSE_TEMPLATES
from groupwise.rollout.rendering import Renderer
from groupwise.types import Message, Schema, TokenIds

log = logging.getLogger(__name__)

_SAID, _GIVEN, _HELD = "GroupwiseSaid", "GroupwiseGiven", "GroupwiseHeld"
_NAME = "groupwise_probe"
_QUESTION = {"role": "user", "content": "Hello"}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"text": {"type": "string", "description": "Any."}},
            "required": ["text"],
        },
    },
}


def _stand_in(names: Sequence[str]) -> Message:
    calls = [
        {"type": "function", "function": {"name": n, "arguments": {"text": _SAID}}} for n in names
    ]
    return {
        "role": "assistant",
        **({"content": "", "tool_calls": calls} if calls else {"content": _SAID}),
    }


class ToolProtocol:
    """Making one gives the renderer a template that writes tools, if its own does not."""

    def __init__(
        self, renderer: Renderer, stop_ids: frozenset[int], reasoning_tag: str = "think"
    ) -> None:
        if renderer.format != "chat":
            raise UsageError(
                "Tools and environments need a chat template. Leave prompt_format unset, or give "
                "chat_template."
            )
        self._renderer, self._stop_ids, self._tag = renderer, stop_ids, reasoning_tag
        self._tokenizer = tokenizer = renderer.tokenizer
        self._stops = [text for text in map(tokenizer.convert_ids_to_tokens, stop_ids) if text]
        controls = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._control = re.compile("|".join(re.escape(c) for c in controls if c[1:]) or "(?!)")
        self._response_template: Any = None
        if not self._writes_tools():
            renderer.template = PLAIN_TOOLS + tokenizer.get_chat_template(renderer.template)

    def check(self, *, has_user_turns: bool) -> None:
        """Find the parser that reads back what the template writes, or refuse the template."""
        renderer = self._renderer
        turn, prompt = _stand_in([_NAME]), renderer.write([_QUESTION], [_TOOL])
        written = renderer.write([_QUESTION, turn], [_TOOL], closed=True)
        written = written.partition(_QUESTION["content"])[2]
        start = common_length(prompt.partition(_QUESTION["content"])[2], written)
        said = re.split("|".join(map(re.escape, self._stops)) or "(?!)", written[start:])[0]
        own = getattr(self._tokenizer, "response_template", None)
        for self._response_template in filter(None, (*RESPONSE_TEMPLATES, own)):
            if self.parse(said, "", [_TOOL])[0].get("tool_calls") == turn["tool_calls"]:
                break
        else:
            raise UsageError(
                f"Groupwise cannot read this model's tool calls, which look like {said!r:.200}. "
                "Give its tokenizer a response_template, or give a chat_template without tools."
            )
        self.following([{"role": "tool", "name": _NAME, "content": ""}], [_TOOL], last=0)
        self._warn_of_rewriting(has_user_turns)

    def parse(self, text: str, opened: str, tools: Sequence[Schema]) -> tuple[Message, bool]:
        """A turn as a message, and whether it began a call that cannot be read."""
        channels = self._renderer.channels
        tagged = channels.tagged(text) if channels else text
        thought, closed, said = (opened + tagged).rpartition(f"</{self._tag}>")
        message: Message = {"role": "assistant", "content": said.strip()}
        if thought := thought.strip().removeprefix(f"<{self._tag}>").strip():
            message["reasoning_content"] = thought
        if channels and channels.markers == HARMONY and "<|channel|>commentary" in text:
            said = text  # Its calls are a channel of their own.
        elif not closed and f"<{self._tag}>" in said:  # A call within a thought is only a thought.
            return message, False
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            parsed = self._tokenizer.parse_response(
                said, self._response_template, prefix="", tools=list(tools)
            )
            calls = [call["function"] for call in parsed.get("tool_calls") or ()]
            calls = [
                {"name": each["name"], "arguments": each.get("arguments", {})} for each in calls
            ]
            if calls and all(
                type(c["name"]) is str and type(c["arguments"]) is dict for c in calls
            ):
                own = [{"type": "function", "function": each} for each in calls]
                return message | {"content": parsed.get("content") or "", "tool_calls": own}, False
        return message, bool(re.search(CALL_OPENING, said))

    def text_of(self, ids: Sequence[int]) -> str:
        """With its control tokens, which may mark a call, and without its stop token."""
        kept = [token for token in ids if token not in self._stop_ids]
        return str(self._tokenizer.decode(kept, clean_up_tokenization_spaces=False))

    def following(
        self, messages: Sequence[Message], tools: Sequence[Schema], *, last: int
    ) -> tuple[TokenIds, str]:
        """The ids from a turn's `last` token to the next turn's start, and any tag that they open.

        In the messages, the text of a control token stays text.
        """
        held: list[str] = []

        def hold(found: re.Match[str]) -> str:
            held.append(found[0])
            return _HELD

        hidden = re.compile(f"{_HELD}|{_SAID}|{self._control.pattern}")
        given = [each | {"content": hidden.sub(hold, each["content"])} for each in messages]
        turn = _stand_in([each["name"] for each in messages if each["role"] == "tool"][:1])
        text = self._renderer.write([_QUESTION, turn, *given], tools).rpartition(_SAID)[2]
        if not (ends := [text.index(stop) for stop in self._stops if stop in text]):
            raise UsageError(
                "The chat template ends a turn with none of the model's stop tokens, so the model "
                "could not pause for a tool. Name the template's own in stop."
            )
        first, *rest = text[min(ends) :].split(_HELD)
        # A turn that a stop string has ended still lacks its stop token.
        ids = self._renderer.ids(first)[last in self._stop_ids :]
        for control, piece in zip(held, rest, strict=False):
            ids += tuple(chain(*map(self._renderer.ids, control))) + self._renderer.ids(piece)
        return ids, self._renderer.opened(text)

    def _writes_tools(self) -> bool:
        result = {"role": "tool", "name": _NAME, "content": _GIVEN}
        try:
            offer = self._renderer.write([_QUESTION], [_TOOL])
            exchange = self._renderer.write([_QUESTION, _stand_in([_NAME]), result], [_TOOL])
        except UsageError:
            return False
        return _NAME in offer and _SAID in exchange and _GIVEN in exchange

    def _warn_of_rewriting(self, has_user_turns: bool) -> None:
        turn = {"role": "assistant", "content": "Hi", "reasoning_content": _SAID}
        is_written = _SAID in self._renderer.write([_QUESTION, turn], closed=True)
        is_kept = _SAID in self._renderer.write([_QUESTION, turn, _QUESTION])
        if has_user_turns and is_written and not is_kept:
            log.warning(
                "The chat template drops earlier reasoning at each user turn. Episodes keep it, so "
                "that no token is computed twice. Where the model is served, it will see less."
            )
