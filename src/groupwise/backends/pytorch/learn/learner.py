"""The PyTorch `Learner`: the objective's gradient, and the state for a resume."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from groupwise.algorithm.objective import grpo_loss
from groupwise.backends.common.learning import (
    STATE_FILE,
    BaseLearner,
    Outputs,
    StepInputs,
    in_order,
)
from groupwise.backends.common.names import may_be_new, upgraded
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.common.tensor_files import plain_errors
from groupwise.backends.protocols import Model
from groupwise.backends.pytorch.backend import TorchModel
from groupwise.backends.pytorch.learn.dropout import adapter_dropout
from groupwise.backends.pytorch.learn.optimizer import Optimizer
from groupwise.backends.pytorch.learn.scoring import Wanted
from groupwise.backends.pytorch.model.saving import save_model
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.types import Backward, Index, LossSums, Progress


class TorchLearner(BaseLearner):
    optimizer: Optimizer

    def __init__(self, model: TorchModel, reference: Model | None, config: Config) -> None:
        self._policy, self._scorer = model.policy, model.scorer
        if not self._policy.trainable:
            raise UsageError("No parameter of the model is trainable. Unfreeze its adapter.")
        self.optimizer = Optimizer(self._policy.trainable, config, self._whole_norm)
        super().__init__(model, None if self._scorer.wanted.reference else reference, config)

    def _whole_norm(self, own: Tensor) -> Tensor:
        return own

    def _backward(self, inputs: StepInputs, progress: Progress, plan: LearningPlan) -> Backward:
        config, policy = self._config, self._policy
        floats = partial(policy.tensor, dtype=torch.float32)
        sums, done, length = floats(LossSums()), 0, inputs.token_count
        logprobs = []

        def consume(indices: Sequence[Index], outputs: Outputs) -> None:
            nonlocal done
            tokens = inputs.tokens(indices, outputs, config, floats, Tensor.detach)
            logprobs.append((indices, tokens.logprobs.detach()))
            loss = grpo_loss(tokens, config, torch, Tensor.detach)
            loss.total.backward()
            sums.add_(torch.stack([loss.total, loss.policy, loss.kl, loss.clipped]).detach())
            done += len(outputs.logprobs)
            progress(done, done / length)

        policy.switch_off_dropout()
        dropout = adapter_dropout(policy, config, inputs.step)
        scorer: Any = self._scorer
        if inputs.is_supervised:
            scorer = replace(scorer, temperature=1.0, wanted=Wanted())
        scorer = replace(scorer, wanted=replace(scorer.wanted, masks=inputs.masks))
        with self.optimizer.accumulating(), dropout, torch.enable_grad():
            seconds = scorer.score(inputs.groups, plan, consume)
        return Backward(LossSums(*sums.tolist()), seconds, in_order(inputs.groups, logprobs))

    def restart(self) -> None:
        for name, value in self._policy.reference.items():
            value.copy_(self._policy.trainable[name].detach())
        self.optimizer.forget()

    def save_state(self, folder: Path) -> None:
        with plain_errors():
            save_file(self._state(), folder / STATE_FILE)

    def load_state(self, folder: Path) -> None:
        with plain_errors():
            tensors = upgraded(load_file(folder / STATE_FILE), self._policy.trainable)
        with self._loading(tensors.keys()) as own:
            for name, value in own.items():
                value.copy_(tensors[name] if value.ndim else tensors[name].squeeze())

    def _state(self) -> dict[str, Tensor]:
        reference = {f"reference/{name}": value for name, value in self._policy.reference.items()}
        return reference | self.optimizer.state()

    @contextmanager
    def _loading(self, saved: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """The tensors to fill from a state that has these names."""
        with self.optimizer.loading(stepped=any(name.startswith("step/") for name in saved)):
            # A run that measures the KL only from now on began from the same weights.
            yield {
                name: value
                for name, value in self._state().items()
                if name in saved or not (name.startswith("reference/") or may_be_new(name))
            }

    def save_result(self, folder: Path) -> None:
        save_model(self._policy.model, folder)
