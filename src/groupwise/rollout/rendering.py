"""The `Renderer`, which turns problems into token ids, and sampled ids back into text."""

import copy
import logging
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from groupwise.config import ModelSpec
from groupwise.data.ambiguity import refuse
from groupwise.data.layouts import row_template_kwargs
from groupwise.data.messages import ROLES
from groupwise.data.tool_calls import with_named_results
from groupwise.errors import UsageError, first_line
from groupwise.rollout.channels import Channels
from groupwise.rollout.episodes.formats import CALL_IDS, PLAIN_TOOLS
from groupwise.rollout.image_tags import ImageTags
from groupwise.rollout.prefill import OpenThoughts
from groupwise.rollout.prompting import (
    PLAIN_NEXT_TURN,
    as_rendered,
    conversation,
    own_tools,
    transcript,
)
from groupwise.rollout.template_adapters import AS_PARTS, SYSTEM_AS_USER
from groupwise.rollout.tokenizer import load_tokenizer
from groupwise.types import Image, Media, Message, ModelInput, Problem, Schema, StopRule, TokenIds

log = logging.getLogger(__name__)

THOUGHT_KEYS = ("reasoning_content", "thinking")  # The second is gpt-oss's.

# These are put through the chat template, to find what it writes.
_PROBE, _OTHER_PROBE = "GroupwiseProbe", "GroupwiseOther"
_HELLO = {"role": "user", "content": "Hello"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "Any."}}}
_TOOL = {"name": _PROBE, "description": "Any.", "parameters": _PARAMETERS | {"required": ["a"]}}


@dataclass(frozen=True, slots=True)
class Prompt:
    problem: Problem
    ids: TokenIds
    prefill: str
    """The end of the prompt that already belongs to the reply: a thought that is still open."""
    size: int
    """An upper bound on the tokens of any prompt whose text has as many bytes as this one's."""
    media: tuple[Media, ...] = ()

    @property
    def input(self) -> ModelInput:
        return ModelInput(self.ids, self.media)


