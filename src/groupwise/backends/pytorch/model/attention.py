"""The attention function that Groupwise registers with transformers.

The model's own code does everything else. It passes a `Layout` through as a keyword, and the
layout decides which keys each query meets.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from groupwise.backends.pytorch.model.mixers import mixer_forwards
from groupwise.backends.pytorch.model.policy import Policy, overriding

NAME = "groupwise"
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which plans anew for every shape, and here no two calls have the same."""


@dataclass(frozen=True)
class Variant:
    """How one layer's attention differs from the textbook's."""

    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None
    """[heads]: a logit that takes probability but has no value."""

    def probabilities(self, scores: Tensor, bias: Tensor) -> Tensor:
        """The softmax of float32 `scores` [batch, heads, queries, keys] under an additive mask."""
        if self.softcap:
            logits = bias + torch.tanh(scores * (self.scale / self.softcap)) * self.softcap
        else:
            logits = torch.add(bias, scores, alpha=self.scale)
        if self.sinks is None:
            return logits.softmax(-1)
        sinks = self.sinks.view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
        return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1]


class Layout(Protocol):
    """For a hybrid model, it is a `RecurrentLayout` too."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, variant: Variant
    ) -> Tensor:
        """From [1, heads, tokens, dim] each, the output as [1, tokens, heads, dim]."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible`, else very negative; finite, so that an idle row gives no NaN."""
    hidden = torch.finfo(dtype).min / 2
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, hidden)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    groupwise_layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    variant = Variant(scale, sliding_window, softcap, s_aux)
    return groupwise_layout.attend(module.layer_idx, query, key, value, variant), None


AttentionInterface.register(NAME, _attention)


@contextmanager
def grouped_attention(policy: Policy) -> Iterator[None]:
    """Route all mixing of tokens to layouts. A checkpointed backward pass must run inside too."""
    previous = policy.config._attn_implementation
    policy.config._attn_implementation = NAME
    try:
        with sdpa_kernel(_KERNELS), overriding(mixer_forwards(policy)):
            yield
    finally:
        policy.config._attn_implementation = previous


def run_blocks(policy: Policy, ids: Tensor, positions: Tensor, layout: Layout) -> Tensor:
    """From ids and positions [tokens], the head's input [tokens, hidden]."""
    output = policy.causal_lm.base_model(
        input_ids=ids[None], position_ids=positions[None], use_cache=False, groupwise_layout=layout
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden
