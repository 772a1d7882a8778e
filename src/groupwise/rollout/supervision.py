"""Tokenise demonstrations for supervised training, with a loss mask on the assistant's turns.

The chat template needs no generation markers. A turn's tokens are whatever the template adds to the
prompt for that turn, up to and including the stop token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

from groupwise.config import ModelSpec
from groupwise.data.layouts import row_weight
from groupwise.data.messages import weight_of
from groupwise.errors import UsageError
from groupwise.rollout.channels import reply_start
from groupwise.rollout.prompting import conversation
from groupwise.rollout.rendering import Renderer
from groupwise.types import Image, Media, Message, ModelInput, Problem, Schema, TokenIds

FEW_TURNS = 3
"""Up to this many turns, it costs no more to render each one after the whole conversation."""


@dataclass(frozen=True)
class Target:
    """One training sequence."""

    prompt_ids: TokenIds
    ids: TokenIds
    weights: tuple[float, ...]
    """For each of `ids`: its turn's weight in the loss, or 0 if the token is only read."""
    media: tuple[Media, ...] = ()
    """All are in the prompt. A later turn's image begins another target."""

    @property
    def prompt(self) -> ModelInput:
        return ModelInput(self.prompt_ids, self.media)

    @property
    def mask(self) -> tuple[bool, ...]:
        """Which of `ids` are learned."""
        return tuple(map(bool, self.weights))

    @property
    def tokens(self) -> TokenIds:
        return self.prompt_ids + self.ids

    def following(self, earlier: "Target") -> "Target | None":
        """Return what this adds to `earlier`, or None if its prompt does not begin with that."""
        so_far = earlier.tokens
        if self.prompt_ids[: len(so_far)] != so_far or self.media != earlier.media:
            return None
        between = self.prompt_ids[len(so_far) :]
        return Target((), between + self.ids, (0.0,) * len(between) + self.weights)


def _joined(first: Target, rest: Sequence[Target]) -> Target:
    ids = chain(first.ids, *(part.ids for part in rest))
    weights = chain(first.weights, *(part.weights for part in rest))
    return Target(first.prompt_ids, tuple(ids), tuple(weights), first.media)


class Supervision:
    """Turns demonstrations into `Target`s, in one model's prompt format."""

    def __init__(self, spec: ModelSpec, renderer: Renderer, stop_ids: frozenset[int]) -> None:
        self._spec, self._renderer, self._stop_ids = spec, renderer, stop_ids
        self._stop = renderer.end_of_turn(stop_ids)

    def targets(self, problem: Problem, turns: Sequence[Message], *, whole: bool) -> list[Target]:
        """Return the sequences that teach the assistant's `turns`, which follow the prompt.

        With `whole`, assistant turns inside the prompt are learned too. A turn of weight 0 is only
        read. There is one target, and a further one each time that the template rewrites earlier
        turns.
        """
        renderer = self._renderer.for_row(problem, turns)
        before = conversation(problem, self._spec)
        messages = renderer.writable([*before, *turns])
        tools, factor = renderer.offered(problem), row_weight(problem.columns) or 1.0
        writer = _TargetWriter(renderer, tools, problem.images, factor, self._stop_ids, self._stop)
        first = 1 if whole else len(before)
        learned = [at for at in range(first, len(messages)) if weight_of(messages[at])]

        def exactly(at: int) -> Target:
            return writer.target(messages[: at + 1], problem if at == len(before) else None)

        if len(learned) > FEW_TURNS and not problem.images:
            stitched = writer.stitched(exactly(learned[0]), messages, learned)
            if stitched and stitched.tokens == exactly(learned[-1]).tokens:
                return [stitched]
        targets = list[Target]()
        for target in map(exactly, learned):
            if targets and (rest := target.following(targets[-1])):
                targets[-1] = _joined(targets[-1], [rest])
            else:
                targets.append(target)
        return targets


