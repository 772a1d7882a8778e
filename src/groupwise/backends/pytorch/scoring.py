"""What the fast and the plain path both offer the learner."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from torch import Tensor

from groupwise.backends.planner import LearningPlan
from groupwise.backends.pytorch.device import synchronize
from groupwise.backends.pytorch.policy import Policy
from groupwise.records import Target, TargetGroup

Consumer = Callable[[Sequence[Target], Tensor, Tensor | None], None]
"""Given some targets and their tokens' log-probabilities under the policy and the reference,
calls `backward` on their loss."""


class Scorer(Protocol):
    def score(self, groups: Sequence[TargetGroup], plan: LearningPlan, consume: Consumer) -> float:
        """Hand every target to `consume`, in any order, and complete the gradients.

        Returns the seconds spent on the reference.
        """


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
