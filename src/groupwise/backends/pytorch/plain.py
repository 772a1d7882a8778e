"""The plain path: the model's own forward pass and `generate`, for any causal model.

It serves the models that the fast path cannot, and it is what the fast path is checked against.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from groupwise.backends.common.learning import Outputs
from groupwise.backends.common.packing import batches
from groupwise.backends.common.planner import LearningPlan, SamplingPlan
from groupwise.backends.common.scheduling import TokenSequence
from groupwise.backends.pytorch.generate.sampling import choose_tokens
from groupwise.backends.pytorch.learn.scoring import Consumer, ReferenceClock, Wanted
from groupwise.backends.pytorch.model.policy import Policy, overriding
from groupwise.types import Progress, TokenGroup, TokenIds


@dataclass(frozen=True)
class PlainScorer:
    policy: Policy
    temperature: float
    wanted: Wanted

    def score(self, groups: Sequence[TokenGroup], plan: LearningPlan, consume: Consumer) -> float:
        clock = ReferenceClock(self.policy)
        with overriding(self.policy.checkpointed_blocks() if plan.checkpointing else {}):
            for number, (prompt, completions) in enumerate(groups):
                rows = max(1, plan.micro_batch_tokens // (len(prompt) + max(map(len, completions))))
                for start in range(0, len(completions), rows):
                    part, reference = TokenGroup(prompt, completions[start : start + rows]), None
                    if self.wanted.reference:
                        with clock.running():
                            reference = self._outputs(*part).logprobs
                    indices = [(number, start + row) for row in range(len(part.completions))]
                    consume(indices, self._outputs(*part)._replace(reference=reference))
        return clock.seconds

    def _outputs(self, prompt_ids: TokenIds, completions: Sequence[TokenIds]) -> Outputs:
        """Rows are padded on the right, where a causal model cannot see it."""
        model, longest = self.policy.causal_lm, max(map(len, completions))
        ids = self.policy.tensor(
            [prompt_ids + each + (0,) * (longest - len(each)) for each in completions]
        )
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        inputs = ids[:, :-1]
        logits = model(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            use_cache=False,
            **({"logits_to_keep": longest} if trims else {}),
        ).logits[:, -longest:]
        logprobs = (logits.float() / self.temperature).log_softmax(-1)

        def unpadded(rows: Tensor) -> Tensor:
            return torch.cat([row[: len(c)] for row, c in zip(rows, completions, strict=True)])

        picked = unpadded(logprobs.gather(-1, ids[:, -longest:, None])[..., 0])
        if not self.wanted.entropies:
            return Outputs(picked)
        return Outputs(picked, unpadded(-(logprobs.exp() * logprobs).sum(-1)))


@dataclass(frozen=True)
class PlainGenerator:
    policy: Policy

    def generate(
        self, sequences: Sequence[Sequence[TokenSequence]], plan: SamplingPlan, progress: Progress
    ) -> None:
        def prompt_length(sequence: TokenSequence) -> int:
            return len(sequence.request.prompt_ids)

        def report() -> None:
            done = sum(
                1 if d.finish_reason else len(d.ids) / d.request.max_tokens for d in everything
            )
            progress(sum(len(sequence.ids) for sequence in everything), done / len(everything))

        # Only prompts of one length share a batch, since a recurrent layer would read padding.
        everything = sorted(
            (sequence for group in sequences for sequence in group), key=prompt_length
        )
        for _, alike in groupby(everything, prompt_length):
            for rows in batches(alike, lambda _: 1, plan.width):
                self._generate(rows, report)

    def _generate(self, rows: Sequence[TokenSequence], report: Callable[[], None]) -> None:
        policy, model = self.policy, self.policy.causal_lm
        longest = max(row.request.max_tokens for row in rows)
        uniforms = iter(np.stack([np.resize(row.uniforms(), (longest, 2)) for row in rows], 1))

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Draw as the fast path does, and leave greedy `generate` no other choice."""
            draws = policy.tensor(next(uniforms), torch.float32)
            tokens, logprobs = choose_tokens(logits.float(), draws, rows[0].sampling)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.append(token, logprob)
            report()
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        def finished(*_: Any, **__: Any) -> Tensor:
            return policy.tensor([bool(row.finish_reason) for row in rows], torch.bool)

        ids = policy.tensor([row.request.prompt_ids for row in rows])
        # `generate` fills unset options from the model's own config: penalties, top-k and more.
        shipped, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                generation_config=GenerationConfig(max_new_tokens=longest, use_cache=True),
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([finished]),
            )
        finally:
            model.generation_config = shipped
