"""The PyTorch `Learner`: the objective's gradient, and the state for a resume."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from groupwise.algorithm.objective import grpo_loss
from groupwise.backends.common.learning import (
    STATE_FILE,
    Accumulated,
    BaseLearner,
    Measures,
    Scores,
    Totals,
    objective_inputs,
)
from groupwise.backends.common.planner import LearningPlan, Planner
from groupwise.backends.common.tensor_files import plain_errors
from groupwise.backends.protocols import Progress
from groupwise.backends.pytorch.learn.dropout import adapter_dropout
from groupwise.backends.pytorch.learn.optimizer import Optimizer
from groupwise.backends.pytorch.learn.scoring import Notes, Scorer
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.types import Target, TargetGroup


class TorchLearner(BaseLearner):
    def __init__(
        self, policy: Policy, scorer: Scorer, planner: Planner, measures: Measures, config: Config
    ) -> None:
        if not policy.trainable:
            raise UsageError("No parameter of the model is trainable. Unfreeze its adapter.")
        self._policy, self._scorer = policy, scorer
        self._optimizer = Optimizer(policy.trainable, config, self._whole_norm)
        super().__init__(policy, self._optimizer, planner, measures, config)

    def _whole_norm(self, own: Tensor) -> Tensor:
        return own

    def _zero_gradients(self) -> None:
        self._optimizer.zero()

    def _backward(
        self, groups: Sequence[TargetGroup], progress: Progress, plan: LearningPlan
    ) -> Accumulated:
        config, policy = self._config, self._policy
        floats = partial(policy.tensor, dtype=torch.float32)
        length = sum(len(target.ids) for group in groups for target in group.targets)
        totals, done, notes = floats(Totals()), 0, Notes(groups)

        def consume(targets: Sequence[Target], scores: Scores) -> None:
            nonlocal done
            tokens = objective_inputs(targets, scores, config, floats, Tensor.detach)
            notes.add(targets, tokens.logprobs)
            loss = grpo_loss(tokens, config, torch, Tensor.detach)
            loss.total.backward()
            totals.add_(torch.stack([loss.total, loss.policy, loss.kl, loss.clipped]).detach())
            done += len(scores.logprobs)
            progress(done, done / length)

        policy.switch_off_dropout()
        dropout = adapter_dropout(policy, config.lora_dropout, config.seed)
        with self._optimizer.accumulating(), dropout, torch.enable_grad():
            seconds = self._scorer.score(notes.groups, plan, consume)
        return Accumulated(Totals(*totals.tolist()), seconds, notes.read())

    def _save_tensors(self, folder: Path) -> None:
        with plain_errors():
            save_file(self._state(), folder / STATE_FILE)

    def _load_tensors(self, folder: Path) -> None:
        with plain_errors():
            tensors = load_file(folder / STATE_FILE)
        with self._loading(tensors.keys()) as own:
            for name, value in own.items():
                value.copy_(tensors[name] if value.ndim else tensors[name].squeeze())

    def _state(self) -> dict[str, Tensor]:
        reference = {f"reference/{name}": value for name, value in self._policy.reference.items()}
        return reference | self._optimizer.state()

    @contextmanager
    def _loading(self, saved: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """The tensors to fill from a state that has these names."""
        with self._optimizer.loading(stepped=any(name.startswith("step/") for name in saved)):
            # A run that measures the KL only from now on began from the same weights.
            yield {
                name: value
                for name, value in self._state().items()
                if name in saved or not name.startswith("reference/")
            }

    def save_result(self, folder: Path) -> None:
        model = self._policy.model
        with plain_errors():
            if isinstance(model, PeftModel):
                save_adapter(model, folder)
            else:
                model.save_pretrained(folder)


def save_adapter(model: PeftModel, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    name = model.active_adapter
    # "auto" would ask the Hub whether the vocabulary has grown, which it never does here.
    model.save_pretrained(
        folder, selected_adapters=[name], save_embedding_layers=False, state_dict=weights
    )
    if name != "default":  # PEFT puts it in a subfolder, where nothing would look for it.
        for file in (folder / name).iterdir():
            file.replace(folder / file.name)
        (folder / name).rmdir()
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
