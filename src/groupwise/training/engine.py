"""The engine owns what training changes: the learner's weights, and the `TrainState`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from groupwise.backends.common.model_config import complete_model
from groupwise.backends.common.processor_files import save_processor
from groupwise.runs.generation_config import write_generation_config
from groupwise.training.parts import Parts
from groupwise.training.stage import Batch, Stage, Update
from groupwise.training.state import TrainState
from groupwise.types import Progress


class Engine:
    """The loop, `groupwise check` and `Trainer` all train through it."""

    def __init__(self, parts: Parts, state: TrainState | None = None) -> None:
        """`state` is that of the checkpoint which the learner has loaded, if it has loaded one."""
        self._parts, self._learner = parts, parts.backend.learner
        self._state = state or TrainState()
        self._is_consistent = True

    @property
    def state(self) -> TrainState:
        return self._state

    @property
    def is_consistent(self) -> bool:
        """False if an error has left the weights ahead of `state`: a checkpoint would be wrong."""
        return self._is_consistent

    def enter(self, stage: Stage) -> None:
        """Start a later stage with a fresh optimiser, and the model so far as its KL reference.

        This does nothing in the first stage, or in a stage that a checkpoint has already begun.
        """
        if 0 < self._state.step == stage.steps.start:
            self._learner.restart()

    def update(self, batch: Batch, learning_rate: float, progress: Progress) -> Mapping[str, Any]:
        """Make one optimiser step, and return its metrics. If `progress` raises, none is made."""
        backward = self._learner.forward_backward(batch.samples, self._state.step, progress)
        self._is_consistent = False
        grad_norm = self._learner.optimizer_step(backward.sums.loss, learning_rate)
        metrics, self._state = batch.after(Update(backward, grad_norm, learning_rate), self._state)
        self._is_consistent = True
        return metrics

    def record_scores(self, scores: Mapping[int, float | None]) -> None:
        """Note held-out scores by step, for early stopping. They replace any of the same steps."""
        held_out = dict(self._state.held_out) | dict(scores)
        self._state = replace(self._state, held_out=tuple(held_out.items()))

    def save(self, folder: Path) -> None:
        """Write the model as it stands, with its tokenizer, for other programs to load."""
        self._learner.save_result(folder)
        base, image_settings = self._parts.base_model, self._parts.renderer.images.changed_settings
        complete_model(folder, base, image_settings)
        if not self._parts.backend.info.refuses_images:  # An adapter needs the processor too.
            save_processor(folder, base, image_settings)
        self._parts.renderer.save_tokenizer(folder)
        write_generation_config(self._parts.generation, folder)
