"""The PyTorch `Learner`: it takes the loss's gradient, and saves what a resume needs."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from groupwise.algorithm.objective import grpo_loss
from groupwise.backends.common.learner import (
    STATE_FILE,
    BaseLearner,
    Outputs,
    StepInputs,
    dropout_masks,
    logprobs_by_group,
)
from groupwise.backends.common.names import may_be_new, upgraded
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.common.tensor_files import plain_errors
from groupwise.backends.protocols import Model
from groupwise.backends.pytorch.backend import TorchModel
from groupwise.backends.pytorch.learn.optimizer import Optimizer
from groupwise.backends.pytorch.learn.scorer import ExtraOutputs
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.saving import save_model
from groupwise.backends.pytorch.process_group import add_up, broadcast_value, copy_from_leader
from groupwise.config import LearnerSpec
from groupwise.errors import UsageError
from groupwise.types import Backward, Index, LossSums, Progress


class TorchLearner(BaseLearner):
    """The learner of one process."""

    optimizer: Optimizer

    def __init__(self, model: TorchModel, reference: Model | None, options: LearnerSpec) -> None:
        self._policy, self._scorer = model.policy, model.scorer
        if not self._policy.trainable:
            raise UsageError("No parameter of the model is trainable. Unfreeze its adapter.")
        self.optimizer = Optimizer(self._policy.trainable, options, self._whole_norm)
        super().__init__(model, None if self._scorer.wanted.reference else reference, options)

    def _whole_norm(self, local_norm: Tensor) -> Tensor:
        """Return the whole model's gradient norm, given that of the weights on this rank."""
        return local_norm

    def _update_bytes(self) -> int:
        return 0 if self.optimizer.has_moments else super()._update_bytes()

    def _backward(self, inputs: StepInputs, progress: Progress, plan: LearningPlan) -> Backward:
        options, policy = self._options, self._policy
        floats = partial(policy.tensor, dtype=torch.float32)
        sums, tokens_done, token_count = floats(LossSums()), 0, inputs.token_count
        logprobs = []

        def consume(indices: Sequence[Index], outputs: Outputs) -> None:
            """Add one micro-batch's gradient, as soon as the scorer has its log-probabilities."""
            nonlocal tokens_done
            tokens = inputs.tokens(indices, outputs, options, floats, Tensor.detach)
            logprobs.append((indices, tokens.logprobs.detach()))
            loss = grpo_loss(tokens, options, torch, Tensor.detach)
            loss.total.backward()
            sums.add_(torch.stack([loss.total, loss.policy, loss.kl, loss.clipped]).detach())
            tokens_done += len(outputs.logprobs)
            progress(tokens_done, tokens_done / token_count)

        policy.switch_off_dropout()
        dropout = _adapter_dropout(policy, options, inputs.step)
        groups = inputs.weighted_groups
        scorer: Any = self._scorer
        if inputs.is_supervised:
            scorer = replace(scorer, temperature=1.0, wanted=ExtraOutputs())
        with self.optimizer.accumulating(), dropout, policy.watched(), torch.enable_grad():
            seconds = scorer.score(groups, plan, consume)
        return Backward(
            LossSums(*sums.tolist()), seconds, logprobs_by_group(inputs.groups, logprobs)
        )

    def restart(self) -> None:
        for name, value in self._policy.reference.items():
            value.copy_(self._policy.trainable[name].detach())
        self.optimizer.forget()

    def save_state(self, folder: Path) -> None:
        with plain_errors():
            save_file(self._state(), folder / STATE_FILE)

    def load_state(self, folder: Path) -> None:
        # One tensor at a time, and not mapped: the whole file would be a second optimiser.
        with plain_errors(), safe_open(folder / STATE_FILE, "pt", backend="pread") as file:
            keys = upgraded({key: key for key in file.keys()}, self._policy.trainable)  # noqa: SIM118
            with self._loading(keys) as destinations:
                for name, value in destinations.items():
                    saved = file.get_tensor(keys[name])
                    value.copy_(saved if value.ndim else saved.squeeze())

    def _state(self) -> dict[str, Tensor]:
        """Return a checkpoint's tensors by name: the reference, the weights and AdamW's state."""
        reference = {f"reference/{name}": value for name, value in self._policy.reference.items()}
        return reference | self.optimizer.state()

    @contextmanager
    def _loading(self, saved: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Yield the tensors to overwrite from a checkpoint that holds the names in `saved`."""
        with self.optimizer.loading(stepped=any(name.startswith("step/") for name in saved)):
            # A checkpoint lacks the reference if the KL was off. The starting weights then serve.
            yield {
                name: value
                for name, value in self._state().items()
                if name in saved or not (name.startswith("reference/") or may_be_new(name))
            }

    def save_result(self, folder: Path) -> None:
        save_model(self._policy.model, folder)


class ReplicaLearner(TorchLearner):
    """The learner of one data-parallel rank, which holds a copy of the whole model.

    `optimizer_step` and `copy_leader` are collectives, so every rank has to call them.
    """

    def optimizer_step(self, loss: float, learning_rate: float) -> float:
        # A sum, not a mean: each token's weight is already its share of the whole step.
        add_up(self.optimizer.gradients)
        return super().optimizer_step(loss, learning_rate)

    def copy_leader(self) -> None:
        """Overwrite this rank's weights, reference and optimiser state with rank 0's."""
        names = broadcast_value(sorted(self._state()))
        with self._loading(names) as destinations:
            copy_from_leader([destinations[name] for name in names])


@contextmanager
def _adapter_dropout(policy: Policy, options: LearnerSpec, step: int) -> Iterator[None]:
    """Apply the step's LoRA dropout to the passes inside the block, and to their gradients.

    Masking a column of the `lora_A` factor is the same as dropping that input of the adapter.
    """
    drawn = dropout_masks(policy.trainable, options, step)
    masks = {name: policy.tensor(mask, torch.float32) for name, mask in drawn.items()}
    downs = {name: policy.trainable[name] for name in masks}
    with policy.holding({name: down.detach() * masks[name] for name, down in downs.items()}):
        yield
    for name, down in downs.items():
        assert down.grad is not None
        down.grad.mul_(masks[name])
