"""The `Scorer`, through which the learner uses the fast path and the plain path alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from groupwise.backends.common.learner import Outputs, logprobs_by_group
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.device import synchronize
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.types import Index, Logprobs, TokenGroup


@dataclass(frozen=True)
class ExtraOutputs:
    """What a scorer is to compute, besides the policy's log-probabilities."""

    entropies: bool = False
    reference: bool = False


Consumer = Callable[[Sequence[Index], Outputs], None]
"""Takes a micro-batch's completion indices and outputs. A learner's calls `backward`."""


class Scorer(Protocol):
    @property
    def wanted(self) -> ExtraOutputs: ...

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan, consume: Consumer) -> float:
        """Hand every completion to `consume`, in any order, and complete the gradients.

        Returns the seconds spent on the reference.
        """


@torch.no_grad()
def logprobs_of(scorer: Scorer, groups: Sequence[TokenGroup], plan: LearningPlan) -> Logprobs:
    """Return the completions' log-probabilities, with no gradient."""
    parts: list[tuple[Sequence[Index], Tensor]] = []  # On the device until all are there.
    scorer.score(groups, plan, lambda indices, outputs: parts.append((indices, outputs.logprobs)))
    return logprobs_by_group(groups, parts)


class ReferenceClock:
    """Switches the policy to its reference, and adds up the time spent there."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        synchronize(self._policy.device)
        start = time.perf_counter()
        with self._policy.as_reference():
            yield
        synchronize(self._policy.device)
        self.seconds += time.perf_counter() - start
