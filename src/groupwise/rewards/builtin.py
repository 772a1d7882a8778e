"""The rewards that can be named in a recipe."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from groupwise.config import Config
from groupwise.errors import GraderError
from groupwise.rewards.answers.equivalence import compare
from groupwise.rewards.answers.extraction import answer_blocks, final_answer
from groupwise.rewards.markup import response_of
from groupwise.types import Completion, Group


@dataclass(frozen=True)
class Attempt:
    """One completion, with what is needed to judge it."""

    group: Group
    completion: Completion
    options: Config

    @property
    def reply(self) -> str:
        """The text, after any tag that the chat template opened on the model's behalf."""
        text = self.completion.text
        return self.group.prefill + text if text.strip() else ""

    @property
    def tags(self) -> list[str]:
        """The four tags, in the order in which they should come."""
        names = (self.options.reasoning_tag, self.options.answer_tag)
        return [f"<{slash}{name}>" for name in names for slash in ("", "/")]

    @property
    def answer_block(self) -> str | None:
        """What stands in the answer tag. None if there is none, or several that differ."""
        blocks = set(answer_blocks(self.reply, self.options))
        return blocks.pop() if len(blocks) == 1 else None

    @cached_property
    def answer(self) -> str | None:
        text = self.reply
        if self.group.problem.task:  # Its prompt asked for tags of its own.
            text = response_of(text, self.options.reasoning_tag)
        return final_answer(text, self.options, truncated=self.completion.truncated)

    @cached_property
    def checked(self) -> str | GraderError | None:
        """The checker's result, or why it gave none. None if the row has no answer."""
        if (gold := self.group.problem.answer) is None:
            return None
        if self.answer is None:
            return "wrong"
        try:
            return compare(self.answer, gold, self.options.answer_tolerance)
        except GraderError as error:
            return error


Rule = Callable[[Attempt], float | None]


def accuracy(attempt: Attempt) -> float | None:
    """1 for the right final answer, else 0. A row with no answer is not judged."""
    return float(attempt.checked == "right") if isinstance(attempt.checked, str) else None


def exact_format(attempt: Attempt) -> float:
    """1 for exactly a reasoning block and then an answer block, neither blank."""
    pieces = _between(attempt.reply, attempt.tags)
    return float([bool(piece.strip()) for piece in pieces] == [False, True, False, True, False])


def reasoning_format(attempt: Attempt) -> float:
    """1 for one reasoning block at the start and any reply after it, neither blank."""
    pieces = _between(attempt.reply, attempt.tags[:2])
    return float([bool(piece.strip()) for piece in pieces] == [False, True, True])


def tag_count(attempt: Attempt) -> float:
    """A quarter for each of the four tags that appears exactly once."""
    return sum(attempt.reply.count(tag) == 1 for tag in attempt.tags) / 4


def finished(attempt: Attempt) -> float:
    """1 if the completion ended by itself, 0 if it was cut off."""
    return float(not attempt.completion.truncated)


def _between(text: str, tags: list[str]) -> list[str]:
    """The text around the tags, if each comes once and in order; else nothing."""
    pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text)
    return pieces[::2] if pieces[1::2] == tags else []


BUILT_IN: dict[str, Rule] = {
    "accuracy": accuracy,
    "format": exact_format,
    "reasoning_format": reasoning_format,
    "tag_count": tag_count,
    "finished": finished,
}
