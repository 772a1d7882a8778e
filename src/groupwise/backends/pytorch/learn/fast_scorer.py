"""Log-probabilities and gradients over the prefix tree, with each prompt computed once.

A prompt's pass runs first and keeps its graph. The passes that attend to the prompt get its keys,
values and recurrent states as autograd leaves, in which their gradients add up. That sum is then
backpropagated through the prompt, once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from groupwise.backends.common.learner import Outputs
from groupwise.backends.common.packing import Pass, indices_of, plan_passes
from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.learn.head_outputs import head_outputs
from groupwise.backends.pytorch.learn.scorer import Consumer, ExtraOutputs, ReferenceClock
from groupwise.backends.pytorch.model.attention import grouped_attention
from groupwise.backends.pytorch.model.linear import Linears
from groupwise.backends.pytorch.model.packed import Context, context_of, hidden_states
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.backends.pytorch.model.prefix_reuse import PrefixReuse
from groupwise.types import TokenGroup

T = TypeVar("T")


@dataclass(frozen=True)
class FastScorer:
    """The fast path's `Scorer`."""

    policy: Policy
    linears: Linears
    temperature: float
    prefix_reuse: PrefixReuse
    wanted: ExtraOutputs

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan, consume: Consumer) -> float:
        prefix, prefix_context = self.prefix_reuse.take(groups)
        roots = plan_passes(groups, plan.micro_batch_tokens, prefix)
        if plan.checkpointing:
            prefix_context = {}
        walk = _Walk(self, groups, plan, consume)
        blocks = self.policy.checkpointed_blocks() if plan.checkpointing else {}
        with grouped_attention(self.policy), overriding({**self.linears.learning, **blocks}):
            if prefix_context:
                walk.resume(roots[0], prefix_context)
            else:
                for root in roots:
                    walk.visit(root, {}, {})
        return walk.clock.seconds


class _Walk:
    """One step's depth-first walk over its passes."""

    def __init__(
        self,
        scorer: FastScorer,
        groups: Sequence[TokenGroup],
        plan: LearningPlan,
        consume: Consumer,
    ) -> None:
        self._scorer, self._groups, self._plan, self._consume = scorer, groups, plan, consume
        self._policy = scorer.policy
        self.clock = ReferenceClock(scorer.policy)

    def visit(self, node: Pass, context: Context, reference_context: Context) -> None:
        """Run a pass and all passes below it, given its ancestors' contexts under both models."""
        visit = self._visit_prompts if node.children else self._visit_completions
        visit(node, context, reference_context)

    def resume(self, root: Pass, computed: Context) -> None:
        """Visit a root whose keys and values under the policy are already `computed`."""
        reference = {}
        if self._scorer.wanted.reference:
            with self._as_reference():
                reference = context_of(self._policy, root.segments, {})
        self._descend(root, computed, {}, reference)

    def _visit_completions(self, node: Pass, context: Context, reference_context: Context) -> None:
        policy, segments, scorer = self._policy, node.segments, self._scorer

        def run(past: Context) -> Outputs:
            hidden = hidden_states(policy, segments, past)
            return head_outputs(
                policy,
                self._groups,
                segments,
                hidden,
                scorer.temperature,
                self._plan,
                scorer.wanted,
            )

        outputs, reference = self._run_with_reference(run, context, reference_context)
        if reference:
            outputs = outputs._replace(reference=reference.logprobs)
        self._consume(indices_of(segments), outputs)

    def _visit_prompts(self, node: Pass, context: Context, reference_context: Context) -> None:
        computed, reference = self._run_with_reference(
            lambda past: context_of(self._policy, node.segments, past),
            context,
            reference_context,
        )
        self._descend(node, computed, context, reference_context | (reference or {}))

    def _descend(
        self, node: Pass, computed: Context, context: Context, reference_context: Context
    ) -> None:
        """Visit a prompt pass's children, then backpropagate their gradients through `computed`."""
        leaves = {place: tuple(map(_leaf, tensors)) for place, tensors in computed.items()}
        for child in node.children:
            self.visit(child, context | leaves, reference_context)
        flows = [
            (output, leaf.grad)
            for place, tensors in computed.items()
            for output, leaf in zip(tensors, leaves[place], strict=True)
            if leaf.grad is not None
        ]
        if flows:
            outputs, gradients = zip(*flows, strict=True)
            torch.autograd.backward(outputs, gradients)

    def _run_with_reference(
        self, run: Callable[[Context], T], context: Context, reference_context: Context
    ) -> tuple[T, T | None]:
        """Return `run`'s result under the policy and, if it is wanted, under the reference.

        The frozen first blocks are the same in both, so they run only once.
        """
        if not self._scorer.wanted.reference:
            return run(context), None
        frozen = self._policy.blocks[: self._policy.frozen_blocks]
        outputs: list[Any] = []
        hooks = [b.register_forward_hook(lambda _, __, y: outputs.append(y)) for b in frozen[-1:]]
        try:
            with self._as_reference():
                reference = run(reference_context)
        finally:
            for hook in hooks:
                hook.remove()
        # Skip the frozen blocks: each returns what the last of them gave the reference.
        with overriding(dict.fromkeys(frozen, lambda *_, **__: outputs[0])):
            return run(context), reference

    @contextmanager
    def _as_reference(self) -> Iterator[None]:
        with self.clock.running(), overriding(self._scorer.linears.reference):
            yield


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
