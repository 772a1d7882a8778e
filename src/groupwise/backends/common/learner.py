"""The part of a learner's step that is the same in every framework."""

import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
from safetensors import safe_open

from groupwise.algorithm.objective import Array, Tokens
from groupwise.backends.common.model import LocalModel
from groupwise.backends.common.names import upgraded
from groupwise.backends.common.packing import shape_of_groups
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.common.tensor_files import plain_errors
from groupwise.backends.protocols import Model
from groupwise.config import LearnerSpec
from groupwise.types import (
    FORCED,
    Backward,
    Index,
    Logprobs,
    LossSums,
    Masks,
    Progress,
    Sample,
    SampleGroup,
    TokenGroup,
    no_progress,
)

STATE_FILE = "learner.safetensors"

MicroBatches = Iterable[tuple[Sequence[Index], Array]]
"""For each micro-batch, its completions' indices and their log-probabilities [tokens]."""


class Outputs(NamedTuple):
    """What a pass computes for a micro-batch's tokens, each of shape [tokens]."""

    logprobs: Array
    entropies: Array | None = None
    reference: Array | None = None


def logprobs_by_group(groups: Sequence[TokenGroup], micro_batches: MicroBatches) -> Logprobs:
    """Return the micro-batches' log-probabilities, arranged as the completions in `groups` are."""
    by_group: list[list[tuple[float, ...]]] = [[()] * len(group.completions) for group in groups]
    for indices, logprobs in micro_batches:
        values = iter(logprobs.tolist())
        for number, index in indices:
            by_group[number][index] = tuple(islice(values, len(groups[number].completions[index])))
    return by_group


@dataclass(frozen=True)
class StepInputs:
    """A step's samples, and the log-probabilities that were computed in separate passes."""

    samples: Sequence[SampleGroup]
    groups: Sequence[TokenGroup]
    step: int
    reference: Logprobs | None
    without_dropout: Logprobs | None
    """The policy's log-probabilities, if a ratio or the KL needs them and LoRA has dropout."""

    @property
    def is_supervised(self) -> bool:
        return self.samples[0].is_supervised

    @property
    def token_count(self) -> int:
        return sum(len(ids) for group in self.groups for ids in group.completions)

    @property
    def weighted_groups(self) -> list[TokenGroup]:
        """`groups`, in which a token that has no weight counts as forced, and so needs no head."""

        def masks(sample: Sample) -> Masks:
            terms = sample.policy_weights, sample.kl_weights, sample.cross_entropy_weights
            weighted = list(map(any, zip(*terms, strict=True)))
            if all(weighted) or not any(weighted):
                return sample.masks
            pairs = zip(sample.masks or repeat(None), weighted, strict=False)
            return tuple(mask if has_weight else FORCED for mask, has_weight in pairs)

        by_group = (tuple(map(masks, group.samples)) for group in self.samples)
        return [
            group._replace(masks=masks) if any(masks) else group
            for group, masks in zip(self.groups, by_group, strict=True)
        ]

    def tokens(
        self,
        indices: Sequence[Index],
        outputs: Outputs,
        options: LearnerSpec,
        floats: Callable[[list[float]], Array],
        stop_gradient: Callable[[Array], Array],
    ) -> Tokens:
        """Return the loss's inputs for the micro-batch of the completions at `indices`.

        `floats` makes a float32 array in the learner's framework.
        """
        samples = [self.samples[number].samples[index] for number, index in indices]

        def joined(rows: Iterable[Sequence[float] | None]) -> Array:
            filled = (row or [0.0] * len(s.ids) for row, s in zip(rows, samples, strict=True))
            return floats([value for row in filled for value in row])

        logprobs, entropies, reference = outputs
        if self.without_dropout:  # Take these values, with the dropout pass's gradient.
            values = joined(self.without_dropout[number][index] for number, index in indices)
            logprobs = values + (logprobs - stop_gradient(logprobs))
        if self.reference:
            reference = joined(self.reference[number][index] for number, index in indices)
        membership, served = None, all(sample.sampler_logprobs for sample in samples)
        if options.ratio_level != "token":
            owners = joined([number] * len(sample.ids) for number, sample in enumerate(samples))
            membership = owners == floats([*map(float, range(len(samples)))])[:, None]
        return Tokens(
            logprobs=logprobs,
            old_logprobs=joined(sample.old_logprobs for sample in samples),
            on_policy=joined([s.old_logprobs is None] * len(s.ids) for s in samples) > 0,
            reference_logprobs=reference,
            advantages=joined(sample.advantages for sample in samples),
            policy_weights=joined(sample.policy_weights for sample in samples),
            kl_weights=joined(sample.kl_weights for sample in samples),
            cross_entropy_weights=joined(sample.cross_entropy_weights for sample in samples),
            membership=membership,
            entropies=entropies,
            sampler_logprobs=joined(s.sampler_logprobs for s in samples) if served else None,
            importance_cap=options.importance_cap,
        )


