"""What a model that answers is asked, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from groupwise.backends.protocols import Progress, no_progress
from groupwise.errors import GraderError
from groupwise.types import Group, Problem


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    count: int = 1
    temperature: float = 0.0
    stream: int = 0
    """Calls with the same stream draw the same random numbers."""


class InferenceClient(Protocol):
    def usable(self, problems: Sequence[Problem]) -> list[Problem]:
        """Those that are not known to be too long. Any others are counted in a warning."""

    def answer(
        self, problems: Sequence[Problem], asking: SamplingParams, progress: Progress = no_progress
    ) -> list[Group | GraderError]:
        """For each problem, its completions or why there are none."""
