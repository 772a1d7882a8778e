"""A back end on every rank, as one: rank 0 deals out whole groups, and gathers the results.

No rank is ever left without work, so all of them take part in the same collectives. One that has no
group of its own gets a spare of one token, whose results count for nothing.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from groupwise.backends.common.learning import Accumulated, Totals, as_update
from groupwise.backends.protocols import Pending, Progress, no_progress
from groupwise.backends.pytorch.fsdp.backend import ShardedBackend
from groupwise.backends.pytorch.learn.data_parallel import ReplicatedBackend
from groupwise.config import Config
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.leader import Leader
from groupwise.system.placement import deal
from groupwise.system.signals import signals_held
from groupwise.types import (
    Completion,
    Logprobs,
    Request,
    Sampling,
    Shape,
    Target,
    TargetGroup,
    Update,
)

log = logging.getLogger(__name__)

R = TypeVar("R")


class DataParallelBackend:
    """It is its own sampler and learner. Only on rank 0 are they called."""

    def __init__(self, config: Config, workers: WorkerGroup) -> None:
        self._config, self._workers = config, workers
        self._sharded = config.sharding == "fsdp"
        self._own = (ShardedBackend if self._sharded else ReplicatedBackend)(config, training=True)
        self._learner = cast(Any, self._own.learner)  # Each kind has methods of its own.
        for each in (self._own, self._own.sampler, self._learner):
            workers.introduce(each)
        self.context_length, self.stop_ids = self._own.context_length, self._own.stop_ids
        self.dtype = self._own.dtype
        if (idle := workers.place.size - config.groups_per_step) > 0:
            log.warning("A step has no group for %d of the ranks. Raise prompts_per_step.", idle)
        if isinstance(workers, Leader) and not self._sharded:
            workers.call(self._learner.follow_leader)  # A model that was passed in may be random.

    @property
    def _leader(self) -> Leader:
        assert isinstance(self._workers, Leader)
        return self._workers

    @property
    def sampler(self) -> "DataParallelBackend":
        return self

    @property
    def learner(self) -> "DataParallelBackend":
        return self

    def describe(self) -> str:
        how = "sharded with FSDP2" if self._sharded else "data parallel"
        return f"{self._own.describe()}; {self._workers.place.size} ranks, {how}"

    def plan(self, training: Shape, evaluation: Shape | None = None) -> str:
        def share(shape: Shape) -> Shape:
            return replace(shape, prompts=math.ceil(shape.prompts / self._workers.place.size))

        shapes = share(training), evaluation and share(evaluation)
        return "on each rank, " + self._everywhere(self._own.plan, *shapes)[0]

    def peak_memory(self) -> int:
        return max(self._everywhere(self._own.peak_memory))

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        return partial(self.sample, requests, sampling)

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Progress = no_progress
    ) -> list[list[Completion]]:
        # Groups are dealt again for learning, so what a rank kept would seldom be of use to it.
        return self._leader.map(
            self._own.sampler.sample,
            requests,
            [len(each.prompt_ids) + sampling.count * each.max_tokens for each in requests],
            replace(sampling, to_learn=False),
            spare=Request((0,), 1, (0,)),
            progress=progress,
        )

    def close(self) -> None:
        """The ranks are let go by whoever joined them."""

    @property
    def version(self) -> int:
        return self._own.policy.version

    def logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return _joined(self._leader.call(self._own.logprobs, self._dealt(groups)))

    def reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return _joined(self._leader.call(self._learner.reference_logprobs, self._dealt(groups)))

    def step(
        self, groups: Sequence[TargetGroup], learning_rate: float, progress: Progress = no_progress
    ) -> Update:
        # In two calls, so that no weight changes anywhere unless every rank has its gradient.
        parts = self._leader.call(self._learner.accumulate, self._dealt(groups), progress)
        totals, seconds, logprobs = zip(*parts, strict=True)
        whole = Totals(*map(sum, zip(*totals, strict=True)))
        norm = self._everywhere(self._learner.advance, whole.loss, learning_rate)[0]
        found = Accumulated(whole, max(seconds), _joined(logprobs))
        return as_update(groups, found, norm, self._config)

    def save_state(self, folder: Path) -> None:
        self._with_files(self._learner.save_state, folder)

    def save_result(self, folder: Path) -> None:
        self._with_files(self._learner.save_result, folder)

    def load_state(self, folder: Path) -> None:
        self._with_files(self._learner.load_state, folder)
        if not self._sharded:
            self._everywhere(self._learner.follow_leader)

    def _with_files(self, work: Callable[[Path], None], folder: Path) -> None:
        """Where rank 0 has the whole model, no other needs the run's folder."""
        if self._sharded:
            with signals_held():
                self._everywhere(work, folder.absolute())
        else:
            work(folder)

    def _everywhere(self, work: Callable[..., R], *arguments: object) -> list[R]:
        return self._leader.call(work, [arguments] * self._workers.place.size)

    def _dealt(self, groups: Sequence[TargetGroup]) -> list[tuple[list[TargetGroup]]]:
        costs = [len(g.prompt_ids) + sum(len(t.ids) for t in g.targets) for g in groups]
        spare = [_spare(like) for like in groups[:1]]
        shares = deal(costs, self._workers.place.size)
        return [([groups[index] for index in share] or spare,) for share in shares]


def _spare(like: TargetGroup) -> TargetGroup:
    """With no weight, but calling for the same passes as a real group."""
    real = like.targets[0]
    old, served = (each and each[:1] for each in (real.old_logprobs, real.sampler_logprobs))
    return TargetGroup((0,), (Target((0,), (0.0,), (0.0,), old, sampler_logprobs=served),))


def _joined(parts: Sequence[Logprobs]) -> Logprobs:
    return {key: values for part in parts for key, values in part.items()}