class SavedState(Mapping[str, npt.NDArray[np.float32]]):
    """A checkpoint's tensors, by the names that the `trained` weights have now.

    Each is read when it is asked for, since all of them would be a second optimiser in memory.
    """

    def __init__(self, folder: Path, trained: Iterable[str]) -> None:
        with plain_errors():  # Through PyTorch, since NumPy has no bfloat16.
            self._file = safe_open(folder / STATE_FILE, "pt", backend="pread")
        self._keys = upgraded({key: key for key in self._file.keys()}, trained)  # noqa: SIM118

    def __getitem__(self, name: str) -> npt.NDArray[np.float32]:
        with plain_errors():
            return np.asarray(self._file.get_tensor(self._keys[name]).float())

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Optimizer(Protocol):
    def zero(self) -> None: ...

    def clip(self) -> float:
        """Clip the gradient, and return its norm before clipping."""

    def step(self, learning_rate: float) -> None: ...


class BaseLearner(ABC):
    """The order of a step. A framework's subclass adds the gradient, the optimiser and files."""

    optimizer: Optimizer

    def __init__(self, model: LocalModel, reference: Model | None, options: LearnerSpec) -> None:
        """`reference` is None if there is none, or if `_backward` computes its outputs itself."""
        self._model, self._reference, self._options = model, reference, options

    @abstractmethod
    def _backward(self, inputs: StepInputs, progress: Progress, plan: LearningPlan) -> Backward:
        """Set the gradients to those of the samples' loss."""

    def forward_backward(
        self, groups: Sequence[SampleGroup], step: int = 0, progress: Progress = no_progress
    ) -> Backward:
        options, planner = self._options, self._model.planner
        self._model.sampler.release()  # The plan needs the memory that the KV cache holds.
        if not groups:
            self.optimizer.zero()
            return Backward(LossSums(), 0.0, [])
        tokens = [group.tokens for group in groups]
        reference, without_dropout, seconds = None, None, 0.0
        has_kl = options.kl_in_loss and not groups[0].is_supervised
        if has_kl and self._reference:
            started = time.perf_counter()
            reference = self._reference.logprobs(tokens)
            seconds = time.perf_counter() - started
        has_ratio = any(s.old_logprobs or s.sampler_logprobs for g in groups for s in g.samples)
        if options.lora_dropout and (has_kl or has_ratio):
            without_dropout = self._model.logprobs(tokens)

        backward = partial(
            self._backward, StepInputs(groups, tokens, step, reference, without_dropout), progress
        )
        result = planner.attempt(planner.learning, shape_of_groups(tokens), backward)
        is_of_use = without_dropout or not options.lora_dropout or groups[0].is_supervised
        logprobs = result.logprobs if is_of_use else None
        return Backward(result.sums, result.reference_seconds + seconds, logprobs)

    def optimizer_step(self, loss: float, learning_rate: float) -> float:
        norm = self.optimizer.clip()
        if math.isfinite(norm + loss):
            self._model.planner.watch(self._update_bytes())
            self.optimizer.step(learning_rate)
        return norm

    def _update_bytes(self) -> int:
        """Return the most that the optimiser's next step allocates."""
        return self._model.planner.memory_model.unallocated


def dropout_masks(
    trained: Mapping[str, Array], options: LearnerSpec, step: int
) -> dict[str, npt.NDArray[np.float32]]:
    """Return each LoRA layer's dropout mask [inputs] for a step, by its `lora_A` weight's name.

    All tokens share the mask. With one for each token, a shared prompt would have different keys in
    every completion, and the gradient would depend on the micro-batches.
    """
    rate, masks = options.lora_dropout, {}
    for name, down in trained.items():
        if rate and ".lora_A." in name:
            rng = np.random.default_rng((options.seed, step, zlib.crc32(name.encode())))
            masks[name] = ((rng.random(down.shape[1]) >= rate) / (1 - rate)).astype(np.float32)
    return masks
