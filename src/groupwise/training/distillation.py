"""On-policy distillation: how much likelier a teacher finds each sampled token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from groupwise.algorithm.branches import completion_logprobs, parts_by_prompt
from groupwise.backends.protocols import Model
from groupwise.errors import UsageError
from groupwise.types import Group, Logprobs, ModelInput, TokenGroup

NEARLY_CERTAIN = math.log(0.99)
"""An end token this likely leaves the others at most 0.01 nats to add, so they are not scored."""


class _Place(NamedTuple):
    """A token's position in a batch."""

    group: int
    completion: int
    token: int


_Endings = Mapping[_Place, tuple[ModelInput, int]]
"""For each place where the policy ended a turn: all that it had read, and its end token."""


@dataclass(frozen=True)
class Distillation:
    """A teacher and its student, which may end a reply with different tokens.

    A chat teacher gives a base model's end token almost no probability, so token by token it would
    teach the student never to stop. Ending is therefore one event, whichever token marks it.
    """

    teacher: Model
    policy: Model
    weight: float
    teacher_ends: frozenset[int]
    policy_ends: frozenset[int]

    def log_ratios(self, groups: Sequence[Group]) -> list[list[list[float]]]:
        """Return log π_teacher - log π by group, completion and token: 0 where none trains."""
        if any(completion.masks for group in groups for completion in group.completions):
            raise UsageError(
                "A teacher cannot score replies that have a response_format. Leave one out."
            )
        endings = self._endings(groups)
        sampled = [[completion.logprobs for completion in group.completions] for group in groups]
        ours = _with_any_end(sampled, self.policy, self.policy_ends, endings)
        scored = completion_logprobs(self.teacher.logprobs, groups)
        theirs = _with_any_end(scored, self.teacher, self.teacher_ends | self.policy_ends, endings)
        return [
            [
                [
                    self._capped(token, a - b) if trains else 0.0
                    for token, trains, a, b in zip(c.ids, c.loss_mask, *logprobs, strict=True)
                ]
                for c, *logprobs in zip(group.completions, *both, strict=True)
            ]
            for group, *both in zip(groups, theirs, ours, strict=True)
        ]

    def _capped(self, token: int, log_ratio: float) -> float:
        """Never encourage an end token that is the teacher's alone: the policy would write on."""
        is_foreign = token in self.teacher_ends and token not in self.policy_ends
        return min(log_ratio, 0.0) if is_foreign else log_ratio

    def _endings(self, groups: Sequence[Group]) -> _Endings:
        endings = {}
        indices = [(n, i) for n, group in enumerate(groups) for i in range(len(group.completions))]
        for prompt, parts in parts_by_prompt(dict(enumerate(groups)), indices):
            for (number, index), start, end in parts:
                completion = groups[number].completions[index]
                for at, token in enumerate(completion.ids[start:end], start):
                    if token in self.policy_ends and completion.loss_mask[at]:
                        read = prompt.extended(completion.ids[start:at])
                        endings[_Place(number, index, at)] = read, token
        return endings


def _with_any_end(
    logprobs: Logprobs, model: Model, ends: frozenset[int], endings: _Endings
) -> list[list[list[float]]]:
    """Return `model`'s `logprobs`, with that of any of `ends` in place of each end token's."""
    pooled = [[list(tokens) for tokens in group] for group in logprobs]
    others = {
        place: TokenGroup(read, tuple((other,) for other in sorted(ends - {token})))
        for place, (read, token) in endings.items()
        if ends != {token} and pooled[place.group][place.completion][place.token] < NEARLY_CERTAIN
    }
    scored = model.logprobs(list(others.values())) if others else []
    for (number, index, at), alternatives in zip(others, scored, strict=True):
        tokens = pooled[number][index]
        tokens[at] = float(np.logaddexp.reduce([tokens[at], *chain(*alternatives)]))
    return pooled
