"""The kernels in elementwise.c as functions of tensors, differentiable in their activations."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import Function

from groupwise.backends.pytorch.kernels.cpu.library import call, dense


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.shape[-1], x.shape[-1]


class _Kernel(Function):
    """`compute` is the forward pass. Its inputs from `first_saved` on are kept for `backward`."""

    compute: ClassVar[Callable[..., Tensor]]
    first_saved = 0

    @classmethod
    def forward(cls, ctx: Any, *inputs: Any) -> Tensor:
        saved = inputs[cls.first_saved :]
        ctx.save_for_backward(*(x for x in saved if isinstance(x, Tensor)))
        ctx.numbers = [x for x in saved if not isinstance(x, Tensor)]
        return cls.compute(*inputs)

    @classmethod
    def run(cls, *inputs: Any) -> Tensor:
        """Skips autograd's bookkeeping where it can: in decoding it outweighs the kernel."""
        function: Any = cls.apply if torch.is_grad_enabled() else cls.compute
        out: Tensor = function(*inputs)
        return out


class RmsNorm(_Kernel):
    """Over the last dimension, with a frozen weight."""

    @staticmethod
    def compute(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = x.new_empty(x.shape)
        call("rms_norm", out, dense(x), dense(weight), *_rows_and_width(x), epsilon)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        out, inputs = x.new_empty(x.shape), map(dense, (gradient, x, weight))
        call("rms_norm_backward", out, *inputs, *_rows_and_width(x), *ctx.numbers)
        return out, None, None


class Rotate(_Kernel):
    """Rotary positions for x [1, tokens, heads * dim], from cos and sin [1, tokens, dim]."""

    first_saved = 1  # The gradient does not depend on x.

    @staticmethod
    def compute(x: Tensor, cos: Tensor, sin: Tensor, sign: float) -> Tensor:
        out, (rows, width), dim = x.new_empty(x.shape), _rows_and_width(x), cos.shape[-1]
        assert (cos.shape[1], width % dim) == (rows, 0)
        call("rotate", out, *map(dense, (x, cos, sin)), rows, width, dim, sign)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return Rotate.compute(gradient, cos, sin, -ctx.numbers[0]), None, None, None


class SwiGlu(_Kernel):
    """silu(gate) * up."""

    @staticmethod
    def compute(gate: Tensor, up: Tensor) -> Tensor:
        assert gate.shape == up.shape
        out = gate.new_empty(gate.shape)
        call("swiglu", out, dense(gate), dense(up), *_rows_and_width(gate))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        out = gate.new_empty(gate.shape), up.new_empty(up.shape)
        call("swiglu_backward", *out, *map(dense, (gradient, gate, up)), *_rows_and_width(gate))
        return out


def softmax_slice(logits: Tensor, highest: Tensor, total: Tensor, temperature: float) -> Tensor:
    """The function of this name in `operators`. Not differentiable."""
    assert all(dense(x) is x for x in (logits, highest, total))
    assert highest.shape == total.shape == (len(logits), 1)
    decay = torch.empty_like(total)
    call("softmax_slice", decay, logits, highest, total, *logits.shape, temperature)
    return decay