def _exchange(call_id: str) -> list[Message]:
    """Return a question, a call and its result, to put through a chat template."""
    call = {"id": call_id, "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    result = {"role": "tool", "name": "any", "tool_call_id": call_id, "content": _OTHER_PROBE}
    return [_HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _says_hello(text: str) -> bool:
    """Return whether a template wrote a user's "Hello" as text, rather than as a list of parts."""
    return "Hello" in text and "'text'" not in text


class Renderer:
    """A tokenizer and its prompt format. Training, evaluation and `generate` all use this."""

    def __init__(self, options: ModelSpec) -> None:
        self.tokenizer = tokenizer = load_tokenizer(options)
        self._options, self.images = options, ImageTags(options)
        self.template = options.chat_template
        """The chat template that replaces the tokenizer's, if any."""
        self.tools_for: Callable[[Problem], Sequence[Schema]] = lambda _: ()
        """The tools that the run can call for a problem."""
        self._template_kwargs = options.chat_template_kwargs
        self._probed: dict[tuple[str | None, str], str] = {}
        self._template_for_rows: str | None = None
        """The template that some row's tools have needed. It is the one to save."""
        self._native_markers: set[str] = set()
        self._templates_that_call: set[str | None] = set()
        has_template = bool(options.chat_template or tokenizer.chat_template)
        self.format: str = options.prompt_format
        if self.format == "auto":
            self.format = "chat" if has_template else "plain"
            if not has_template:
                log.warning("The tokenizer has no chat template: using User: and Assistant: turns.")
        if self.format == "chat" and not has_template:
            raise UsageError(
                "The model has no chat template. Give one, or use prompt_format=plain."
            )
        if self.format != "chat" and (options.chat_template or options.chat_template_kwargs):
            raise UsageError("chat_template and chat_template_kwargs need prompt_format=chat.")

        names = (options.reasoning_tag, options.answer_tag)
        markup = {f"<{slash}{name}>" for name in names for slash in ("", "/")}
        # Some tokenizers count the tags as special, but the rewards have to see them.
        self._hidden = frozenset(
            token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in markup
        )
        added = tokenizer.get_added_vocab()
        self.channels = Channels.of(added, options.reasoning_tag)
        markers = self.channels.markers if self.channels else ()
        self._hidden_in_replies = self._hidden - {added[marker] for marker in markers}
        controls = [text for text, token_id in added.items() if token_id in self._hidden]
        self.thoughts = OpenThoughts(options.reasoning_tag, controls)
        if self.format == "chat":
            self._adapt_template()

    def _adapt_template(self) -> None:
        """Put adapters before a template that takes no plain text, or has no system role."""
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
        if not _says_hello(self._probe("text", [_HELLO])) and _says_hello(
            self._probe("parts", parts)
        ):
            self.template = AS_PARTS + self.tokenizer.get_chat_template(self.template)
        instructed = [{"role": "system", "content": _PROBE}, _HELLO]
        if _says_hello(self._probe("text", [_HELLO])) and _PROBE not in self._probe(
            "system", instructed
        ):
            self.template = SYSTEM_AS_USER + self.tokenizer.get_chat_template(self.template)

    def _probe(
        self,
        name: str,
        messages: Sequence[Message],
        tools: Sequence[Schema] = (),
        *,
        closed: bool = False,
    ) -> str:
        """Return what the template writes, or "" if it fails. The result is kept under `name`."""
        switches = {k: v for k, v in self._template_kwargs.items() if isinstance(v, bool)}
        if (key := (self.template, f"{name} {switches}")) not in self._probed:
            try:
                self._probed[key] = self._apply_template(messages, tools, closed)
            except UsageError:
                self._probed[key] = ""
        return self._probed[key]

    def save_tokenizer(self, folder: Path, template: str | None = None) -> None:
        """Save the tokenizer with `template`, or else with the chat template that is in use."""
        tokenizer = copy.copy(self.tokenizer)
        in_use = self._template_for_rows or self.template
        tokenizer.chat_template = template or in_use or tokenizer.chat_template
        tokenizer.save_pretrained(folder)

    def render(self, problem: Problem) -> str:
        """Return the exact text that the model is given for a problem."""
        if self.format == "chat" and problem.marker:
            self._check_native(problem.marker)
            return as_rendered(problem, self._options)
        renderer = self.for_row(problem)
        *earlier, last = renderer.writable(conversation(problem, self._options))
        tools = self.offered(problem)
        if earlier and (opened := self._opened_by(problem)):
            # A template may drop an unfinished thought, or put an empty one before it.
            text = renderer.write(earlier, tools)
            before = str(problem.messages[-1]["content"]).removesuffix(opened)
            gap = {"plain": " ", "raw": "\n\n"}.get(self.format, "")
            return text.removesuffix(self.opened(text)) + gap + before + opened
        return renderer.write([*earlier, last], tools)

    def offered(self, problem: Problem) -> Sequence[Schema]:
        """Return the tools that the model is told of: the row's own, or else the run's."""
        return own_tools(problem, self._options) or self.tools_for(problem)

    def for_row(self, problem: Problem, turns: Sequence[Message] = ()) -> "Renderer":
        """Return a renderer with the row's template variables, and a template for its tools.

        `turns` follow the prompt. If the model's template cannot write the row's tools or calls,
        they are written in the plain tool format.
        """
        kwargs, tools = row_template_kwargs(problem.columns), own_tools(problem, self._options)
        if self.format != "chat":
            if kwargs or tools:
                refuse(
                    "needs a template",
                    f"A row has {'tools' if tools else ', '.join(kwargs)} for the chat template, "
                    f"but prompt_format is {self.format}. Give a chat_template, or remove those.",
                )
            return self
        has_calls = any(
            "tool_calls" in m or m["role"] == "tool" for m in (*problem.messages, *turns)
        )
        # A run with tools of its own has settled its template already.
        needs_adapter = (tools or has_calls) and not self.tools_for(problem)
        adapter = self._tool_adapter(bool(tools), has_calls) if needs_adapter else ""
        if not (kwargs or adapter):
            return self
        renderer = copy.copy(self)
        renderer._template_kwargs = self._template_kwargs | kwargs
        if adapter:
            template = adapter + self.tokenizer.get_chat_template(self.template)
            renderer.template = self._template_for_rows = template
        return renderer

    def _tool_adapter(self, has_schemas: bool, has_calls: bool) -> str:
        """Return what must go before the template for it to write schemas or calls, if anything."""
        offer = self._probe("schemas", [_HELLO], [{"type": "function", "function": _TOOL}])
        exchange = self._probe("calls", _exchange("call00000"))
        writes_calls = _PROBE in exchange and _OTHER_PROBE in exchange
        if (has_schemas and _PROBE not in offer) or (has_calls and not writes_calls):
            return PLAIN_TOOLS
        return CALL_IDS if has_calls and not self._probe("short ids", _exchange("1")) else ""

    def writable(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with their thoughts and their results' names, as templates need."""
        return list(map(self._with_thought, with_named_results(messages)))

    def _with_thought(self, message: Message) -> Message:
        """Return the message with its thought where the template reads it, or else in its text."""
        if not (thought := message.get("reasoning_content")):
            return message
        reply = {"role": "assistant", "content": "Hi"} | dict.fromkeys(THOUGHT_KEYS, _PROBE)
        if _PROBE in self._probe("thought", [_HELLO, reply], closed=True):
            return message | dict.fromkeys(THOUGHT_KEYS, thought)
        return self.with_thought_in_text(message)

    def with_thought_in_text(self, message: Message) -> Message:
        """Return the message with any thought in reasoning tags, before its text."""
        thought, tag = message.get("reasoning_content"), self._options.reasoning_tag
        rest = {key: value for key, value in message.items() if key not in THOUGHT_KEYS}
        return rest | {"content": f"<{tag}>{thought}</{tag}>{rest['content']}"} if thought else rest

    def write(
        self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, closed: bool = False
    ) -> str:
        """Return the messages as text that the model is to continue.

        With `closed`, the text ends with the last message's end of turn instead.
        """
        text = self._with_images(messages, tools, closed)
        for message in messages:
            if message["role"] not in ROLES and message["content"].strip()[:20] not in text:
                raise UsageError(
                    f"The chat template leaves out turns with the role {message['role']!r}. Give "
                    f"them one of {', '.join(ROLES)}, or give a chat_template that writes them."
                )
        if self.template not in self._templates_that_call:
            self._check_calls_are_written(messages, tools, closed, text)
        return text

    def _check_calls_are_written(
        self, messages: Sequence[Message], tools: Sequence[Schema], closed: bool, text: str
    ) -> None:
        """Refuse messages with tool calls, if `text` would be the same without those."""
        if not any(message.get("tool_calls") for message in messages):
            return
        bare = [{k: v for k, v in message.items() if k != "tool_calls"} for message in messages]
        try:
            is_written = self._with_images(bare, tools, closed) != text
        except UsageError:  # It reads the calls.
            is_written = True
        if not is_written:
            raise UsageError(
                "A conversation has a tool call, but the chat template does not write that call. "
                "Use prompt_format=chat, with a chat_template that does."
            )
        self._templates_that_call.add(self.template)

    def _with_images(
        self, messages: Sequence[Message], tools: Sequence[Schema], closed: bool
    ) -> str:
        template = partial(self._apply_template, tools=tools, closed=closed)
        if self.format != "chat":
            return template(messages)
        return self.images.through_template(messages, template)

    def _apply_template(
        self, messages: Sequence[Message], tools: Sequence[Schema], closed: bool
    ) -> str:
        if self.format != "chat":
            return transcript(messages, self.format)
        continues = messages[-1]["role"] == "assistant" and not closed
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.template,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=not (continues or closed),
                continue_final_message=continues,
                **self._template_kwargs,
            )
        except Exception as error:  # A template is a program, and can fail as any does.
            raise UsageError(
                f"The chat template fails on {str(messages[-1]['content'])[:60]!r}: "
                f"{first_line(error)}. Change the messages, or give another chat_template."
            ) from error
        return text

    def _check_native(self, marker: str) -> None:
        """Refuse a prompt whose chat marker does not belong to this model's template."""
        if marker in self._native_markers:
            return
        written = self.render(Problem("a")) + self.tokenizer.get_chat_template(self.template)
        is_added = marker in self.tokenizer.get_added_vocab()
        if not (is_added or marker in written or marker == self.tokenizer.bos_token):
            raise UsageError(
                f"A prompt starts with {marker}, so it holds another model's chat template, which "
                "this one would read as text. Give the prompts as plain text or as messages, or "
                "set prompt_format=raw to send them as they are."
            )
        self._native_markers.add(marker)

    def encode(self, problems: Sequence[Problem]) -> list[Prompt]:
        prompts = []
        for start in range(0, len(problems), 256):  # The tokenizer's own records are bulky.
            batch = problems[start : start + 256]
            texts = [self.render(problem) for problem in batch]
            encoded = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
            leading = () if self.format == "chat" else self._leading_ids()
            for problem, text, ids in zip(batch, texts, map(tuple, encoded), strict=True):
                input = ModelInput(ids if ids[: len(leading)] == leading else leading + ids)
                if problem.images:
                    input = self.input(text, problem.images, starts=True)
                size = len(text.encode()) + len(leading) + 1 + self.image_bytes(problem)
                self._check_callable(problem)
                prefill = self.prefill(problem, text)
                prompts.append(
                    Prompt(problem, input.ids, prefill, max(len(input), size), input.media)
                )
        return prompts

    def input(self, text: str, images: Iterable[Image], *, starts: bool = False) -> ModelInput:
        """Return `ids` of a rendered text, in which each of these images' tags is that image."""
        return self.images.input(text, images, partial(self.ids, starts=starts))

    def image_bytes(self, problem: Problem) -> int:
        """Return what a problem's images add to its size: more bytes than they have tokens."""
        if not problem.images:
            return 0
        text = str(problem.prompt)
        try:
            return sum(
                max(1, text.count(image.tag)) * self.images.most_tokens(image)
                for image in problem.images
            )
        except UsageError as error:
            raise UsageError(f"{problem.where}: {error}") from error

    def _check_callable(self, problem: Problem) -> None:
        """Refuse a row that would offer an episode a tool that the run cannot call."""
        names = [tool["function"]["name"] for tool in self.tools_for(problem)]
        for tool in own_tools(problem, self._options) if names else ():
            if tool["function"]["name"] not in names:
                raise UsageError(
                    f"A row offers the tool {tool['function']['name']}, but the run can only call "
                    f"{', '.join(names)}. Add it to tools, or add hidden_tools=tools to columns."
                )

    def ids(self, text: str, *, starts: bool = False) -> TokenIds:
        """Return the text's token ids. If it `starts` a prompt, add any BOS as `encode` does."""
        ids = tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        leading = self._leading_ids() if starts and self.format != "chat" else ()
        return ids if ids[: len(leading)] == leading else leading + ids

    def opened(self, prompt: str) -> str:
        """Return the opening reasoning tag with which a prompt ends, or an empty string."""
        return self.thoughts.at_end(prompt)

    def prefill(self, problem: Problem, prompt: str) -> str:
        """Return the open thought with which the problem's rendered `prompt` ends, or ""."""
        if (opened := self._opened_by(problem)) and prompt.endswith(opened):
            return opened
        is_text = problem.marker or self.format == "raw"
        return self.thoughts.in_rendered(prompt) if is_text else self.opened(prompt)

    def _opened_by(self, problem: Problem) -> str:
        """Return the thought that a prompt's last turn leaves open, if it is the assistant's."""
        last = problem.messages[-1]
        if last["role"] != "assistant" or "tool_calls" in last:
            return ""
        if (thought := last.get("reasoning_content")) and not (last["content"] or self.channels):
            return f"<{self._options.reasoning_tag}>{thought}"
        return self.thoughts.in_turn(last["content"])

    def _leading_ids(self) -> TokenIds:
        """Return the ids, such as BOS, that the tokenizer adds before any text.

        They are not needed with a chat template, which writes them itself.
        """
        bare = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        with_special = self.tokenizer("a")["input_ids"]
        return tuple(with_special[: with_special.index(bare[0])]) if bare else ()

    def decode(self, ids: Sequence[int]) -> str:
        """Return the ids' text without special tokens, except for the reasoning and answer tags."""
        return self._decode_without(self._hidden, ids)

    def _decode_without(self, hidden: Collection[int], ids: Sequence[int]) -> str:
        visible = [token for token in ids if token not in hidden]
        return str(self.tokenizer.decode(visible, clean_up_tokenization_spaces=False))

    def reply(self, ids: Sequence[int], before: Sequence[int] = ()) -> str:
        """Return a completion's text as rewards read it. `before` holds the prompt's ids."""
        text = self._decode_without(self._hidden_in_replies, ids)
        if self.channels:
            text = self.channels.tagged(text, inside=self._opens_channel(before))
        return text.partition(PLAIN_NEXT_TURN)[0] if self.format == "plain" else text

    def has_channels(self, ids: Sequence[int], before: Sequence[int] = ()) -> bool:
        """Return whether `reply` rewrites a reasoning channel in these ids as a reasoning tag."""
        if not self.channels:
            return False
        text = self._decode_without(self._hidden_in_replies, ids)
        thought, answer = self.channels.split(text, inside=self._opens_channel(before))
        return answer is None or bool(thought.strip())

    def _opens_channel(self, ids: Sequence[int]) -> bool:
        return bool(self.channels and self.channels.opens(self._decode_without((), ids[-16:])))

    def tokens_up_to(self, ids: Sequence[int], end: int, before: Sequence[int] = ()) -> int:
        """Return how many tokens it takes to write the first `end` characters of the reply.

        If only white space follows those characters, all tokens count, including the stop token.
        """
        text = self.reply(ids, before)
        if not text[end:].strip():
            return len(ids)
        # Length alone would not do: half a character's bytes decode as one character too.
        counts = range(1, len(ids))
        return 1 + bisect_left(
            counts, True, key=lambda n: self.reply(ids[:n], before)[:end] == text[:end]
        )

    def end_of_turn(self, stop_ids: Collection[int]) -> int:
        """Return the one of `stop_ids` with which a reply would end, if no model chose it."""
        ending = ""
        if self.format == "chat":
            turns = [_HELLO, _HELLO | {"role": "assistant"}]
            ending = self.write(turns, closed=True).rpartition(_HELLO["content"])[2]
        candidates = [*self.ids(ending), self.tokenizer.eos_token_id, *sorted(stop_ids)]
        if (stop := next((token for token in candidates if token in stop_ids), None)) is None:
            raise UsageError("The model has no stop token to end a reply. Give tokenizer.")
        return int(stop)

    def stop_rule(self, model_stop_ids: Collection[int], strings: Sequence[str]) -> StopRule:
        ids = {*model_stop_ids, self.tokenizer.eos_token_id} - {None}
        strings = [*strings, PLAIN_NEXT_TURN] if self.format == "plain" else strings
        # A stop string may be a special token, which `decode` would hide.
        ids |= {i for text, i in self.tokenizer.get_added_vocab().items() if text in strings}
        return StopRule(frozenset(ids), tuple(strings), self.decode)
