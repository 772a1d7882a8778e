"""A line of metrics.jsonl, as it is built up in a step. docs/run-folder.md defines each field."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, TypedDict

from groupwise.algorithm.advantages import mean
from groupwise.rewards.metrics import RewardMetrics, own_tokens
from groupwise.types import Backward, Group, SampleGroup


class PenaltyMetrics(TypedDict, total=False):
    overlong_penalty: float | None
    kl: float | None
    teacher_kl: float | None


class ServerMetrics(TypedDict, total=False):
    mismatch: float | None
    mismatch_max: float | None
    staleness: int


class BatchMetrics(RewardMetrics, PenaltyMetrics, ServerMetrics):
    """The metrics of all that was sampled, dropped groups included. A reused batch repeats them."""

    truncated: float
    completion_tokens: int
    completion_length: float
    entropy: float


class Timer:
    """A step's seconds so far, in all and by phase."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self._started = time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started = self.total
        yield
        self.seconds[name] += self.total - started

    @property
    def total(self) -> float:
        return time.perf_counter() - self._started


def batch_metrics(
    groups: Sequence[Group], rewards: RewardMetrics, penalties: PenaltyMetrics
) -> BatchMetrics:
    completions = [completion for group in groups for completion in group.completions]
    logprobs = [value for c in completions for value in compress(c.logprobs, c.loss_mask)]
    tokens = sum(map(own_tokens, completions))
    return {
        **rewards,
        **penalties,
        **ServerMetrics(),  # The first update fills these in.
        "truncated": statistics.fmean(completion.truncated for completion in completions),
        "completion_tokens": tokens,
        "completion_length": tokens / len(completions),
        # The mean surprise of sampled tokens estimates the entropy, at no cost.
        "entropy": -math.fsum(logprobs) / max(1, len(logprobs)),
    }


def server_metrics(
    groups: Sequence[Group], samples: Sequence[SampleGroup], backward: Backward, step: int
) -> ServerMetrics:
    """Return how far a server's completions are from the policy that learns from them."""
    served = (c for g in groups for c in g.completions if c.sampler_logprobs)
    versions = [c.policy_version for c in served if c.policy_version is not None]
    if not versions:
        return {}
    gaps = [
        abs(ours - theirs)
        for group, logprobs in zip(samples, backward.logprobs or (), strict=False)
        for sample, learned in zip(group.samples, logprobs, strict=True)
        for ours, theirs, weight in zip(
            learned, sample.sampler_logprobs or (), sample.policy_weights, strict=False
        )
        if weight
    ]
    largest, staleness = max(gaps, default=None), step - min(versions)
    return {"mismatch": mean(gaps), "mismatch_max": largest, "staleness": staleness}


def with_costs(metrics: Mapping[str, Any], timer: Timer, peak_memory: int) -> dict[str, Any]:
    """Return an update's metrics with the time and the memory that its whole step took."""
    total, seconds = timer.total, timer.seconds
    reference = metrics.get("reference_seconds", 0.0) + seconds["reference"]
    return {
        **metrics,
        "sample_seconds": seconds["sample"],
        "score_seconds": seconds["score"],
        "reference_seconds": reference,
        "update_seconds": total - seconds["sample"] - seconds["score"] - reference,
        "step_seconds": total,
        "tokens_per_second": metrics["completion_tokens"] / total,
        "peak_memory": peak_memory,
    }
