"""Flash attention, forward and backward, for tokens that form a tree after a common past.

Tokens come in depth-first order, so a key is seen by the run of tokens from its own to the end of
its subtree. The host lists the pairs of blocks that can see each other, once for all layers, and
the kernels visit only those. Every output has one writer, so gradients are deterministic.

In the kernels, queries are [tokens, heads, dim] and keys and values [kv heads, keys, dim].
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function
from torch.utils.weak import WeakIdKeyDictionary

_SIZES = ["tokens", "keys", "window"]
"""These differ from call to call. Triton would compile again for a 1 or a multiple of 16."""
_LOG2_E = tl.constexpr(1.4426950408889634)


class BlockLists(NamedTuple):
    """Block i meets the blocks `partners[starts[i] : starts[i + 1]]`."""

    starts: Tensor
    partners: Tensor

    @classmethod
    def of(cls, meets: Tensor, device: torch.device) -> "BlockLists":
        starts = F.pad(meets.sum(1).cumsum(0), (1, 0))
        return cls(*(x.int().contiguous().to(device) for x in (starts, meets.nonzero()[:, 1])))


class Schedule(NamedTuple):
    places: Tensor
    by_query: BlockLists
    by_key: BlockLists


def blocks_that_meet(places: Tensor, tokens: int, window: int, block: int) -> Tensor:
    """Return [query blocks, key blocks], which is false only where no query sees any key."""

    def highest(values: Tensor) -> Tensor:
        padded = torch.cat([values, values[-1:].expand(-len(values) % block)])
        return padded.view(-1, block).amax(1)

    past, (positions, reach) = len(places) - tokens, places.T
    first_query = torch.arange(0, tokens, block)[:, None]
    first_key = torch.arange(0, len(places), block) - past
    least_distance = -highest(-positions[past:])[:, None] - highest(positions)
    is_earlier = first_key < first_query + block
    return is_earlier & (first_query < highest(reach)) & (least_distance < window)


_schedules = WeakIdKeyDictionary()
"""By the `places` that a pass gives to all its layers. An entry goes when the pass is over."""


def _schedule(
    places: Tensor, tokens: int, window: int, block: int, device: torch.device
) -> Schedule:
    known: dict[tuple[Any, ...], Schedule] = _schedules.setdefault(places, {})
    if (key := (tokens, window, block, device)) not in known:
        meets = blocks_that_meet(places, tokens, window, block)
        lists = BlockLists.of(meets, device), BlockLists.of(meets.T, device)
        known[key] = Schedule(places.to(device, copy=True), *lists)
    return known[key]


def _tiling(query: Tensor, key: Tensor) -> dict[str, int]:
    """Return the kernels' constants. Up to a `dim` of 256, they fit sm_89's shared memory."""
    _, heads, dim = query.shape
    width = max(16, triton.next_power_of_2(dim))  # tl.dot takes nothing smaller.
    # Exact float32 products use no tensor cores, and need many more registers.
    block = min(64, (8192 if query.itemsize == 2 else 2048) // width)
    return {
        "HEADS": heads,
        "GROUP": heads // len(key),
        "DIM": dim,
        "WIDTH": width,
        "BLOCK": max(16, block),
        "num_warps": 4,
        "num_stages": 2,
    }


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, places: Tensor, scale: float, window: int | None
) -> Tensor:
    """Shapes are as in `F.scaled_dot_product_attention`, with a batch of one and grouped heads."""
    assert key.shape == value.shape == (1, key.shape[1], len(places), query.shape[3])
    # Unlike indexing, squeezing has a gradient that needs no copy.
    inputs = (x.squeeze(0).contiguous() for x in (query.transpose(1, 2), key, value))
    out: Tensor = _TreeAttention.apply(*inputs, places, float(scale), window or len(places))
    return out[None].transpose(1, 2)


class _TreeAttention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        places: Tensor,
        scale: float,
        window: int,
    ) -> Tensor:
        (tokens, heads, _), tiling = query.shape, _tiling(query, key)
        schedule = _schedule(places, tokens, window, tiling["BLOCK"], query.device)
        shared = schedule.places, tokens, len(places), window, scale
        out, logsums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
        with torch.cuda.device_of(query):
            _forward[triton.cdiv(tokens, tiling["BLOCK"]), heads](
                out, logsums, query, key, value, *schedule.by_query, *shared, **tiling
            )
        ctx.save_for_backward(out, logsums, query, key, value)
        ctx.schedule, ctx.shared, ctx.tiling = schedule, shared, tiling
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        out, logsums, query, key, value = ctx.saved_tensors
        (tokens, heads, dim), (kv_heads, keys, _) = query.shape, key.shape
        schedule, shared, tiling = ctx.schedule, ctx.shared, ctx.tiling
        to_query, deltas = torch.empty_like(query), torch.empty_like(logsums)
        # Each query head gets its own share. Every token sees the prompt's keys, and one program
        # for a whole group of heads would run on long after the others.
        shares = [key.new_empty(kv_heads, heads // kv_heads, keys, dim) for _ in range(2)]
        inputs = gradient.contiguous(), logsums, deltas, query, key, value
        with torch.cuda.device_of(query):
            _backward_to_queries[triton.cdiv(tokens, tiling["BLOCK"]), heads](
                to_query, out, *inputs, *schedule.by_query, *shared, **tiling
            )
            _backward_to_keys[triton.cdiv(keys, tiling["BLOCK"]), heads](
                *shares, *inputs, *schedule.by_key, *shared, **tiling
            )
        return to_query, *(share.sum(1) for share in shares), None, None, None


@triton.jit
def _tile(
    first: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets [BLOCK, WIDTH] of the rows from `first`, and which of them exist."""
    rows, columns = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    offsets = first.to(tl.int64) * STRIDE + (rows * STRIDE + columns)
    return offsets, (first + rows < count) & (columns < DIM)


