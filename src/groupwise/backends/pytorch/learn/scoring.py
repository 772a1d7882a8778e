"""What the fast and the plain path both offer the learner."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

import torch
from torch import Tensor

from groupwise.backends.common.learning import Scores
from groupwise.backends.common.packing import shape_of_targets
from groupwise.backends.common.planner import LearningPlan, Planner
from groupwise.backends.pytorch.device import synchronize
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.types import Logprobs, Target, TargetGroup


@dataclass(frozen=True)
class Wanted:
    """What a scorer computes beside the policy's log-probabilities."""

    entropies: bool = False
    reference: bool = False


Consumer = Callable[[Sequence[Target], Scores], None]
"""Given some targets and their tokens' scores, calls `backward` on their loss."""


class Scorer(Protocol):
    @property
    def wanted(self) -> Wanted: ...

    def score(self, groups: Sequence[TargetGroup], plan: LearningPlan, consume: Consumer) -> float:
        """Hand every target to `consume`, in any order, and complete the gradients.

        Returns the seconds spent on the reference.
        """


class Notes:
    """Keeps log-probabilities as a scorer hands them over, on the device until they are read."""

    def __init__(self, groups: Sequence[TargetGroup]) -> None:
        self.groups = [replace(g, targets=tuple(map(replace, g.targets))) for g in groups]
        """Copies to give the scorer, so that a target's identity tells its prompt."""
        self._prompts = {id(t): group.prompt_ids for group in self.groups for t in group.targets}
        self._parts: list[tuple[Sequence[Target], Tensor]] = []

    def add(self, targets: Sequence[Target], logprobs: Tensor) -> None:
        self._parts.append((targets, logprobs.detach()))

    def read(self) -> Logprobs:
        found = {}
        for targets, logprobs in self._parts:
            values = iter(logprobs.tolist())
            for target in targets:
                found[self._prompts[id(target)], target.ids] = tuple(
                    islice(values, len(target.ids))
                )
        return found


def measure(scorer: Scorer, planner: Planner, groups: Sequence[TargetGroup]) -> Logprobs:
    """Each target's log-probabilities under the scorer's model as it now stands."""
    notes = Notes(groups)

    def keep(targets: Sequence[Target], scores: Scores) -> None:
        notes.add(targets, scores.logprobs)

    if groups:
        with torch.no_grad():
            shape = shape_of_targets(groups)
            planner.attempt(
                planner.learning, shape, lambda plan: scorer.score(notes.groups, plan, keep)
            )
    return notes.read()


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