@dataclass(frozen=True)
class _TargetWriter:
    """Tokenises the turns of one row."""

    renderer: Renderer
    tools: Sequence[Schema]
    images: Sequence[Image]
    factor: float
    """The row's own weight."""
    stop_ids: frozenset[int]
    stop: int
    """The token that ends a turn for which the template writes none."""

    def stitched(
        self, first: Target, messages: Sequence[Message], learned: Sequence[int]
    ) -> Target | None:
        """Return one target for all the turns, in linear time, unless the template rewrites them.

        Each turn is rendered after only the opening and the exchange before it. A template may
        look further back, so the caller checks the result against the whole conversation.
        """
        replies = (at for at in range(1, len(messages)) if messages[at]["role"] == "assistant")
        opening, parts = messages[: next(replies)], []
        for previous, at in pairwise(learned):
            earlier = self.target([*opening, messages[previous]])
            target = self.target([*opening, *messages[previous : at + 1]])
            if not (rest := target.following(earlier)):
                return None
            parts.append(rest)
        return _joined(first, parts)

    def target(self, messages: Sequence[Message], problem: Problem | None = None) -> Target:
        """Return the last message as the reply to the others, which may be `problem`'s prompt."""
        renderer = self.renderer
        prompt = renderer.render(problem) if problem else renderer.write(messages[:-1], self.tools)
        opened = renderer.prefill(problem, prompt) if problem else renderer.opened(prompt)
        input = renderer.input(prompt, self.images, starts=True)
        ids = self._reply(prompt, input.ids, opened, messages)
        weights = (self.factor * weight_of(messages[-1]),) * len(ids)
        return Target(input.ids, ids, weights, input.media)

    def _reply(
        self, prompt: str, prompt_ids: TokenIds, opened: str, messages: Sequence[Message]
    ) -> TokenIds:
        """Return the ids of the last message as it follows `prompt`, ending with a stop token."""
        renderer, last = self.renderer, messages[-1]
        content = renderer.with_thought_in_text(last)["content"]
        if last.get("reasoning_content") and renderer.thoughts.is_skipped(prompt):
            raise UsageError(
                f"The demonstration {last['content']!r:.60} has a thought, but the chat template "
                "has thinking turned off. Set enable_thinking: true, or remove the thoughts."
            )
        if renderer.format == "chat" and messages[-2]["role"] != "assistant":
            written = renderer.write(messages, self.tools, closed=True)
            # A template may drop the reasoning, or start the turn in another way.
            reasoning = content.partition("</")[0].rpartition(">")[2].strip()
            is_whole = written.startswith(prompt) and reasoning in written[len(prompt) :]
            if is_whole or last.get("tool_calls"):
                text = written[len(prompt) :] if is_whole else self._turn(prompt, opened, messages)
                _check_calls(last, text)
                ids = self._following(prompt, prompt_ids, text)
                if ends := [at for at, token in enumerate(ids) if token in self.stop_ids]:
                    return ids[: ends[-1] + 1]
                if last.get("tool_calls"):
                    return (*ids, self._stop_before_result(messages, written))
        if opened:
            content = renderer.thoughts.continuation(opened, content)
        space = " " * (renderer.format == "plain" and not content[:1].isspace())
        _check_calls(last, "")
        return (*self._following(prompt, prompt_ids, space + content), self.stop)

    def _stop_before_result(self, messages: Sequence[Message], written: str) -> int:
        """Return the stop token with which the template opens a result, as GLM's does."""
        answered = self.renderer.write([*messages, {"role": "tool", "content": ""}], self.tools)
        after = self.renderer.ids(answered[reply_start(written, answered) :])
        return next((token for token in after if token in self.stop_ids), self.stop)

    def _turn(self, prompt: str, opened: str, messages: Sequence[Message]) -> str:
        """Return the text of a turn with calls, if the template alters its start or its thought."""
        written = self.renderer.write(messages, self.tools, closed=True)
        is_continued, text = written.startswith(prompt), written[reply_start(prompt, written) :]
        thoughts, last = self.renderer.thoughts, self.renderer.with_thought_in_text(messages[-1])
        restored = thoughts.restored(last["content"], text)
        if not opened or (is_continued and restored == text):
            return restored
        return thoughts.continuation(opened, restored)

    def _following(self, prompt: str, prompt_ids: TokenIds, text: str) -> TokenIds:
        """Return the ids of `text` as it is tokenised after the prompt.

        Some tokenizers put a space before any text that is tokenised alone.
        """
        both = self.renderer.input(prompt + text, self.images, starts=True).ids
        is_clean = both[: len(prompt_ids)] == prompt_ids
        return both[len(prompt_ids) :] if is_clean else self.renderer.ids(text)


def _check_calls(message: Message, written: str) -> None:
    """Refuse a demonstration if the template has left one of its tool calls out of `written`."""
    for call in message.get("tool_calls") or ():
        if (name := call.get("function", call).get("name", "")) not in written:
            raise UsageError(
                f"A demonstration calls {name}, but the chat template does not write that call. "
                "Use prompt_format=chat, with a chat_template that does."
            )
