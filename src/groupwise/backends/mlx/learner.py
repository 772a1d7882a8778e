"""The MLX `Learner`: the objective's gradient, and files in the PyTorch back end's formats."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from groupwise.algorithm.objective import grpo_loss
from groupwise.backends.common.adapters import Adapter, write_peft
from groupwise.backends.common.learning import (
    STATE_FILE,
    Accumulated,
    BaseLearner,
    Measures,
    Totals,
    dropout_mask,
    objective_inputs,
)
from groupwise.backends.common.planner import LearningPlan, Planner
from groupwise.backends.common.tensor_files import read_tensors, write_tensors
from groupwise.backends.mlx.caches import Pair
from groupwise.backends.mlx.loading import save_model
from groupwise.backends.mlx.optimizer import Optimizer
from groupwise.backends.mlx.policy import Weights
from groupwise.backends.mlx.scoring import (
    Scorer,
    by_target,
    checkpointing,
    micro_batches,
    prompt_pairs,
)
from groupwise.backends.protocols import Progress
from groupwise.config import Config
from groupwise.types import Target, TargetGroup, TokenIds

Measured = tuple[mx.array, mx.array]
"""A micro-batch's `Totals`, and its log-probabilities."""


class MlxLearner(BaseLearner):
    def __init__(
        self, scorer: Scorer, planner: Planner, measures: Measures, config: Config
    ) -> None:
        self._scorer, self._policy = scorer, scorer.policy
        self.optimizer = Optimizer(self._policy, config)
        super().__init__(self._policy, self.optimizer, planner, measures, config)

    def _zero_gradients(self) -> None:
        self.optimizer.zero()

    def _backward(
        self, groups: Sequence[TargetGroup], progress: Progress, plan: LearningPlan
    ) -> Accumulated:
        policy, config = self._policy, self._config
        length = sum(len(target.ids) for group in groups for target in group.targets)
        totals, done = np.zeros(len(Totals())), 0
        found: dict[tuple[TokenIds, TokenIds], tuple[float, ...]] = {}
        masks = {
            name: mx.array(
                dropout_mask(name, down.shape[1], config.lora_dropout, config.seed, self.version)
            )
            for name, down in policy.weights().items()
            if config.lora_dropout and ".lora_A." in name
        }
        self.optimizer.zero()
        with checkpointing(policy) if plan.checkpointing else nullcontext():
            for group in groups:
                for targets, (parts, logprobs) in self._learn(group, plan, masks):
                    totals += np.array(parts)
                    found |= by_target(group.prompt_ids, targets, logprobs)
                    done += len(logprobs)
                    progress(done, done / length)
        return Accumulated(Totals(*totals.tolist()), 0.0, found)

    def _learn(
        self, group: TargetGroup, plan: LearningPlan, masks: Weights
    ) -> Iterator[tuple[Sequence[Target], Measured]]:
        """Add each micro-batch's gradient. All of them go back through the prompt together, once.

        MLX keeps no graph between calls. So only the last micro-batch is differentiated with the
        prompt. Any before it meet its keys and values as inputs, and hand their gradient on.
        """
        policy, frozen = self._policy, self._policy.frozen_blocks
        *earlier, last = micro_batches(group, plan)

        def dropped(weights: Weights) -> Weights:
            return weights | {name: weights[name] * mask for name, mask in masks.items()}

        def before_last(
            weights: Weights, trained: list[Pair], targets: Sequence[Target]
        ) -> tuple[mx.array, Measured]:
            with policy.holding(dropped(weights)):
                return self._loss(group.prompt_ids, prompt[:frozen] + trained, targets, plan)

        def with_prompt(weights: Weights) -> tuple[mx.array, Measured]:
            with policy.holding(dropped(weights)):
                own = prompt_pairs(policy, group.prompt_ids)
                loss, measured = self._loss(group.prompt_ids, own, last, plan)
            if earlier:  # This term's gradient is what they handed on.
                for pair, slopes in zip(own[frozen:], handed, strict=True):
                    loss += sum(mx.sum(x * slope) for x, slope in zip(pair, slopes, strict=True))
            return loss, measured

        if earlier:
            with policy.holding(dropped(policy.weights())):
                prompt = prompt_pairs(policy, group.prompt_ids)
            handed = tree_map(lambda x: mx.zeros(x.shape), prompt[frozen:])
            mx.eval(prompt)
        for targets in earlier:
            (_, measured), (gradients, slopes) = mx.value_and_grad(before_last, argnums=(0, 1))(
                policy.weights(), prompt[frozen:], targets
            )
            handed = tree_map(mx.add, handed, slopes)
            self.optimizer.add(gradients)
            del gradients, slopes  # So that each is freed as soon as it has been added.
            mx.eval(self.optimizer.gradients, handed, measured)
            yield targets, measured
        (_, measured), gradients = mx.value_and_grad(with_prompt)(policy.weights())
        self.optimizer.add(gradients)
        del gradients
        mx.eval(self.optimizer.gradients, measured)
        yield last, measured

    def _loss(
        self,
        prompt_ids: TokenIds,
        prompt: list[Pair],
        targets: Sequence[Target],
        plan: LearningPlan,
    ) -> tuple[mx.array, Measured]:
        config, wanted = self._config, self._config.entropy_bonus > 0
        scores = self._scorer.scores(prompt_ids, prompt, targets, plan, entropies=wanted)
        tokens = objective_inputs(targets, scores, config, _floats, mx.stop_gradient)
        loss = grpo_loss(tokens, config, mx, mx.stop_gradient)
        parts = mx.stack([loss.total, loss.policy, loss.kl, loss.clipped.astype(mx.float32)])
        return loss.total, (parts, tokens.logprobs)

    def _save_tensors(self, folder: Path) -> None:
        reference = {
            f"reference/{name}": np.asarray(value.astype(mx.float32))
            for name, value in self._policy.reference.items()
        }
        write_tensors(reference | self.optimizer.state(), folder / STATE_FILE)

    def _load_tensors(self, folder: Path) -> None:
        tensors, reference = read_tensors(folder / STATE_FILE), self._policy.reference
        self.optimizer.load(tensors)
        for name, value in reference.items():
            # A run that measures the KL only from now on began from the same weights.
            reference[name] = mx.array(tensors.get(f"reference/{name}", value)).astype(value.dtype)

    def save_result(self, folder: Path) -> None:
        loaded, adapted = self._policy.loaded, self._policy.adapted
        folder.mkdir(parents=True, exist_ok=True)
        if adapted:
            layers = {name: layer.factors() for name, layer in adapted.items()}
            write_peft(Adapter(layers, next(iter(adapted.values())).scale, loaded.name), folder)
        else:
            save_model(loaded, folder)


def _floats(values: list[float]) -> mx.array:
    return mx.array(np.array(values, np.float32))
