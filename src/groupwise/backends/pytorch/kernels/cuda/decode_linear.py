"""A decoding step's linear layers, with their LoRA updates and the operations between them.

The weights are read where they lie. One launch multiplies by several layers' matrices and by their
LoRA `down`. Whichever kernel reads that `Product` next adds the rest: `up`, DoRA's stretch, bias.

Sizes are arguments, and tiles are fixed. So no batch size or rank compiles anything new, and the
code that was checked at start-up is the code that runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from groupwise.backends.pytorch.kernels.operations import LinearWeights

TILE = tl.constexpr(64)
"""The side of a product's tile, and the columns that its reader takes at a time."""
ROWS = tl.constexpr(16)
"""The rows that a product's reader takes at a time. `tl.dot` takes no fewer."""
RANKS = tl.constexpr(16)
MOST_SPLITS = tl.constexpr(8)
BUSY_PROGRAMS = 256
"""About two for each multiprocessor of an H100. A product with fewer tiles splits its sums."""


class Product(NamedTuple):
    """A kernel takes it as one argument, for `read_product`."""

    sums: Tensor
    """Float32 [splits, rows, outputs + layers * rank], to be added up over the splits."""
    up: Tensor
    """[rank, outputs]"""
    affine: Tensor
    """Float32 [2, outputs]: the stretch and the bias."""
    size: int
    """That of `sums`. With the number of splits in its place, a 1 would compile a new kernel."""
    outputs: int
    rank: int
    width: int
    """That of a row of `sums`."""


class Normed(NamedTuple):
    """An RMS norm that lacks only each row's factor, which the next product applies.

    So no program needs a whole row.
    """

    weighted: Tensor
    """[rows, hidden]"""
    squares: Tensor
    """Float32 [rows, tiles]: each tile's sum of squares."""
    epsilon: float


class Projection:
    """Up to three linear layers that read the same input."""

    def __init__(self, layers: Sequence[LinearWeights]) -> None:
        self._weights = [layer.weight for layer in layers]
        self._widths = [len(weight) for weight in self._weights]
        like, outputs = self._weights[0], sum(self._widths)
        most = max(0 if layer.down is None else len(layer.down) for layer in layers)
        self._rank = rank = triton.cdiv(most, RANKS.value) * RANKS.value
        # Never empty, since a kernel's pointers must be real even where it follows none.
        self._down = like.new_zeros(len(layers), rank or 1, like.shape[1])
        self._up = like.new_zeros(rank or 1, outputs)
        self._affine = like.new_zeros(2, outputs, dtype=torch.float32)
        ups, affines = self._up.split(self._widths, 1), self._affine.split(self._widths, 1)
        for layer, down, up, affine in zip(layers, self._down, ups, affines, strict=True):
            if layer.down is not None and layer.up is not None:
                down[: len(layer.down)], up[: len(layer.down)] = layer.down, layer.up.T
            affine[0] = 1 if layer.stretch is None else layer.stretch
            affine[1] = 0 if layer.bias is None else layer.bias

    def __call__(self, source: Tensor | Normed) -> Product:
        x, squares, epsilon = source if isinstance(source, Normed) else (source, None, 0.0)
        (rows, inputs), absent = x.shape, 3 - len(self._weights)
        matrices = [*self._weights, *[self._down] * absent, self._down]
        widths = [*self._widths, *[0] * absent, len(self._weights) * self._rank]
        tiles = _tiles(rows), sum(map(_tiles, widths))
        wanted = min(triton.cdiv(BUSY_PROGRAMS, tiles[0] * tiles[1]), MOST_SPLITS.value)
        depth = triton.cdiv(_tiles(inputs), wanted) * TILE.value
        splits = triton.cdiv(inputs, depth)
        sums = x.new_empty(splits, rows, sum(widths), dtype=torch.float32)
        _project[(*tiles, splits)](
            *(sums, x, squares, epsilon, rows, inputs, depth, *matrices, *widths),
            SQUARES=1 if squares is None else triton.next_power_of_2(squares.shape[1]),
            num_stages=4 if x.itemsize == 2 else 2,
        )
        outputs = sum(self._widths)
        return Product(sums, self._up, self._affine, sums.numel(), outputs, self._rank, sum(widths))


