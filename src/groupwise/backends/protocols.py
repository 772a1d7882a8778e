"""All that the loop knows of a back end. Token ids cross this seam, never text or tensors."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from groupwise.types import (
    Completion,
    Logprobs,
    Message,
    Request,
    Sampling,
    Shape,
    TargetGroup,
    Update,
)

Progress = Callable[[int, float], None]
"""Told the tokens processed so far and the fraction of the work done."""


def no_progress(tokens: int, fraction: float) -> None:
    """The `Progress` of a caller who is not watching."""


Pending = Callable[[Progress], list[list[Completion]]]
"""Waits for completions that have been asked for."""


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Progress = no_progress
    ) -> list[list[Completion]]:
        """`sampling.count` completions from the current policy for each request, in order."""

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        """The same, to be collected later. Only a server works on them in the meantime."""

    def close(self) -> None:
        """Give back whatever it holds outside this process."""


class Learner(Protocol):
    @property
    def version(self) -> int:
        """The number of steps taken."""

    def step(
        self, groups: Sequence[TargetGroup], learning_rate: float, progress: Progress = no_progress
    ) -> Update:
        """Make one optimiser step on the weighted sum of the tokens' losses.

        If `progress` raises, the learner is as it was before the call.
        """

    def reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        """The reference's log-probability of each target's tokens."""

    def save_state(self, folder: Path) -> None:
        """Write all that `load_state` needs to continue exactly."""

    def load_state(self, folder: Path) -> None:
        """Damaged files raise `OSError`, `ValueError` or `KeyError`."""

    def save_result(self, folder: Path) -> None:
        """Write the adapter in PEFT's format or, if there is none, the model in transformers'."""


class Backend(Protocol):
    """A loaded model, and the sampler and learner that share it."""

    @property
    def sampler(self) -> Sampler: ...

    @property
    def learner(self) -> Learner: ...

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every end-of-sequence id that the model's configuration names."""

    @property
    def dtype(self) -> str:
        """What its matrix products are computed in, which the run records."""

    def logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        """The policy's log-probability of each target's tokens, after temperature."""

    def describe(self) -> str:
        """The device, number type and path in use, in a line."""

    def plan(self, training: Shape, evaluation: Shape | None = None) -> str:
        """Say how such steps will fit in memory, or raise `UsageError` if they cannot."""

    def peak_memory(self) -> int:
        """The most bytes held so far on the device."""


class Classifier(Protocol):
    """A sequence classifier that serves as a reward."""

    def __call__(self, conversations: Sequence[Sequence[Message]]) -> list[float]:
        """A score for each conversation, which ends with the reply to judge."""
