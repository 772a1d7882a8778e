"""What the fast and the plain path both offer the learner."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from groupwise.backends.packing import shape_of
from groupwise.backends.planner import LearningPlan, Planner
from groupwise.backends.pytorch.device import synchronize
from groupwise.backends.pytorch.policy import Policy
from groupwise.records import Shape, Target, TargetGroup


class Scores(NamedTuple):
    """Each of shape [tokens]."""

    logprobs: Tensor
    entropies: Tensor | None = None
    reference: Tensor | None = None


@dataclass(frozen=True)
class Wanted:
    """What a scorer computes beside the policy's log-probabilities."""

    entropies: bool = False
    reference: bool = False


Consumer = Callable[[Sequence[Target], Scores], None]
"""Given some targets and their tokens' scores, calls `backward` on their loss."""


class Scorer(Protocol):
    def score(self, groups: Sequence[TargetGroup], plan: LearningPlan, consume: Consumer) -> float:
        """Hand every target to `consume`, in any order, and complete the gradients.

        Returns the seconds spent on the reference.
        """


def shape_of_targets(groups: Sequence[TargetGroup]) -> Shape:
    size = max(len(group.targets) for group in groups)
    longest = max(len(target.ids) for group in groups for target in group.targets)
    return shape_of([group.prompt_ids for group in groups], size, longest)


def measure(
    scorer: Scorer, planner: Planner, groups: Sequence[TargetGroup]
) -> list[list[tuple[float, ...]]]:
    """Each target's log-probabilities under the scorer's model as it now stands."""
    # Copies, so that each target can be told by its identity when it comes back.
    groups = [replace(group, targets=tuple(map(replace, group.targets))) for group in groups]
    found: dict[int, tuple[float, ...]] = {}

    def keep(targets: Sequence[Target], scores: Scores) -> None:
        values = iter(scores.logprobs.tolist())
        found.update((id(target), tuple(next(values) for _ in target.ids)) for target in targets)

    if groups:
        with torch.no_grad():
            shape = shape_of_targets(groups)
            planner.attempt(planner.learning, shape, lambda plan: scorer.score(groups, plan, keep))
    return [[found[id(target)] for target in group.targets] for group in groups]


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
