"""Matrix products, by oneDNN or by matmul.c. Neither is differentiable."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from groupwise.backends.pytorch.kernels.cpu.library import (
    Format,
    Struct,
    call,
    constant,
    dense,
    format_of,
    on_cpu,
)
from groupwise.backends.pytorch.kernels.operations import Matmul
from groupwise.backends.pytorch.kernels.operators import deliver


@dataclass(frozen=True)
class CompiledMatmul:
    bfloat16_format: Format
    """How a bfloat16 `b` is multiplied. A float32 one is always exact."""

    def __call__(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False
    ) -> Tensor:
        (rows, inner), (depth, columns) = on_cpu(a, torch.float32, torch.bfloat16).shape, b.shape
        assert depth == inner
        if not (rows and inner and columns):
            return deliver(a.new_zeros(rows, columns), a, out, add)
        left, product = a.float().contiguous(), out
        if product is None or product.dtype != torch.float32 or not product.is_contiguous():
            product = left.new_empty(rows, columns)
        assert product.shape == (rows, columns)
        sizes, adds = (rows, inner, columns), add and product is out
        how = format_of(b, self.bfloat16_format)
        call("matmul", product, _scratch(left), left, b, *b.stride(), *sizes, how, adds)
        return product if product is out else deliver(product, a, out, add)

    def adapted(
        self, a: Tensor, b: Tensor, down: Tensor, up: Tensor, scale: float, out: Tensor
    ) -> Tensor:
        """The `AdaptedMatmul` for float32 inputs and factors."""
        (rows, inner), (rank, columns) = a.shape, up.shape
        assert (b.shape, down.shape) == ((inner, columns), (inner, rank))
        assert out.shape == (rows, columns)
        assert out.is_contiguous()
        assert down.dtype == up.dtype == out.dtype == torch.float32
        a, narrow = dense(a), a.new_empty(rows, rank)
        if rows:
            factors = Struct(b, *b.stride(), down, *down.stride(), up, *up.stride())
            sizes, how = (rows, inner, columns, rank), format_of(b, self.bfloat16_format)
            call("adapted_matmul", out, narrow, _scratch(a), a, factors, *sizes, how, scale)
        return narrow


def _scratch(a: Tensor) -> Tensor:
    rows, inner = a.shape
    return a.new_empty(rows, inner + constant("spare_words"))


@dataclass(frozen=True)
class OneDnnMatmul:
    """Gives oneDNN the products whose `b` is of one type, and `otherwise` the rest."""

    dtype: torch.dtype
    otherwise: Matmul

    def __call__(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, *, add: bool = False
    ) -> Tensor:
        if b.dtype != self.dtype or min(b.shape) < _ONEDNN_WIDTH or not a.is_contiguous():
            return self.otherwise(a, b, out, add=add)
        rows = pad_rows(a.to(self.dtype))
        if self.dtype == torch.bfloat16:  # PyTorch's own operator goes to oneDNN in this type.
            product = rows @ b
        else:
            product = torch.ops.mkldnn._linear_pointwise(rows, b.T, None, "none", [], "")
        return deliver(product[: len(a)], a, out, add)


_ONEDNN_WIDTH = 64
"""A narrower matrix, such as a LoRA factor, is not worth a kernel of its own."""


def pad_rows(x: Tensor) -> Tensor:
    """oneDNN compiles and keeps most of a megabyte for each size it meets, so it meets few."""
    count = x.shape[-2]
    spare = -count % max(4, 2 ** count.bit_length() // 16)
    return F.pad(x, (0, 0, 0, spare)) if spare else x
