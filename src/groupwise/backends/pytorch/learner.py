"""The PyTorch `Learner`: the objective, AdamW, and the state that a resume needs."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from groupwise.algorithm.objective import Tokens, grpo_loss
from groupwise.backends.packing import shape_of
from groupwise.backends.planner import LearningPlan, Planner
from groupwise.backends.pytorch.policy import Policy
from groupwise.backends.pytorch.scoring import Scorer
from groupwise.config import ObjectiveOptions, OptimizerOptions
from groupwise.errors import UsageError
from groupwise.protocols import Progress, no_progress
from groupwise.records import Target, TargetGroup, Update

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class TorchLearner:
    def __init__(
        self,
        policy: Policy,
        scorer: Scorer,
        planner: Planner,
        objective: ObjectiveOptions,
        optimizer: OptimizerOptions,
    ) -> None:
        if not policy.trainable:
            raise UsageError("No parameter of the model is trainable. Unfreeze its adapter.")
        self._policy, self._scorer, self._planner = policy, scorer, planner
        self._objective = objective
        self._max_grad_norm = optimizer.max_grad_norm or math.inf
        self._parameters = list(policy.trainable.values())
        self._optimizer = torch.optim.AdamW(
            self._parameters,
            betas=(optimizer.adam_beta1, optimizer.adam_beta2),
            weight_decay=optimizer.weight_decay,
            fused=True,
        )
        # Gradients always exist, so that a step whose groups were all skipped is still exactly
        # the step that computing them would have made.
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)

    @property
    def version(self) -> int:
        return self._policy.version

    def step(
        self, groups: Sequence[TargetGroup], learning_rate: float, progress: Progress = no_progress
    ) -> Update:
        (policy_loss, kl, clipped), reference_seconds = self.accumulate(groups, progress)
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm))
        finite = math.isfinite(norm + policy_loss + kl)
        if finite:
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        self._policy.version += 1
        measured_kl = kl if self._policy.reference else None
        return Update(policy_loss, measured_kl, clipped, norm, not finite, reference_seconds)

    def accumulate(
        self, groups: Sequence[TargetGroup], progress: Progress = no_progress
    ) -> tuple[list[float], float]:
        """Set the gradients. Returns the loss's parts, and the seconds spent on the reference."""
        lengths = [len(target.ids) for group in groups for target in group.targets]
        if not lengths:
            self._optimizer.zero_grad(set_to_none=False)
            return [0.0, 0.0, 0.0], 0.0

        def run(plan: LearningPlan) -> tuple[list[float], float]:
            self._optimizer.zero_grad(set_to_none=False)
            self._policy.switch_off_dropout()
            totals, done = self._policy.tensor([0, 0, 0], torch.float32), 0

            def consume(
                targets: Sequence[Target], policy: Tensor, reference: Tensor | None
            ) -> None:
                nonlocal done
                tokens = self._tokens(targets, policy, reference)
                loss = grpo_loss(tokens, self._objective, torch, Tensor.detach)
                loss.total.backward()
                totals.add_(torch.stack([loss.policy, loss.kl, loss.clipped]).detach())
                done += len(policy)
                progress(done, done / sum(lengths))

            with torch.enable_grad():
                seconds = self._scorer.score(groups, plan, consume)
            return totals.tolist(), seconds

        size = max(len(group.targets) for group in groups)
        shape = shape_of([group.prompt_ids for group in groups], size, max(lengths))
        return self._planner.attempt(self._planner.learning, shape, run)

    def _tokens(
        self, targets: Sequence[Target], logprobs: Tensor, reference: Tensor | None
    ) -> Tokens:
        def joined(rows: Iterable[Sequence[float]]) -> Tensor:
            return self._policy.tensor([value for row in rows for value in row], torch.float32)

        return Tokens(
            logprobs=logprobs,
            old_logprobs=joined(t.old_logprobs or [0.0] * len(t.ids) for t in targets),
            on_policy=joined([t.old_logprobs is None] * len(t.ids) for t in targets).bool(),
            reference_logprobs=reference,
            advantages=joined(target.advantages for target in targets),
            weights=joined(target.weights for target in targets),
        )

    def save_state(self, folder: Path) -> None:
        tensors = {f"reference/{name}": value for name, value in self._policy.reference.items()}
        for name, parameter in self._policy.trainable.items():
            tensors[f"policy/{name}"] = parameter.detach()
            for key, value in self._optimizer.state.get(parameter, {}).items():
                tensors[f"{key}/{name}"] = value
        with _plain_errors():
            save_file(tensors, folder / "learner.safetensors")
        (folder / "learner.json").write_text(json.dumps({"version": self.version}))

    def load_state(self, folder: Path) -> None:
        with _plain_errors():
            tensors = load_file(folder / "learner.safetensors")
        state = self._optimizer.state_dict()
        with torch.no_grad():
            for index, (name, parameter) in enumerate(self._policy.trainable.items()):
                parameter.copy_(tensors[f"policy/{name}"])
                if name in self._policy.reference:
                    self._policy.reference[name].copy_(tensors[f"reference/{name}"])
                if f"step/{name}" in tensors:
                    state["state"][index] = {k: tensors[f"{k}/{name}"].clone() for k in _ADAM_STATE}
        self._optimizer.load_state_dict(state)
        self._policy.version = json.loads((folder / "learner.json").read_text())["version"]

    def save_adapter(self, folder: Path) -> None:
        # "auto" would ask the Hub whether the vocabulary has grown, which it never does here.
        model = self._policy.model
        name = model.active_adapter
        with _plain_errors():
            model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
        if name != "default":  # PEFT puts it in a subfolder, where nothing would look for it.
            for file in (folder / name).iterdir():
                file.replace(folder / file.name)
            (folder / name).rmdir()
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.


@contextmanager
def _plain_errors() -> Iterator[None]:
    """safetensors has one error for a full disk and a damaged file alike."""
    try:
        yield
    except SafetensorError as error:
        if system := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(system[1]), os.strerror(int(system[1]))) from error
        raise ValueError(str(error)) from error