@triton.jit
def _keys_and_values(
    key: tl.tensor,
    value: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    keys: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    at, exists = _tile(first, keys, DIM, DIM, WIDTH, BLOCK)
    start = kv_head * keys * DIM
    return tl.load(key + start + at, exists, 0.0), tl.load(value + start + at, exists, 0.0)


@triton.jit
def _visible(query: tl.tensor, key: tl.tensor, tree: tl.tuple) -> tl.tensor:
    """Return whether each query sees each key. One index is a row, and the other a column."""
    places, tokens, keys, window = tree
    past = keys - tokens
    query_position = tl.load(places + 2 * (past + query), query < tokens, 0)
    key_position = tl.load(places + 2 * key, key < keys, 0)
    reach = tl.load(places + 2 * key + 1, key < keys, 0)
    return (key - past <= query) & (query < reach) & (query_position - window < key_position)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's default would round float32 inputs to TF32's ten bits."""
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def _scores(a: tl.tensor, b: tl.tensor, scale: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """In base 2. The backward pass must find the very scores that the forward pass summed."""
    return tl.where(visible, _dot(a, tl.trans(b)) * (scale * _LOG2_E), -float("inf"))


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    out: tl.tensor,
    logsums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    partners: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of one head's queries. `logsums` [heads, tokens] are in base 2."""
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    at, exists = _tile(block * BLOCK, tokens, HEADS * DIM, DIM, WIDTH, BLOCK)
    q = tl.load(query + head * DIM + at, exists, 0.0)
    tree = places, tokens, keys, window

    # Finite, so that a query that has seen no key yet gives no NaN.
    highest = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    mixture = tl.zeros([BLOCK, WIDTH], tl.float32)
    for entry in range(tl.load(starts + block), tl.load(starts + block + 1)):
        first = tl.load(partners + entry) * BLOCK
        k, v = _keys_and_values(key, value, head // GROUP, first, keys, DIM, WIDTH, BLOCK)
        columns = first + tl.arange(0, BLOCK)
        scores = _scores(q, k, scale, _visible(rows[:, None], columns[None, :], tree))
        previous = highest
        highest = tl.maximum(previous, tl.max(scores, 1))
        decay, weights = tl.exp2(previous - highest), tl.exp2(scores - highest[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixture = mixture * decay[:, None] + _dot(weights, v)

    total = tl.where(rows < tokens, total, 1.0)
    tl.store(out + head * DIM + at, mixture / total[:, None], exists)
    tl.store(logsums + head * tokens + rows, highest + tl.log2(total), rows < tokens)


@triton.jit(do_not_specialize=_SIZES)
def _backward_to_queries(
    to_query: tl.tensor,
    out: tl.tensor,
    gradient: tl.tensor,
    logsums: tl.tensor,
    deltas: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    partners: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of one head's queries. It also writes `deltas`: each output times its gradient."""
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    at, exists = _tile(block * BLOCK, tokens, HEADS * DIM, DIM, WIDTH, BLOCK)
    q = tl.load(query + head * DIM + at, exists, 0.0)
    to_out = tl.load(gradient + head * DIM + at, exists, 0.0)
    output = tl.load(out + head * DIM + at, exists, 0.0)
    delta = tl.sum(output.to(tl.float32) * to_out.to(tl.float32), 1)
    tl.store(deltas + head * tokens + rows, delta, rows < tokens)
    logsum = tl.load(logsums + head * tokens + rows, rows < tokens, 0.0)
    tree = places, tokens, keys, window

    to_q = tl.zeros([BLOCK, WIDTH], tl.float32)
    for entry in range(tl.load(starts + block), tl.load(starts + block + 1)):
        first = tl.load(partners + entry) * BLOCK
        k, v = _keys_and_values(key, value, head // GROUP, first, keys, DIM, WIDTH, BLOCK)
        columns = first + tl.arange(0, BLOCK)
        scores = _scores(q, k, scale, _visible(rows[:, None], columns[None, :], tree))
        weights = tl.exp2(scores - logsum[:, None])
        to_q += _dot(weights * (_dot(to_out, tl.trans(v)) - delta[:, None]), k)
    tl.store(to_query + head * DIM + at, to_q * scale, exists)


@triton.jit(do_not_specialize=_SIZES)
def _backward_to_keys(
    to_key: tl.tensor,
    to_value: tl.tensor,
    gradient: tl.tensor,
    logsums: tl.tensor,
    deltas: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    starts: tl.tensor,
    partners: tl.tensor,
    places: tl.tensor,
    tokens: tl.tensor,
    keys: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One query head's share [heads, keys, dim] in one block of keys. Scores are transposed."""
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    rows = block * BLOCK + tl.arange(0, BLOCK)
    at, exists = _tile(block * BLOCK, keys, DIM, DIM, WIDTH, BLOCK)
    k, v = _keys_and_values(key, value, head // GROUP, block * BLOCK, keys, DIM, WIDTH, BLOCK)
    tree = places, tokens, keys, window

    to_k = tl.zeros([BLOCK, WIDTH], tl.float32)
    to_v = tl.zeros([BLOCK, WIDTH], tl.float32)
    for entry in range(tl.load(starts + block), tl.load(starts + block + 1)):
        first = tl.load(partners + entry) * BLOCK
        query_at, query_exists = _tile(first, tokens, HEADS * DIM, DIM, WIDTH, BLOCK)
        q = tl.load(query + head * DIM + query_at, query_exists, 0.0)
        to_out = tl.load(gradient + head * DIM + query_at, query_exists, 0.0)
        columns = first + tl.arange(0, BLOCK)
        logsum = tl.load(logsums + head * tokens + columns, columns < tokens, 0.0)
        delta = tl.load(deltas + head * tokens + columns, columns < tokens, 0.0)
        scores = _scores(k, q, scale, _visible(columns[None, :], rows[:, None], tree))
        weights = tl.exp2(scores - logsum[None, :])
        to_v += _dot(weights, to_out)
        to_k += _dot(weights * (_dot(v, tl.trans(to_out)) - delta[None, :]), q)
    tl.store(to_key + head * keys * DIM + at, to_k * scale, exists)
    tl.store(to_value + head * keys * DIM + at, to_v, exists)
