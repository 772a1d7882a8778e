"""The `Sampler` of a model in this process: plans a batch, and has a framework write it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from groupwise.backends.packing import shape_of
from groupwise.backends.planner import Planner, SamplingPlan
from groupwise.backends.scheduling import Draft, start_drafts
from groupwise.protocols import Pending, Progress, no_progress
from groupwise.records import Completion, Request, Sampling


class Policy(Protocol):
    version: int

    def sampling(self) -> AbstractContextManager[None]:
        """Make the model ready to write for a while."""


class Writer(Protocol):
    def write(
        self, drafts: Sequence[Sequence[Draft]], plan: SamplingPlan, progress: Progress
    ) -> None:
        """Append tokens to each group's drafts until all are finished."""


@dataclass(frozen=True)
class LocalSampler:
    policy: Policy
    writer: Writer
    planner: Planner

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        return partial(self.sample, requests, sampling)

    def close(self) -> None:
        """It holds nothing outside this process."""

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Progress = no_progress
    ) -> list[list[Completion]]:
        if not requests:
            return []

        def write(plan: SamplingPlan) -> list[list[Completion]]:
            drafts = start_drafts(requests, sampling)
            with self.policy.sampling():
                self.writer.write(drafts, plan, progress)
            return [[draft.completion(self.policy.version) for draft in group] for group in drafts]

        longest = max(request.max_tokens for request in requests)
        shape = shape_of([request.prompt_ids for request in requests], sampling.count, longest)
        choose = partial(self.planner.sampling, to_learn=sampling.to_learn)
        return self.planner.attempt(choose, shape, write)
