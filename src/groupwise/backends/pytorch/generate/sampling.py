"""Draw a token from each row of logits, given the row's own random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from groupwise.backends.common.scheduling import BLOCK
from groupwise.types import Sampling


def choose_tokens(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """From logits [rows, vocabulary] and uniforms [rows, 2], tokens and log-probabilities [rows].

    The log-probability is the full softmax's after temperature, as the learner computes it.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = logits.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.max(-1, keepdim=True).indices
    elif sampling.top_k or sampling.top_p < 1:
        size = logits.shape[-1]
        top, ids = probabilities.topk(min(sampling.top_k or size, size))
        before = top.cumsum(-1) - top
        top = top * (before < sampling.top_p * top.sum(-1, keepdim=True))
        tokens = ids.gather(1, _draw(top, uniforms))
    else:
        tokens = _draw(probabilities, uniforms)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    if spare := -weights.shape[-1] % BLOCK:
        weights = F.pad(weights, (0, spare))
    blocks = weights.unflatten(-1, (-1, BLOCK))
    block = _invert_cdf(blocks.sum(-1), uniforms[:, :1])
    inside = blocks.gather(1, block[:, :, None].expand(-1, 1, BLOCK))[:, 0]
    return block * BLOCK + _invert_cdf(inside, uniforms[:, 1:])


def _invert_cdf(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.cumsum(-1)
    return torch.sum(cumulative[:, :-1] <= uniform * cumulative[:, -1:], -1, keepdim=True)
