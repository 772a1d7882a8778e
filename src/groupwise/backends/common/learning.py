"""The part of a learner's step that is the same in every framework."""

import json
import math
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from groupwise.algorithm.objective import Array, Tokens
from groupwise.backends.common.packing import shape_of_targets
from groupwise.backends.common.planner import LearningPlan, Planner
from groupwise.backends.protocols import Progress, no_progress
from groupwise.config import Config
from groupwise.types import Logprobs, Target, TargetGroup, Update

STATE_FILE = "learner.safetensors"

Measure = Callable[[Sequence[TargetGroup]], Logprobs]
"""Gives some model's log-probabilities of each target's tokens."""


class Scores(NamedTuple):
    """A model's verdict on some targets' tokens, each of shape [tokens]."""

    logprobs: Array
    entropies: Array | None = None
    reference: Array | None = None


class Totals(NamedTuple):
    """A step's loss and its parts, each a sum over tokens."""

    loss: float = 0.0
    policy: float = 0.0
    kl: float = 0.0
    clipped: float = 0.0


class Accumulated(NamedTuple):
    """What was measured while the gradients were set."""

    totals: Totals
    reference_seconds: float
    logprobs: Logprobs


class Versioned(Protocol):
    version: int


class Optimizer(Protocol):
    def clip(self) -> float:
        """Returns the gradient's norm before clipping."""

    def step(self, learning_rate: float) -> None: ...


@dataclass(frozen=True)
class Measures:
    policy: Measure
    reference: Measure
    reference_apart: bool
    """False where the pass that takes the gradient measures the reference on its way."""


class BaseLearner(ABC):
    """A `Learner`, given a framework's gradient, optimiser and files."""

    def __init__(
        self,
        policy: Versioned,
        optimizer: Optimizer,
        planner: Planner,
        measures: Measures,
        config: Config,
    ) -> None:
        self._versioned, self._stepping = policy, optimizer
        self._planner, self._measures, self._config = planner, measures, config

    @abstractmethod
    def _backward(
        self, groups: Sequence[TargetGroup], progress: Progress, plan: LearningPlan
    ) -> Accumulated:
        """Set the gradients to those of the groups' loss."""

    @abstractmethod
    def _zero_gradients(self) -> None: ...

    @abstractmethod
    def _save_tensors(self, folder: Path) -> None: ...

    @abstractmethod
    def _load_tensors(self, folder: Path) -> None: ...

    @property
    def version(self) -> int:
        return self._versioned.version

    def reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return self._measures.reference(groups)

    def step(
        self, groups: Sequence[TargetGroup], learning_rate: float, progress: Progress = no_progress
    ) -> Update:
        found = self.accumulate(groups, progress)
        return as_update(
            groups, found, self.advance(found.totals.loss, learning_rate), self._config
        )

    def advance(self, loss: float, learning_rate: float) -> float:
        """Step along the gradients, if they and the loss are finite. Returns their norm."""
        norm = self._stepping.clip()
        if math.isfinite(norm + loss):
            self._stepping.step(learning_rate)
        self._versioned.version += 1
        return norm

    def accumulate(
        self, groups: Sequence[TargetGroup], progress: Progress = no_progress
    ) -> Accumulated:
        """Set the gradients, and leave the weights as they are."""
        config, measures, seconds = self._config, self._measures, 0.0
        if not groups:
            self._zero_gradients()
            return Accumulated(Totals(), 0.0, {})
        if config.kl_in_loss and measures.reference_apart:
            started = time.perf_counter()
            groups = _noted(groups, "reference_logprobs", measures.reference)
            seconds = time.perf_counter() - started
        compared = any(t.old_logprobs or t.sampler_logprobs for g in groups for t in g.targets)
        if config.lora_dropout and (config.kl_in_loss or compared):
            groups = _noted(groups, "exact_logprobs", measures.policy)
        backward = partial(self._backward, groups, progress)
        found = self._planner.attempt(self._planner.learning, shape_of_targets(groups), backward)
        exact = not config.lora_dropout or groups[0].targets[0].exact_logprobs
        return Accumulated(
            found.totals, found.reference_seconds + seconds, found.logprobs if exact else {}
        )

    def save_state(self, folder: Path) -> None:
        self._save_tensors(folder)
        (folder / "learner.json").write_text(json.dumps({"version": self.version}))

    def load_state(self, folder: Path) -> None:
        self._load_tensors(folder)
        self._versioned.version = json.loads((folder / "learner.json").read_text())["version"]


def as_update(
    groups: Sequence[TargetGroup], found: Accumulated, norm: float, config: Config
) -> Update:
    totals = found.totals
    live = sum(weight != 0 for g in groups for target in g.targets for weight in target.weights)
    return Update(
        loss=totals.loss,
        policy_loss=totals.policy,
        kl=totals.kl / live if config.kl_in_loss and live else None,
        clipped=totals.clipped / max(1, live),
        grad_norm=norm,
        skipped=not math.isfinite(norm + totals.loss),
        reference_seconds=found.reference_seconds,
        logprobs=found.logprobs,
    )


def _noted(groups: Sequence[TargetGroup], field: str, measure: Measure) -> list[TargetGroup]:
    """The groups, with what `measure` finds in that field of each target."""
    found = measure(groups)

    def note(group: TargetGroup, target: Target) -> Target:
        change: dict[str, Any] = {field: found[group.prompt_ids, target.ids]}
        return replace(target, **change)

    return [replace(g, targets=tuple(note(g, target) for target in g.targets)) for g in groups]


def objective_inputs(
    targets: Sequence[Target],
    scores: Scores,
    options: Config,
    floats: Callable[[list[float]], Array],
    stop_gradient: Callable[[Array], Array],
) -> Tokens:
    """The targets laid end to end, beside their scores. `floats` makes a float32 array."""

    def joined(rows: Iterable[Sequence[float] | None]) -> Array:
        filled = (row or [0.0] * len(t.ids) for row, t in zip(rows, targets, strict=True))
        return floats([value for row in filled for value in row])

    logprobs, entropies, reference = scores
    if targets[0].exact_logprobs:  # Their values, with the gradient of the pass with dropout.
        logprobs = joined(t.exact_logprobs for t in targets) + (logprobs - stop_gradient(logprobs))
    if targets[0].reference_logprobs:
        reference = joined(target.reference_logprobs for target in targets)
    membership, served = None, all(target.sampler_logprobs for target in targets)
    if options.ratio_level != "token":
        owners = joined([number] * len(target.ids) for number, target in enumerate(targets))
        membership = owners == floats([*map(float, range(len(targets)))])[:, None]
    return Tokens(
        logprobs=logprobs,
        old_logprobs=joined(target.old_logprobs for target in targets),
        on_policy=joined([t.old_logprobs is None] * len(t.ids) for t in targets) > 0,
        reference_logprobs=reference,
        advantages=joined(target.advantages for target in targets),
        weights=joined(target.weights for target in targets),
        membership=membership,
        entropies=entropies,
        sampler_logprobs=joined(t.sampler_logprobs for t in targets) if served else None,
        importance_cap=options.importance_cap,
    )


def dropout_mask(
    name: str, inputs: int, rate: float, seed: int, version: int
) -> npt.NDArray[np.float32]:
    """What a step multiplies the inputs of the LoRA factor `name` by.

    A mask for each token would give a shared prompt other keys in every completion, and make the
    gradient depend on the micro-batches.
    """
    rng = np.random.default_rng((seed, version, zlib.crc32(name.encode())))
    return ((rng.random(inputs) >= rate) / (1 - rate)).astype(np.float32)