def _tiles(size: int) -> int:
    return -(-size // int(TILE.value))


@triton.jit
def _move_on(
    tile: tl.tensor,
    start: tl.tensor,
    matrix: tl.tensor,
    width: tl.tensor,
    next_matrix: tl.tensor,
    next_width: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """If a tile lies beyond this matrix, count it from the start of the next."""
    if tile >= tl.cdiv(width, TILE):
        tile -= tl.cdiv(width, TILE)
        start += width
        matrix = next_matrix
        width = next_width
    return tile, start, matrix, width


@triton.jit(do_not_specialize=["rows"])
def _project(
    sums: tl.tensor,
    x: tl.tensor,
    squares: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    depth: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    down: tl.tensor,
    first_width: tl.tensor,
    second_width: tl.tensor,
    third_width: tl.tensor,
    ranks: tl.tensor,
    SQUARES: tl.constexpr,
) -> None:
    tile, start, split = tl.program_id(1), tl.zeros([], tl.int32), tl.program_id(2)
    tile, start, matrix, width = _move_on(tile, start, first, first_width, second, second_width)
    tile, start, matrix, width = _move_on(tile, start, matrix, width, third, third_width)
    tile, start, matrix, width = _move_on(tile, start, matrix, width, down, ranks)
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tile * TILE + tl.arange(0, TILE)[None, :]

    total = tl.zeros([TILE, TILE], tl.float32)
    for offset in range(split * depth, tl.minimum((split + 1) * depth, inputs), TILE):
        across, along = offset + tl.arange(0, TILE)[None, :], offset + tl.arange(0, TILE)[:, None]
        a = tl.load(x + row * inputs + across, (row < rows) & (across < inputs), 0.0)
        b = tl.load(matrix + column * inputs + along, (column < width) & (along < inputs), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if squares is not None:
        each, count = tl.arange(0, SQUARES)[None, :], tl.cdiv(inputs, TILE)
        parts = tl.load(squares + row * count + each, (row < rows) & (each < count), 0.0)
        total *= tl.rsqrt(tl.sum(parts, 1) / inputs + epsilon)[:, None]
    at = (split * rows + row) * (first_width + second_width + third_width + ranks) + start + column
    tl.store(sums + at, total, (row < rows) & (column < width))


@triton.jit
def _add_splits(at: tl.tensor, inside: tl.tensor, size: tl.tensor, stride: tl.tensor) -> tl.tensor:
    start = tl.arange(0, MOST_SPLITS)[:, None, None] * stride
    parts = tl.load(at[None, :, :] + start, inside[None, :, :] & (start < size), 0.0)
    return tl.sum(parts, 0)


@triton.jit
def read_product(
    product: tl.tuple, rows: tl.tensor, layer: tl.tensor, column: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """Return float32 outputs for this program's rows, and for columns [1, n] of one layer.

    They are zero where a column is not `wanted`.
    """
    sums, up, affine, size, outputs, rank, width = product
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    sums += row * width
    total = _add_splits(sums + column, (row < rows) & wanted, size, rows * width)
    for offset in range(0, rank, RANKS):
        across = outputs + layer * rank + offset + tl.arange(0, RANKS)[None, :]
        low = _add_splits(sums + across, row < rows, size, rows * width)
        b = tl.load(up + (offset + tl.arange(0, RANKS)[:, None]) * outputs + column, wanted, 0.0)
        total = tl.dot(low.to(b.dtype), b, total, input_precision="ieee")
    stretch = tl.load(affine + column, wanted, 0.0)
    return total * stretch + tl.load(affine + outputs + column, wanted, 0.0)


def add_and_norm(
    residual: Tensor, update: Product | None, gain: Tensor, epsilon: float
) -> tuple[Tensor, Normed]:
    """Return the float32 `residual` [rows, hidden] plus `update`, and the RMS norm of that."""
    (rows, hidden), out = residual.shape, torch.empty_like(residual)
    weighted, squares = gain.new_empty(rows, hidden), residual.new_empty(rows, _tiles(hidden))
    _add_and_norm[triton.cdiv(rows, ROWS.value), _tiles(hidden)](
        out, weighted, squares, residual, gain, rows, hidden, update
    )
    return out, Normed(weighted, squares, epsilon)


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    out: tl.tensor,
    weighted: tl.tensor,
    squares: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    hidden: tl.tensor,
    update: tl.tuple,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    at, wanted = row * hidden + column, column < hidden
    x = tl.load(residual + at, (row < rows) & wanted, 0.0)
    if update is not None:
        x += read_product(update, rows, 0, column, wanted)
    tl.store(out + at, x, (row < rows) & wanted)
    tl.store(weighted + at, x * tl.load(gain + column, wanted, 0.0), (row < rows) & wanted)
    squares += row * tl.num_programs(1) + tl.program_id(1)
    tl.store(squares, tl.sum(x * x, 1)[:, None], row < rows)


def swiglu(product: Product) -> Tensor:
    """Return silu(gate) * up, from the product of those two layers."""
    rows, inner = product.sums.shape[1], product.outputs // 2
    out = product.up.new_empty(rows, inner)
    _swiglu[triton.cdiv(rows, ROWS.value), _tiles(inner)](out, rows, inner, product)
    return out


@triton.jit(do_not_specialize=["rows"])
def _swiglu(out: tl.tensor, rows: tl.tensor, inner: tl.tensor, product: tl.tuple) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    wanted = column < inner
    gate = read_product(product, rows, 0, column, wanted)
    value = read_product(product, rows, 1, inner + column, wanted)
    tl.store(out + row * inner + column, gate * tl.sigmoid(gate) * value, (row < rows) & wanted)
