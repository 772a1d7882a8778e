"""The `Sampler` of a model in this process: plans a batch, and has a framework write it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from groupwise.backends.common.packing import shape_of
from groupwise.backends.common.planner import Planner, SamplingPlan
from groupwise.backends.common.scheduling import TokenSequence, start_sequences
from groupwise.backends.protocols import Pending, Progress, no_progress
from groupwise.types import Completion, Request, Sampling


class Policy(Protocol):
    version: int

    def sampling(self) -> AbstractContextManager[None]:
        """Make the model ready to write for a while."""


class Generator(Protocol):
    def generate(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        """Append tokens to each group's sequences until all are finished."""


@dataclass(frozen=True)
class LocalSampler:
    policy: Policy
    generator: Generator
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
            sequences = start_sequences(requests, sampling)
            with self.policy.sampling():
                self.generator.generate(sequences, plan, progress)
            return [
                [sequence.completion(self.policy.version) for sequence in group]
                for group in sequences
            ]

        longest = max(request.max_tokens for request in requests)
        shape = shape_of([request.prompt_ids for request in requests], sampling.count, longest)
        choose = partial(self.planner.sampling, to_learn=sampling.to_learn)
        return self.planner.attempt(choose, shape, write)
