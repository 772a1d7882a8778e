"""Draw a token from each row of logits: the one that PyTorch draws from the same numbers."""

import mlx.core as mx

from groupwise.backends.common.scheduling import BLOCK
from groupwise.types import Sampling


def choose_tokens(
    logits: mx.array, uniforms: mx.array, sampling: Sampling
) -> tuple[mx.array, mx.array]:
    """From logits [rows, vocabulary] and uniforms [rows, 2], tokens and log-probabilities [rows].

    The log-probability is the full softmax's after temperature, as the learner computes it.
    """
    logits = logits / (sampling.temperature or 1.0)
    logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    if sampling.temperature == 0:
        tokens = mx.argmax(logits, axis=-1, keepdims=True)
    elif sampling.top_k or sampling.top_p < 1:
        ids = mx.argsort(-logits, axis=-1)[:, : sampling.top_k or None]
        top = mx.exp(mx.take_along_axis(logprobs, ids, axis=1))
        before = mx.cumsum(top, axis=-1, inclusive=False)
        top = top * (before < sampling.top_p * top.sum(-1, keepdims=True))
        tokens = mx.take_along_axis(ids, _draw(top, uniforms), axis=1)
    else:
        tokens = _draw(mx.exp(logprobs), uniforms)
    return tokens[:, 0], mx.take_along_axis(logprobs, tokens, axis=1)[:, 0]


def _draw(weights: mx.array, uniforms: mx.array) -> mx.array:
    padded = mx.pad(weights, [(0, 0), (0, -weights.shape[-1] % BLOCK)])
    blocks = padded.reshape(len(weights), -1, BLOCK)
    block = _invert_cdf(blocks.sum(-1), uniforms[:, :1])
    inside = mx.take_along_axis(blocks, block[:, :, None], axis=1)[:, 0]
    return block * BLOCK + _invert_cdf(inside, uniforms[:, 1:])


def _invert_cdf(weights: mx.array, uniform: mx.array) -> mx.array:
    cumulative = mx.cumsum(weights, axis=-1)
    return mx.sum(cumulative[:, :-1] <= uniform * cumulative[:, -1:], axis=-1, keepdims=True)
