"""The start-up checks of the kernels for decoding, on ragged shapes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from groupwise.backends.pytorch.kernels import sampling
from groupwise.backends.pytorch.kernels.cuda.checks import Trial
from groupwise.backends.pytorch.kernels.cuda.decode_attention import PieceTables, Reader, attend
from groupwise.backends.pytorch.kernels.cuda.decode_linear import Projection, add_and_norm, swiglu
from groupwise.backends.pytorch.kernels.cuda.decode_rotary import rotate_and_store
from groupwise.backends.pytorch.kernels.operations import LinearWeights, Variant
from groupwise.types import SamplingParams

EPSILON = 0.1
"""Large enough to show if it is left out."""


def check_blocks(_: object, trial: Trial) -> None:
    """Check the kernels one by one. The probe of the whole model checks how they are joined."""
    with torch.no_grad():
        check_mlp(trial)
        check_rotary(trial)
        check_attention(trial)


def random_layer(trial: Trial, outputs: int, inputs: int, rank: int) -> LinearWeights:
    """With a rank, it has a LoRA update, a stretch and a bias."""
    weight = trial.random(outputs, inputs) / inputs**0.5
    if not rank:
        return LinearWeights(weight)
    down, up = trial.random(rank, inputs) / inputs**0.5, trial.random(outputs, rank) / rank**0.5
    return LinearWeights(weight, down, up, 1 + trial.random(outputs) / 8, trial.random(outputs))


def _linear(x: Tensor, layer: LinearWeights) -> Tensor:
    weight, down, up, stretch, bias = (None if w is None else w.double() for w in layer)
    assert weight is not None
    out = x.double() @ weight.T
    if down is None or up is None or stretch is None or bias is None:
        return out
    return (out + x.double() @ down.T @ up.T) * stretch + bias


def _norm(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x.double(), gain.shape, gain.double(), EPSILON)


def check_mlp(trial: Trial, rows: int = 67, inner: int = 80) -> None:
    hidden, gain = trial.hidden, 1 + trial.random(trial.hidden) / 4
    gate, up = random_layer(trial, inner, hidden, 0), random_layer(trial, inner, hidden, 20)
    down = random_layer(trial, hidden, inner, 4)
    start = 2 * trial.random(rows, hidden, dtype=torch.float32)

    residual, normed = add_and_norm(start, None, gain, EPSILON)
    trial.expect(normed.weighted, start * gain, "norm")
    gated = swiglu(Projection([gate, up])(normed))
    # From the rounded input, or its errors would take up most of the tolerance.
    x = normed.weighted * (start.square().mean(1, keepdim=True) + EPSILON).rsqrt()
    # A product of two rounded factors is off by a share of the larger, however small it is itself.
    factors = _linear(x, gate), _linear(x, up)
    size = 1 + factors[0].abs() + factors[1].abs()
    trial.expect(gated / size, F.silu(factors[0]) * factors[1] / size, "SwiGLU")

    residual, normed = add_and_norm(residual, Projection([down])(gated), gain, EPSILON)
    expected = start + _linear(gated, down)
    trial.expect(residual, expected, "residual")
    trial.expect(normed.weighted, expected * gain, "norm")
    trial.expect(normed.squares.sum(1), expected.square().sum(1), "norm")


def check_rotary(trial: Trial, rows: int = 19) -> None:
    dim, counts = trial.head_dim, (trial.heads, trial.kv_heads, trial.kv_heads)
    layers = [
        random_layer(trial, heads * dim, trial.hidden, rank)
        for heads, rank in zip(counts, (4, 0, 8), strict=True)
    ]
    x, angles = trial.random(rows, trial.hidden), trial.random(rows, dim // 2).repeat(1, 2)
    cos, sin, product = angles.cos(), angles.sin(), Projection(layers)(x)
    writes = 2 * torch.arange(rows, device=trial.device).flip(0)

    def rotated(y: Tensor) -> Tensor:
        first, second = y.chunk(2, -1)
        return y * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    for gains in (None, 1 + trial.random(2, dim) / 4):
        query, key, value = (_linear(x, layer).view(rows, -1, dim) for layer in layers)
        if gains is not None:
            query, key = _norm(query, gains[0]), _norm(key, gains[1])
        cache = trial.random(2, trial.kv_heads, 2 * rows + 1, dim)
        expected = cache.double()
        expected[:, :, writes] = torch.stack([rotated(key), value]).transpose(1, 2)
        queries = rotate_and_store(product, gains, EPSILON, cos, sin, cache[0], cache[1], writes)
        trial.expect(queries, rotated(query), "query")
        trial.expect(cache, expected, "KV cache")


def check_attention(trial: Trial, own: Sequence[int] = (3, 300, 70, 9, 4)) -> None:
    """Rows of two prompts with a common start, scattered over the cache, and an idle row."""
    free = np.random.default_rng(0).permutation(120 + sum(own))
    common, first, second, *owns = np.split(free, np.cumsum([37, 70, 13, *own[:-1]]))
    prompts = np.concatenate([common, first]), np.concatenate([common, second])
    readers = [Reader(prompts[number % 2], slots) for number, slots in enumerate(owns)]
    seen = [np.concatenate(reader)[:-2] for reader in readers]  # The last are for later steps.
    rows, group = len(readers) + 1, trial.heads // trial.kv_heads
    tables = [torch.as_tensor(t, device=trial.device) for t in PieceTables(group)(readers, rows)]
    positions = torch.tensor([*(len(slots) - 1 for slots in seen), 0], device=trial.device)
    queries = 2 * trial.random(rows, trial.heads, trial.head_dim)
    cache = trial.random(2, trial.kv_heads, len(free), trial.head_dim)

    for window in (None, 50):
        variant = Variant(trial.head_dim**-0.5, window, None, None)
        out = attend(queries, cache[0], cache[1], positions, tables, variant)
        expected = torch.zeros_like(queries, dtype=torch.float64)
        for row, slots in enumerate(seen):
            visible = slots[-(window or len(slots)) :].tolist()
            keys, values = cache[:, :, visible].double().repeat_interleave(group, 1)
            scores = queries[row, :, None].double() @ keys.mT * variant.scale
            expected[row] = (scores.softmax(-1) @ values)[:, 0]
        trial.expect(out, expected.flatten(1), "attention")


def check_sampling(choose_tokens: Callable[..., tuple[Tensor, Tensor]], trial: Trial) -> None:
    trial = replace(trial, dtype=torch.float32)  # As logits always are.
    uncut = [SamplingParams(1, temperature) for temperature in (0.0, 0.7, 1.0, 1.5)]
    cuts = (0.0, 5, 1.0), (0.7, 5, 1.0), (3.0, 300, 1.0), (3.0, 0, 0.6), (1.5, 200, 0.5)
    cut = [SamplingParams(1, heat, top_k=top_k, top_p=top_p) for heat, top_k, top_p in cuts]
    for rows in (uncut, uncut + 2 * cut):
        settings = torch.as_tensor(sampling.settings_of(rows), device=trial.device)
        logits, uniforms = 3 * trial.random(len(rows), trial.vocabulary), trial.random(len(rows), 2)
        inputs = logits, torch.special.ndtr(uniforms), settings, sampling.Methods.of(rows)
        trial.compare(choose_tokens, sampling.choose_tokens, *inputs)
