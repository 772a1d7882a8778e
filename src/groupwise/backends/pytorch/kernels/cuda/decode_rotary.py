"""From a decoding step's product to its queries, and to new keys and values in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from groupwise.backends.pytorch.kernels.cuda.decode_linear import ROWS, Product, read_product


def rotate_and_store(
    product: Product,
    gains: Tensor | None,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    writes: Tensor,
) -> Tensor:
    """Return queries [rows, heads, dim], and fill the slots `writes` of [kv heads, slots, dim].

    `gains` [2, dim] are those of the queries' and the keys' RMS norms. `cos` and `sin` are
    [rows, dim], with equal halves.
    """
    rows, (kv_heads, capacity, dim) = len(writes), keys.shape
    heads = product.outputs // dim - 2 * kv_heads
    queries = keys.new_empty(rows, heads, dim)
    _rotate_and_store[triton.cdiv(rows, ROWS.value), heads + 2 * kv_heads](
        *(queries, keys, values, writes, capacity, gains, epsilon, cos, sin, rows, product),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HALF=max(16, triton.next_power_of_2(dim // 2)),
    )
    return queries


@triton.jit(do_not_specialize=["capacity", "rows"])
def _rotate_and_store(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    writes: tl.tensor,
    capacity: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rows: tl.tensor,
    product: tl.tuple,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    kind = (head >= HEADS).to(tl.int32) + (head >= HEADS + KV_HEADS).to(tl.int32)  # Q, K or V.
    d = tl.arange(0, HALF)[None, :]
    wanted, left, right = d < DIM // 2, head * DIM + d, head * DIM + DIM // 2 + d
    inside = (row < rows) & wanted
    x = read_product(product, rows, kind, left, wanted)
    y = read_product(product, rows, kind, right, wanted)

    if kind < 2:
        if gains is not None:
            factor = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + epsilon)[:, None]
            x *= factor * tl.load(gains + kind * DIM + d, wanted, 0.0)
            y *= factor * tl.load(gains + kind * DIM + DIM // 2 + d, wanted, 0.0)
        c, s = tl.load(cos + row * DIM + d, inside, 0.0), tl.load(sin + row * DIM + d, inside, 0.0)
        x, y = x * c - y * s, y * c + x * s

    if kind == 0:
        target = queries + (row * HEADS + head) * DIM
    else:
        kv_head = ((head - HEADS) % KV_HEADS).to(tl.int64)  # A layer may have over 2^31 numbers.
        place = (kv_head * capacity + tl.load(writes + row, row < rows, 0)) * DIM
        target = keys + place if kind == 1 else values + place
    tl.store(target + d, x, inside)
    tl.store(target + DIM // 2 + d, y, inside)
