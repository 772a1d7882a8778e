"""Log-probabilities and gradients under FSDP2, in passes that each go forward and back whole.

FSDP2 has a block's weights at hand only while a gradient goes through its output. So a prompt's
keys and values cannot wait for later passes: each micro-batch has its prompt in the same row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from groupwise.backends.common.learner import Outputs
from groupwise.backends.common.packing import (
    Segment,
    batches,
    completion_segments,
    extend,
    indices_of,
)
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.fsdp.policy import ShardedPolicy
from groupwise.backends.pytorch.learn.head_outputs import head_outputs
from groupwise.backends.pytorch.learn.scorer import Consumer, ExtraOutputs
from groupwise.backends.pytorch.model.attention import grouped_attention
from groupwise.backends.pytorch.model.packed import hidden_states, hidden_states_after
from groupwise.backends.pytorch.model.policy import overriding
from groupwise.types import Index, ModelInput, TokenGroup

_IDLE = TokenGroup(ModelInput((0,)), ((0,),))


@dataclass(frozen=True)
class ShardedScorer:
    policy: ShardedPolicy
    temperature: float
    wanted: ExtraOutputs

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan, consume: Consumer) -> float:
        policy, size = self.policy, plan.micro_batch_tokens

        def passes(groups: Sequence[TokenGroup], number: int, consume: Consumer) -> None:
            group = groups[number]
            prompt = extend(None, group.prompt.prefix(len(group.prompt) - 1))
            segments = completion_segments(group, number, prompt, size)
            for part in batches(segments, lambda segment: len(segment.ids), size):
                policy.lockstep.begin_pass()
                outputs = self._outputs(groups, prompt, part, plan)
                if outputs.logprobs.requires_grad:  # The consumer may raise once it has gone back.
                    outputs.logprobs.register_hook(policy.lockstep.end_pass)
                else:
                    policy.lockstep.end_pass()
                consume(indices_of(part), outputs)

        blocks = policy.checkpointed_blocks() if plan.checkpointing else {}
        with (
            grouped_attention(policy),
            overriding(blocks),
            policy.lockstep.phase(lambda: passes([_IDLE], 0, _discard)),
        ):
            for number in range(len(groups)):
                passes(groups, number, consume)
        return 0.0

    def _outputs(
        self,
        groups: Sequence[TokenGroup],
        prompt: Segment | None,
        segments: Sequence[Segment],
        plan: LearningPlan,
    ) -> Outputs:
        policy = self.policy

        def forward(_: Tensor) -> tuple[Tensor | None, ...]:
            if prompt:
                hidden = hidden_states_after(policy, prompt, segments)
            else:
                hidden = hidden_states(policy, segments, {})
            return tuple(
                head_outputs(policy, groups, segments, hidden, self.temperature, plan, self.wanted)
            )

        # As the model's own forward, so that FSDP2 gathers the head for it in both directions.
        with overriding({policy.causal_lm: forward}):
            return Outputs(*policy.causal_lm(policy.tensor(0)))


def _discard(_: Sequence[Index], outputs: Outputs) -> None:
    if torch.is_grad_enabled():
        outputs.logprobs.backward(torch.zeros_like(outputs.logprobs))
