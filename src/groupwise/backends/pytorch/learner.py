"""The PyTorch `Learner`: the objective's gradient, a step along it, and the state for a resume."""

import json
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor

from groupwise.algorithm.objective import Tokens, grpo_loss
from groupwise.backends.planner import LearningPlan, Planner
from groupwise.backends.pytorch.dropout import adapter_dropout
from groupwise.backends.pytorch.optimizer import Optimizer
from groupwise.backends.pytorch.policy import Policy
from groupwise.backends.pytorch.scoring import Notes, Scorer, Scores, shape_of_targets
from groupwise.backends.tensor_files import plain_errors
from groupwise.config import Config
from groupwise.errors import UsageError
from groupwise.protocols import Progress, no_progress
from groupwise.records import Logprobs, Target, TargetGroup, Update

Measure = Callable[[Sequence[TargetGroup]], Logprobs]
"""Gives some model's log-probabilities of each target's tokens."""


class Totals(NamedTuple):
    """A step's loss and its parts."""

    loss: float = 0.0
    policy: float = 0.0
    kl: float = 0.0
    clipped: float = 0.0


class TorchLearner:
    def __init__(
        self,
        policy: Policy,
        scorer: Scorer,
        planner: Planner,
        config: Config,
        *,
        policy_logprobs: Measure,
        reference_logprobs: Measure,
    ) -> None:
        if not policy.trainable:
            raise UsageError("No parameter of the model is trainable. Unfreeze its adapter.")
        self._policy, self._scorer, self._planner, self._config = policy, scorer, planner, config
        self._policy_logprobs, self._reference_logprobs = policy_logprobs, reference_logprobs
        self._optimizer = Optimizer(policy.trainable, config)

    @property
    def version(self) -> int:
        return self._policy.version

    def reference_logprobs(self, groups: Sequence[TargetGroup]) -> Logprobs:
        return self._reference_logprobs(groups)

    def step(
        self, groups: Sequence[TargetGroup], learning_rate: float, progress: Progress = no_progress
    ) -> Update:
        totals, reference_seconds, logprobs = self.accumulate(groups, progress)
        norm = self._optimizer.clip()
        finite = math.isfinite(norm + totals.loss)
        if finite:
            self._optimizer.step(learning_rate)
        self._policy.version += 1
        kl = totals.kl if self._config.kl_in_loss and groups else None
        return Update(
            totals.loss,
            totals.policy,
            kl,
            totals.clipped,
            norm,
            not finite,
            reference_seconds,
            logprobs,
        )

    def accumulate(
        self, groups: Sequence[TargetGroup], progress: Progress = no_progress
    ) -> tuple[Totals, float, Logprobs]:
        """Set the gradients. Returns the loss, the reference's seconds and the policy's values."""
        config, policy = self._config, self._policy
        if not groups:
            with self._optimizer.accumulating():
                return Totals(), 0.0, {}

        started = time.perf_counter()
        if config.kl_in_loss and not policy.reference:
            groups = _noted(groups, "reference_logprobs", self._reference_logprobs)
        separate_seconds = time.perf_counter() - started if config.kl_in_loss else 0.0
        targets = [target for group in groups for target in group.targets]
        if config.lora_dropout and (config.kl_in_loss or any(t.old_logprobs for t in targets)):
            groups = _noted(groups, "exact_logprobs", self._policy_logprobs)
        length = sum(len(target.ids) for target in targets)
        live = max(1, sum(weight != 0 for target in targets for weight in target.weights))

        def run(plan: LearningPlan) -> tuple[Totals, float, Logprobs]:
            policy.switch_off_dropout()
            totals, done = policy.tensor(Totals(), torch.float32), 0
            notes = Notes(groups)

            def consume(targets: Sequence[Target], scores: Scores) -> None:
                nonlocal done
                tokens = self._tokens(targets, scores)
                if targets[0].exact_logprobs or not config.lora_dropout:
                    notes.add(targets, tokens.logprobs)
                loss = grpo_loss(tokens, config, torch, Tensor.detach)
                loss.total.backward()
                parts = loss.total, loss.policy, loss.kl / live, loss.clipped / live
                totals.add_(torch.stack(parts).detach())
                done += len(scores.logprobs)
                progress(done, done / length)

            dropout = adapter_dropout(policy, config.lora_dropout, config.seed)
            with self._optimizer.accumulating(), dropout, torch.enable_grad():
                seconds = self._scorer.score(notes.groups, plan, consume)
            return Totals(*totals.tolist()), seconds + separate_seconds, notes.read()

        return self._planner.attempt(self._planner.learning, shape_of_targets(groups), run)

    def _tokens(self, targets: Sequence[Target], scores: Scores) -> Tokens:
        def joined(rows: Iterable[Sequence[float] | None]) -> Tensor:
            filled = (row or [0.0] * len(t.ids) for row, t in zip(rows, targets, strict=True))
            return self._policy.tensor([value for row in filled for value in row], torch.float32)

        logprobs, entropies, reference = scores
        if targets[0].exact_logprobs:  # Their values, with the gradient of the pass with dropout.
            logprobs = joined(t.exact_logprobs for t in targets) + (logprobs - logprobs.detach())
        if targets[0].reference_logprobs:
            reference = joined(target.reference_logprobs for target in targets)
        membership = None
        if self._config.ratio_level != "token":
            owners = joined([number] * len(target.ids) for number, target in enumerate(targets))
            membership = owners == self._policy.tensor(range(len(targets)))[:, None]
        return Tokens(
            logprobs=logprobs,
            old_logprobs=joined(target.old_logprobs for target in targets),
            on_policy=joined([t.old_logprobs is None] * len(t.ids) for t in targets).bool(),
            reference_logprobs=reference,
            advantages=joined(target.advantages for target in targets),
            weights=joined(target.weights for target in targets),
            membership=membership,
            entropies=entropies,
        )

    def save_state(self, folder: Path) -> None:
        tensors = {f"reference/{name}": value for name, value in self._policy.reference.items()}
        with plain_errors():
            save_file(tensors | self._optimizer.state(), folder / "learner.safetensors")
        (folder / "learner.json").write_text(json.dumps({"version": self.version}))

    def load_state(self, folder: Path) -> None:
        with plain_errors():
            tensors = load_file(folder / "learner.safetensors")
        self._optimizer.load(tensors)
        for name, value in self._policy.reference.items():
            # A run that measures the KL only from now on began from the same weights.
            value.copy_(tensors.get(f"reference/{name}", value))
        self._policy.version = json.loads((folder / "learner.json").read_text())["version"]

    def save_result(self, folder: Path) -> None:
        model = self._policy.model
        with plain_errors():
            if isinstance(model, PeftModel):
                _save_adapter(model, folder)
            else:
                model.save_pretrained(folder)


def _noted(groups: Sequence[TargetGroup], field: str, measure: Measure) -> list[TargetGroup]:
    """The groups, with what `measure` finds in that field of each target."""

    found = measure(groups)

    def note(group: TargetGroup, target: Target) -> Target:
        change: dict[str, Any] = {field: found[group.prompt_ids, target.ids]}
        return replace(target, **change)

    return [replace(g, targets=tuple(note(g, target) for target in g.targets)) for g in groups]


def _save_adapter(model: PeftModel, folder: Path) -> None:
    name = model.active_adapter
    # "auto" would ask the Hub whether the vocabulary has grown, which it never does here.
    model.save_pretrained(folder, selected_adapters=[name], save_embedding_layers=False)
    if name != "default":  # PEFT puts it in a subfolder, where nothing would look for it.
        for file in (folder / name).iterdir():
            file.replace(folder / file.name)
        (folder / name).rmdir()
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card.
