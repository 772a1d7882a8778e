"""`choose_tokens` in two launches, which read the logits once and write no probabilities.

The same random numbers give the same tokens as in PyTorch's. Where a row has top-k or top-p,
`torch.topk` puts the likeliest in order first, since the draw is defined on that order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from groupwise.backends.pytorch.kernels.sampling import Methods
from groupwise.backends.sampler import DRAW_BLOCK

BLOCK = tl.constexpr(DRAW_BLOCK)
BLOCKS_AT_ONCE = tl.constexpr(32)
LOWEST = tl.constexpr(-1e30)
"""The peak of a block with no possible token. It is finite, so that no difference is NaN."""


def choose_tokens(
    logits: Tensor, uniforms: Tensor, settings: Tensor, methods: Methods
) -> tuple[Tensor, Tensor]:
    logits, uniforms, settings = (x.contiguous() for x in (logits, uniforms, settings))
    rows, vocabulary = logits.shape
    tokens, logprobs = logits.new_empty(rows, dtype=torch.long), logits.new_empty(rows)
    blocks = _summarize(logits, settings, is_sorted=False)
    top, ids, top_blocks = logits, tokens, blocks  # With no cut, these are not read.
    if methods.widest_cut:
        top, ids = logits.topk(min(methods.widest_cut, vocabulary))
        top_blocks = _summarize(top, settings, is_sorted=True)
    with torch.cuda.device_of(logits):
        _choose[(rows,)](
            *(tokens, logprobs, uniforms, settings, logits, blocks, vocabulary),
            *(top, top_blocks, top.shape[1], ids),
            BLOCKS=max(16, triton.next_power_of_2(blocks.shape[1])),
        )
    return tokens, logprobs


def _summarize(logits: Tensor, settings: Tensor, *, is_sorted: bool) -> Tensor:
    """Return [rows, blocks, 2]: each block's highest logit, and its weight relative to that."""
    rows, width = logits.shape
    blocks = logits.new_empty(rows, triton.cdiv(width, DRAW_BLOCK), 2)
    grid = rows, triton.cdiv(blocks.shape[1], BLOCKS_AT_ONCE.value)
    with torch.cuda.device_of(logits):
        _summarize_blocks[grid](blocks, logits, settings, width, is_sorted)
    return blocks


@triton.jit
def _temperature(settings: tl.tensor) -> tl.tensor:
    """A greedy row's log-probability is that at a temperature of 1."""
    temperature = tl.load(settings)
    return tl.where(temperature == 0, 1.0, temperature)


@triton.jit
def _top_k(settings: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.load(settings + 1), width.to(tl.float32)).to(tl.int32)


@triton.jit(do_not_specialize=["width"])
def _summarize_blocks(
    blocks: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    width: tl.tensor,
    IS_SORTED: tl.constexpr,
) -> None:
    row, count = tl.program_id(0).to(tl.int64), tl.cdiv(width, BLOCK)
    settings += row * 3
    limit = _top_k(settings, width) if IS_SORTED else width
    block = tl.program_id(1) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + row * width + token, token < limit, float("-inf"))
    peak = tl.maximum(tl.max(x, 1), LOWEST)
    weight = tl.sum(tl.exp((x - peak[:, None]) / _temperature(settings)), 1)
    tl.store(blocks + (row * count + block) * 2, peak, block < count)
    tl.store(blocks + (row * count + block) * 2 + 1, weight, block < count)


@triton.jit
def _weigh_blocks(
    blocks: tl.tensor, row: tl.tensor, width: tl.tensor, temperature: tl.tensor, block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the blocks' peaks, and their weights relative to the highest."""
    count = tl.cdiv(width, BLOCK)
    peaks = tl.load(blocks + (row * count + block) * 2, block < count, LOWEST)
    weights = tl.load(blocks + (row * count + block) * 2 + 1, block < count, 0.0)
    return peaks, weights * tl.exp((peaks - tl.max(peaks, 0)) / temperature)


@triton.jit
def _weigh_tokens(
    logits: tl.tensor, block: tl.tensor, limit: tl.tensor, peak: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return tl.exp((tl.load(logits + token, token < limit, float("-inf")) - peak) / temperature)


@triton.jit
def _reached(weights: tl.tensor, mass: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the index at which the running sum passes `mass`. Never one that has no weight."""
    before = tl.cumsum(weights, 0) - weights
    return tl.max(tl.where((weights > 0) & (before <= mass), index, 0), 0)


@triton.jit
def _draw(
    logits: tl.tensor,
    weights: tl.tensor,
    block: tl.tensor,
    limit: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    uniforms: tl.tensor,
) -> tl.tensor:
    chosen = _reached(weights, tl.load(uniforms) * tl.sum(weights, 0), block)
    inside = _weigh_tokens(logits, chosen, limit, peak, temperature)
    mass = tl.load(uniforms + 1) * tl.sum(inside, 0)
    return chosen * BLOCK + _reached(inside, mass, tl.arange(0, BLOCK))


@triton.jit(do_not_specialize=["vocabulary", "top_width"])
def _choose(
    tokens: tl.tensor,
    logprobs: tl.tensor,
    uniforms: tl.tensor,
    settings: tl.tensor,
    logits: tl.tensor,
    blocks: tl.tensor,
    vocabulary: tl.tensor,
    top: tl.tensor,
    top_blocks: tl.tensor,
    top_width: tl.tensor,
    ids: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    row, block, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    settings += row * 3
    uniforms += row * 2
    logits += row * vocabulary
    temperature = _temperature(settings)
    peaks, weights = _weigh_blocks(blocks, row, vocabulary, temperature, block)
    peak = tl.max(peaks, 0)

    if tl.load(settings) == 0:
        start = tl.min(tl.where(peaks == peak, block, BLOCKS), 0) * BLOCK
        x = tl.load(logits + start + lane, start + lane < vocabulary, float("-inf"))
        # If the logits are NaN, none is the peak. The next step must still get a real id.
        token = tl.min(tl.where(x == peak, start + lane, vocabulary - 1), 0)
    elif tl.load(settings + 1) == 0:
        token = _draw(logits, weights, block, vocabulary, peak, temperature, uniforms)
    else:
        ordered, limit = top + row * top_width, _top_k(settings, top_width)
        _, kept = _weigh_blocks(top_blocks, row, top_width, temperature, block)
        # Top-p keeps each token that has less than this before it. They end in the block `last`.
        mass = tl.load(settings + 2) * tl.sum(kept, 0)
        last = _reached(kept, mass, block)
        mass -= tl.sum(tl.where(block < last, kept, 0.0), 0)
        edge = _weigh_tokens(ordered, last, limit, peak, temperature)
        stays = tl.cumsum(edge, 0) - edge < mass
        limit = tl.minimum(limit, last * BLOCK + tl.sum(stays.to(tl.int32), 0))
        rest = tl.sum(tl.where(stays, edge, 0.0), 0)
        kept = tl.where(block < last, kept, tl.where(block == last, rest, 0.0))
        place = _draw(ordered, kept, block, limit, peak, temperature, uniforms)
        token = tl.load(ids + row * top_width + place).to(tl.int32)

    logprob = (tl.load(logits + token) - peak) / temperature - tl.log(tl.sum(weights, 0))
    tl.store(tokens + row, token)
    tl.store(logprobs + row, logprob)
