"""Log-probabilities and gradients under FSDP2, in passes that each go forward and back whole.

FSDP2 has a block's weights at hand only while a gradient goes through its output. So a prompt's
keys and values cannot wait for later passes: each micro-batch has its prompt in the same row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from groupwise.backends.common.learning import Scores
from groupwise.backends.common.packing import (
    BUNDLE_TOKENS,
    Segment,
    batches,
    completion_segments,
    extend,
)
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.fsdp.policy import ShardedPolicy
from groupwise.backends.pytorch.learn.fast_scorer import head_scores
from groupwise.backends.pytorch.learn.scoring import Consumer, Wanted
from groupwise.backends.pytorch.model.attention import grouped_attention
from groupwise.backends.pytorch.model.packed import hidden_states, hidden_states_after
from groupwise.backends.pytorch.model.policy import overriding
from groupwise.types import Target, TargetGroup

_IDLE = TargetGroup((0,), (Target((0,), (), ()),))


@dataclass(frozen=True)
class ShardedScorer:
    policy: ShardedPolicy
    temperature: float
    wanted: Wanted

    def score(self, groups: Sequence[TargetGroup], plan: LearningPlan, consume: Consumer) -> float:
        policy, size = self.policy, plan.micro_batch_tokens

        def passes(group: TargetGroup, consume: Consumer) -> None:
            prompt = extend(None, group.prompt_ids[:-1])
            segments = completion_segments(group, prompt, min(size, BUNDLE_TOKENS))
            for part in batches(segments, lambda segment: len(segment.ids), size):
                targets = [target for segment in part for target in segment.targets]
                policy.lockstep.begin_pass()
                scores = self._scores(prompt, part, plan)
                if scores.logprobs.requires_grad:  # The consumer may raise once it has gone back.
                    scores.logprobs.register_hook(policy.lockstep.end_pass)
                else:
                    policy.lockstep.end_pass()
                consume(targets, scores)

        blocks = policy.checkpointed_blocks() if plan.checkpointing else {}
        with (
            grouped_attention(policy),
            overriding(blocks),
            policy.lockstep.phase(lambda: passes(_IDLE, _discard)),
        ):
            for group in groups:
                passes(group, consume)
        return 0.0

    def _scores(
        self, prompt: Segment | None, segments: Sequence[Segment], plan: LearningPlan
    ) -> Scores:
        policy = self.policy

        def forward(_: Tensor) -> tuple[Tensor | None, ...]:
            if prompt:
                hidden = hidden_states_after(policy, prompt, segments)
            else:
                hidden = hidden_states(policy, segments, {})
            return tuple(head_scores(policy, segments, hidden, self.temperature, plan, self.wanted))

        # As the model's own forward, so that FSDP2 gathers the head for it in both directions.
        with overriding({policy.causal_lm: forward}):
            return Scores(*policy.causal_lm(policy.tensor(0)))


def _discard(_: Sequence[Target], scores: Scores) -> None:
    if torch.is_grad_enabled():
        scores.logprobs.backward(torch.zeros_like(scores.logprobs))
