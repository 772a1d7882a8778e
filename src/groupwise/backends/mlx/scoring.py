"""A group's log-probabilities, from one pass over its prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from groupwise.backends.common.learning import Scores
from groupwise.backends.common.packing import batches
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.mlx.caches import Continuation, Pair
from groupwise.backends.mlx.head import score_tokens
from groupwise.backends.mlx.policy import Policy, StandIn, Weights
from groupwise.types import Logprobs, Target, TargetGroup, TokenIds

MOST_PADDING = 0.25
"""MLX's positions go by row, so completions are padded: each by at most this share of its row."""
FEW_TOKENS = 16
"""This much padding costs less than one more pass over the weights."""


def prompt_pairs(policy: Policy, prompt_ids: TokenIds) -> list[Pair]:
    """Each block's keys and values for all but the last token, which goes with the completions.

    MLX is lazy, so nothing is computed beyond them.
    """
    caches = [Continuation() for _ in policy.blocks]
    if prompt_ids[:-1]:
        policy.hidden(mx.array([prompt_ids[:-1]]), caches)
    return [cache.own for cache in caches]


def micro_batches(group: TargetGroup, plan: LearningPlan) -> list[list[Target]]:
    """From the longest completion to the shortest."""
    targets = sorted(group.targets, key=lambda target: -len(target.ids))
    return list(batches(targets, lambda target: len(target.ids), plan.micro_batch_tokens))


@dataclass(frozen=True)
class Scorer:
    policy: Policy
    temperature: float

    def scores(
        self,
        prompt_ids: TokenIds,
        prompt: Sequence[Pair],
        targets: Sequence[Target],
        plan: LearningPlan,
        *,
        entropies: bool = False,
    ) -> Scores:
        """For one of `micro_batches`, given the prompt's keys and values."""
        parts: list[mx.array] = []
        for rows in _alike(targets):
            longest = len(rows[0].ids)
            ids = [prompt_ids[-1:] + t.ids[:-1] + (0,) * (longest - len(t.ids)) for t in rows]
            hidden = self.policy.hidden(mx.array(ids), [Continuation(pair) for pair in prompt])
            parts += [hidden[row, : len(target.ids)] for row, target in enumerate(rows)]
        sampled = mx.array([token for target in targets for token in target.ids])
        hidden = mx.concatenate(parts)
        return score_tokens(self.policy, hidden, sampled, self.temperature, plan, entropies)

    def measure(self, groups: Sequence[TargetGroup], plan: LearningPlan) -> Logprobs:
        found: dict[tuple[TokenIds, TokenIds], tuple[float, ...]] = {}
        with self.policy.sampling():
            for group in groups:
                prompt = prompt_pairs(self.policy, group.prompt_ids)
                for targets in micro_batches(group, plan):
                    logprobs = self.scores(group.prompt_ids, prompt, targets, plan).logprobs
                    found |= by_target(group.prompt_ids, targets, logprobs)
        return found


def by_target(prompt_ids: TokenIds, targets: Sequence[Target], logprobs: mx.array) -> Logprobs:
    values = iter(np.array(logprobs).tolist())
    return {(prompt_ids, t.ids): tuple(islice(values, len(t.ids))) for t in targets}


def _alike(targets: Sequence[Target]) -> Iterator[list[Target]]:
    """Runs of the sorted targets that are close enough in length to share a pass."""
    rows = [targets[0]]
    for target in targets[1:]:
        longest = len(rows[0].ids)
        if longest - len(target.ids) > max(FEW_TOKENS, MOST_PADDING * longest):
            yield rows
            rows = []
        rows.append(target)
    yield rows


@contextmanager
def checkpointing(policy: Policy) -> Iterator[None]:
    """Have each block that a gradient passes through compute its activations again."""
    blocks = list(policy.blocks)
    try:
        for index in range(policy.frozen_blocks, len(blocks)):
            policy.blocks[index] = _Checkpointed(blocks[index], policy, policy.in_block[index])
        yield
    finally:
        policy.blocks[:] = blocks


class _Checkpointed(StandIn):
    def __init__(self, block: Any, policy: Policy, names: Sequence[str]) -> None:
        super().__init__(block)
        self._policy, self._names = policy, names

    def __call__(self, hidden: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        cache = next(x for x in (*args, *kwargs.values()) if isinstance(x, Continuation))

        # A gradient reaches only what is an argument, and comes only from what is returned.
        def run(hidden: mx.array, weights: Weights, past: Pair) -> tuple[mx.array, Pair]:
            cache.past = past
            with self._policy.holding(weights):
                return self.module(hidden, *args, **kwargs), cache.own

        hidden, cache.own = mx.checkpoint(run)(
            hidden, self._policy.weights(self._names), cache.past
        )
        return hidden
