"""The output head, a slice at a time, so that whole logits never exist."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from groupwise.backends.common.memory_model import FLOAT32
from groupwise.backends.pytorch.kernels import operators
from groupwise.backends.pytorch.kernels.operations import Matmul, TargetLogprobs
from groupwise.backends.pytorch.model.masks import MaskTable
from groupwise.backends.pytorch.model.policy import Policy
from groupwise.backends.pytorch.model.storage import stored_weight

BANNED_LOGIT = -1e9
"""It has no probability. It is finite, so that a slice with no allowed token gives no NaN."""


@dataclass(frozen=True)
class Head:
    """The output layer, with the scale and the soft cap that the model applies to its logits."""

    linear: nn.Linear
    scale: float = 1.0
    cap: float | None = None
    matmul: Matmul = operators.torch_matmul
    kernel: TargetLogprobs | None = None
    softmax_slice: Callable[[Tensor, Tensor, Tensor, float], Tensor] = operators.softmax_slice
    masks: MaskTable | None = None
    """If given, each row's softmax is over the tokens that its mask allows."""
    subset: tuple[Tensor, Tensor | None] | None = None
    """The weight and the bias of a few tokens, which then stand for the whole vocabulary."""

    @classmethod
    def of(cls, policy: Policy) -> "Head":
        def setting(name: str) -> Any:
            return getattr(policy.config, name, None)

        scale = (setting("logit_scale") or 1.0) / (setting("logits_scaling") or 1.0)
        linear, kernels = policy.causal_lm.get_output_embeddings(), policy.kernels
        cap = setting("final_logit_softcapping")
        return cls(
            linear, scale, cap, kernels.matmul, kernels.target_logprobs, kernels.softmax_slice
        )

    @property
    def weight(self) -> Tensor:
        """[vocabulary, hidden], as it is stored."""
        return self.subset[0] if self.subset else stored_weight(self.linear)

    @property
    def bias(self) -> Tensor | None:
        return self.subset[1] if self.subset else self.linear.bias

    def among(self, tokens: Tensor) -> "Head":
        """Return the head of these tokens alone, numbered from 0. Gradients reach the whole one."""
        bias = None if self.bias is None else self.bias.index_select(0, tokens)
        return replace(self, subset=(self.weight.index_select(0, tokens), bias), kernel=None)

    @property
    def trains(self) -> bool:
        return any(parameter.requires_grad for parameter in self.linear.parameters())

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits [rows, vocabulary] for [rows, hidden]. Not differentiable."""
        return self._finish(self.linear(hidden))

    def slices(self, hidden: Tensor, chunk: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the vocabulary with their logits [rows, slice], `chunk` at a time."""
        weight, bias = self.weight, self.bias
        columns = max(1, chunk // len(hidden))
        for start in range(0, len(weight), columns):
            part = slice(start, start + columns)
            raw = self.matmul(hidden, weight[part].T)
            logits = self._finish(raw if bias is None else raw.add_(bias[part]))
            if self.masks:
                logits.masked_fill_(self.masks.banned(start, logits.shape[1]), BANNED_LOGIT)
            yield part, logits

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, chunk: int) -> Tensor:
        """Return the log-probabilities [tokens] of `targets`, differentiable in `hidden`.

        A token's log-probability depends on its own hidden state alone, so its derivative is one
        more vector per token. Taking it while the logits are at hand saves computing them again
        in the backward pass, whatever the objective. About `chunk` logits exist at a time.
        """
        with torch.no_grad():
            if self.kernel and not (self.masks and self.cap):  # Its cap would undo a mask.
                values, slopes = self._by_rows(self.kernel, hidden, targets, temperature, chunk)
            else:
                values, slopes = self._sweep(hidden, targets[:, None], temperature, chunk)
        if slopes is None:
            return values
        # The second term is exactly zero, and has `slopes` as its gradient.
        return values + ((hidden - hidden.detach()) * slopes).sum(-1)

    def _by_rows(
        self,
        kernel: TargetLogprobs,
        hidden: Tensor,
        targets: Tensor,
        temperature: float,
        chunk: int,
    ) -> tuple[Tensor, Tensor | None]:
        """Return what `_sweep` does, from a few tokens' whole rows of logits at a time.

        The kernel works in place, so one buffer can take the room of two of the plan's three
        float32 chunks. The more rows it has, the less often the head's weight is read.
        """
        weight, bias, derive = self.weight, self.bias, hidden.requires_grad
        rows = max(1, 2 * chunk * FLOAT32 // (len(weight) * hidden.itemsize))
        buffer = hidden.new_empty(min(rows, len(hidden)), len(weight))
        values = torch.empty_like(targets, dtype=torch.float32)
        slopes = torch.empty_like(hidden, dtype=torch.float32) if derive else None
        for start in range(0, len(hidden), rows):
            part = slice(start, start + rows)
            raw = self.matmul(hidden[part], weight.T, buffer[: len(hidden) - start])
            if bias is not None:
                raw.add_(bias)
            if self.masks:
                masks = MaskTable(self.masks.bits, self.masks.rows[part])
                raw.masked_fill_(masks.banned(0, len(weight)), -torch.inf)
            values[part] = kernel(raw, targets[part], self.scale, self.cap, temperature, derive)
            if slopes is not None:
                self.matmul(raw, weight, slopes[part])
        return values, None if slopes is None else slopes.mul_(self.scale / temperature)

    def _sweep(
        self, hidden: Tensor, targets: Tensor, temperature: float, chunk: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the log-probabilities [tokens] and, if needed, their gradients [tokens, hidden].

        This is an online softmax over the vocabulary, as flash attention makes over keys. `targets`
        is [tokens, 1].
        """
        weight = self.weight
        picked = torch.zeros_like(targets, dtype=torch.float32)
        total, highest = torch.zeros_like(picked), torch.full_like(picked, -torch.inf)
        # The sum of the head's rows, each weighted as it is in `total`.
        mixture = torch.zeros_like(hidden, dtype=torch.float32) if hidden.requires_grad else None

        for part, logits in self.slices(hidden, chunk):
            place = (targets - part.start).clamp(0, logits.shape[1] - 1)
            picked = torch.where(targets >= part.start, logits.gather(1, place), picked)
            damping = self.damping(logits) if mixture is not None and self.cap else None
            decay = self.softmax_slice(logits, highest, total, temperature)
            if mixture is not None:
                weights = logits if damping is None else logits.mul_(damping)
                self.matmul(weights, weight[part], mixture.mul_(decay), add=True)

        values = ((picked - highest) / temperature - total.log())[:, 0]
        if mixture is None:
            return values, None
        target_rows = weight[targets[:, 0]].float() * self.damping(picked)
        return values, (target_rows - mixture / total) * (self.scale / temperature)

    def _finish(self, raw: Tensor) -> Tensor:
        logits = raw.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.cap:
            logits.div_(self.cap).tanh_().mul_(self.cap)
        return logits

    def damping(self, logits: Tensor) -> Tensor | float:
        """Return the soft cap's derivative, given the capped logits."""
        return (1 - (logits / self.cap).square()).clamp_(min=0) if self.cap else 1.0
