"""A model in this process, and the `Sampler` and the reference that are views of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from groupwise.backends.common.packing import shape_of, shape_of_groups
from groupwise.backends.common.planner import LearningPlan, Planner, SamplingPlan
from groupwise.backends.common.scheduling import TokenSequence, start_sequences
from groupwise.backends.protocols import Pending
from groupwise.config import Config
from groupwise.types import Completion, Logprobs, ModelInfo, Progress, Request, Sampling, TokenGroup


def keeps_reference(training: Config | None) -> bool:
    """Whether a model has to keep the starting values of what trains, as its own reference."""
    return bool(training and training.uses_reference and training.reference_model is None)


class Generator(Protocol):
    def generate(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        """Append tokens to each group's sequences until all are finished."""


class LocalModel(ABC):
    """A framework's own is made from a `ModelSpec` and, if it is to train, the run's `Config`."""

    info: ModelInfo
    planner: Planner
    generator: Generator

    @abstractmethod
    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan) -> Logprobs:
        """The log-probabilities, within that plan's memory and with no gradient."""

    @abstractmethod
    def sampling(self) -> AbstractContextManager[None]:
        """Make the model ready to generate for a while."""

    @abstractmethod
    def starting_weights(self) -> AbstractContextManager[None]:
        """Run the model for a while as training found it."""

    def logprobs(self, groups: Sequence[TokenGroup]) -> Logprobs:
        if not groups:
            return []
        work = partial(self.score, groups)
        return self.planner.attempt(self.planner.learning, shape_of_groups(groups), work)


@dataclass(frozen=True)
class StartingWeights:
    """The default reference. It shares the policy's frozen weights."""

    model: LocalModel

    def logprobs(self, groups: Sequence[TokenGroup]) -> Logprobs:
        with self.model.starting_weights():
            return self.model.logprobs(groups)


@dataclass(frozen=True)
class LocalSampler:
    model: LocalModel

    def start(self, requests: Sequence[Request], sampling: Sampling) -> Pending:
        return partial(self._sample, requests, sampling)

    def close(self) -> None:
        """It holds nothing outside this process."""

    def _sample(
        self, requests: Sequence[Request], sampling: Sampling, progress: Progress
    ) -> list[list[Completion]]:
        model, planner = self.model, self.model.planner
        if not requests:
            return []

        def generate(plan: SamplingPlan) -> list[list[Completion]]:
            sequences = start_sequences(requests, sampling)
            with model.sampling():
                model.generator.generate(sequences, plan, progress)
            return [[each.completion() for each in group] for group in sequences]

        longest = max(request.max_tokens for request in requests)
        shape = shape_of([request.prompt_ids for request in requests], sampling.count, longest)
        shape = replace(shape, pauses=sampling.on_turn is not None)
        choose = partial(planner.sampling, to_learn=sampling.to_learn)
        return planner.attempt(choose, shape, generate)
