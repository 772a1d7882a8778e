"""What a task is, what it is shown, and what it says of a reply."""

import random
from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from groupwise.config import AnswerSpec
from groupwise.data.columns import fold
from groupwise.data.images.handover import with_paths
from groupwise.errors import GraderError, UsageError, describe_error
from groupwise.rewards.answers.equivalence import compare
from groupwise.rewards.answers.extraction import read_answer
from groupwise.types import Problem

if TYPE_CHECKING:
    from groupwise.sandbox import Outcome

T = TypeVar("T")


@dataclass(frozen=True)
class Component:
    """One part of a task's reward: its weight times a mark from `low` to `high`."""

    weight: float
    """What the mark is multiplied by."""
    merit: bool = False
    """Whether it measures being right. One that does outweighs all those that do not."""
    low: float = 0.0
    """The lowest mark."""
    high: float = 1.0
    """The highest mark."""
    question: str | None = None
    """What a judge is asked, if there is one. Its mark replaces the task's own."""
    needs_judge: bool = False
    """The task has no rule for it, so without a judge it is left out."""


@dataclass(frozen=True)
class Example:
    """A row of data."""

    problem: str
    """The text of the question."""
    answer: str | None
    """The gold answer, if the row has one."""
    columns: Mapping[str, Any]
    """The row's columns that have a value, by names in lower case with underscores."""
    blank: frozenset[str] = frozenset()
    """The names of the columns that are there but blank."""

    @classmethod
    def of(cls, problem: Problem) -> "Example":
        columns = {fold(k): v for k, v in problem.columns.items() if not _is_blank(v)}
        blank = frozenset(map(fold, problem.columns)) - columns.keys()
        columns = with_paths(columns) if problem.images else columns
        return cls(problem.asked or problem.messages[-1]["content"], problem.answer, columns, blank)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | float) and (value == "" or value != value))


@dataclass
class Case:
    """A reply to grade, and the means to grade it."""

    example: Example
    """The row that was answered."""
    response: str
    """The reply, without its reasoning and without any copy of the problem."""
    truncated: bool
    """Whether the reply was cut off at the length limit."""
    _options: AnswerSpec
    _run: Callable[[str, str], "Outcome"] | None
    auxiliary: str | None = None
    """The auxiliary model's reply to what `Task.consult` asked."""
    timed_out: bool = field(default=False, init=False)

    def final_answer(self, text: str | None = None) -> str | None:
        """The answer that the response gives, or some part of it."""
        text = self.response if text is None else text
        return read_answer(text, self.example.answer, self._options, truncated=self.truncated)

    def is_right(self, answer: str | None) -> bool:
        """Return whether `answer` equals the row's gold answer."""
        if answer is None or self.example.answer is None:
            return False
        result = compare(answer, self.example.answer, self._options.answer_tolerance)
        self.timed_out |= result == "timeout"
        return result == "right"

    def run(self, code: str, stdin: str = "") -> "Outcome":
        """Run a Python program in the sandbox."""
        if self._run is None:
            raise TypeError("a task that runs programs must set runs_code = True")
        return self._run(code, stdin)


@dataclass(frozen=True)
class Grade:
    """What a task says of one reply."""

    marks: Mapping[str, float]
    """The mark for each component. One that is left out is 0."""
    correct: bool | None
    """What accuracy counts. None where nothing is simply right or wrong."""
    answer: str | None = None
    """What the reply was read as saying, for the logs and for majority votes."""


class Task(ABC):
    """Subclass it in a file, and name it as a reward: path/to/file.py:ClassName."""

    name: ClassVar[str]
    """Its rows' `example_type`, and its reward's name."""
    instruction: ClassVar[str]
    """The system prompt, where neither the row nor the recipe has one."""
    components: ClassVar[Mapping[str, Component]]
    """The parts of its reward, by name."""
    runs_code: ClassVar[bool] = False
    """Whether `grade` may call `Case.run`."""
    consults: ClassVar[bool] = False
    """Whether it needs the auxiliary model."""

    def rows(self, example: Example, rng: random.Random) -> Iterator[dict[str, Any]]:
        """Yield the columns that `data prepare` adds to a plain row, once for each row to make."""
        yield {}

    def lacks(self, example: Example) -> str | None:
        """Return what a row is missing, such as "an answer", or None if it can be graded."""
        return "an answer" if example.answer is None else None

    def prompt(self, example: Example) -> str:
        """Return the user's message for a row."""
        return example.problem

    def demonstrate(self, example: Example) -> str | None:
        """A good reply, for a supervised warm-up, if one can be made from the row."""
        return None

    def consult(self, case: Case) -> str | None:
        """What to ask the auxiliary model before `grade`, if anything."""
        return None

    @abstractmethod
    def grade(self, case: Case) -> Grade:
        """Return the marks for one reply. It is called from several threads at once."""


def guarded(method: Callable[[Any], T], argument: Any) -> T:
    """Call a task's method, so that a fault in it ends the run as one in a reward function does."""
    try:
        return method(argument)
    except (GraderError, UsageError):
        raise
    except (Exception, SystemExit, CancelledError) as error:
        raise UsageError(f"{method.__qualname__} failed with {describe_error(error)}") from error
