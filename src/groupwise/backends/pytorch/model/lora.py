"""A linear layer and its LoRA update as one autograd node, on the chosen matmul kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd import Function
from transformers.pytorch_utils import Conv1D

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.operations import LinearWeights, Matmul
from groupwise.backends.pytorch.model.storage import kind_of, stored_weight


@dataclass(frozen=True)
class Layer:
    """A linear layer, with the factors of its LoRA update if it has one."""

    base: nn.Linear | Conv1D
    kernels: Kernels
    down: Tensor | None = None
    """[rank, in]"""
    up: Tensor | None = None
    """[out, rank]"""
    scale: float = 0.0
    magnitude: Tensor | None = None
    """[out]: DoRA gives each row of the updated weight this length."""

    @cached_property
    def _stored(self) -> Tensor:
        return stored_weight(self.base)

    @property
    def weight(self) -> Tensor:
        """[out, in], as it is stored."""
        return self._stored.T if isinstance(self.base, Conv1D) else self._stored

    def base_forward(self, x: Tensor) -> Tensor:
        """Return [..., out] for `x` [..., in], without the LoRA update."""
        out: Tensor = _Linear.apply(self.kernels.matmul, x, self.weight, self.base.bias)
        return out

    def forward(
        self,
        *inputs: Tensor,
        combine: Callable[..., Tensor] | None = None,
        stretch: Tensor | None = None,
    ) -> Tensor:
        """Return [..., out] with the LoRA update, as PEFT computes it but in the input's type.

        With `combine`, the layer's input is `combine(*inputs)`, which the backward pass recomputes
        rather than saves. `stretch` is the result of `stretch()`, if that is already known.
        """
        assert self.down is not None
        assert self.up is not None
        factors = self.down.to(inputs[0].dtype), self.up.to(inputs[0].dtype)
        out: Tensor = _Adapted.apply(self, combine, *factors, *inputs)
        if self.magnitude is None:
            return out
        stretch = (self.stretch() if stretch is None else stretch).to(out.dtype)
        bias = self.base.bias
        return out * stretch if bias is None else (out - bias) * stretch + bias

    def adapted_product(
        self, a: Tensor, b: Tensor, down: Tensor, up: Tensor, out: Tensor
    ) -> Tensor:
        """An `AdaptedMatmul` at this layer's scale, in one kernel where there is one."""
        if self.kernels.adapted_matmul:
            return self.kernels.adapted_matmul(a, b, down, up, self.scale, out)
        matmul = self.kernels.matmul
        narrow = matmul(a, down).mul_(self.scale)
        matmul(narrow, up, matmul(a, b, out), add=True)
        return narrow

    def for_decoding(self) -> LinearWeights:
        up = None if self.up is None else self.up * self.scale
        stretch = None if self.magnitude is None else self.stretch()
        return LinearWeights(self.weight, self.down, up, stretch, self.base.bias)

    def merged(self) -> Tensor:
        """Return the weight [out, in] with the update merged in. The base is never written to."""
        if self.down is None or self.up is None:
            return self.weight
        merged = torch.addmm(self.weight, self.up, self.down, alpha=self.scale)
        if self.magnitude is None:
            return merged
        return merged.mul_((self.magnitude / merged.norm(dim=1))[:, None])

    def stretch(self) -> Tensor:
        """Return DoRA's factor [out] for each output."""
        assert self.magnitude is not None
        return self.magnitude / self._row_norms()

    @torch.no_grad()
    def _row_norms(self) -> Tensor:
        """Return the updated weight's row norms [out], without forming it. DoRA detaches them."""
        assert self.down is not None
        assert self.up is not None
        down, up = self.down.float(), self.up.float() * self.scale
        cross = 2 * self.kernels.matmul(down, self.weight.T).T + up @ (down @ down.T)
        base_norms = torch.linalg.vector_norm(self.weight, dim=1, dtype=torch.float32)
        norms: Tensor = (base_norms.square() + (cross * up).sum(1)).sqrt()
        return norms


def _output(x: Tensor, weight: Tensor) -> Tensor:
    # Made in its final shape: a model may write to it, which is forbidden for a view.
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.matmul, ctx.shape = matmul, x.shape
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[2] else None)
        out = _output(x, weight)
        matmul(_rows(x), weight.T, _rows(out))
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, x), gradient = ctx.saved_tensors, _rows(gradient)
        _, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            None,
            ctx.matmul(gradient, weight).view(ctx.shape) if needs_x else None,
            ctx.matmul(gradient.T, _rows(x)) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


class _Adapted(Function):
    """A LoRA layer that adds the update in place, forward and backward, as autograd would not."""

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, combine: Any, down: Tensor, up: Tensor, *inputs: Tensor
    ) -> Tensor:
        x = combine(*inputs) if combine else inputs[0]
        weight, bias = layer.weight, layer.base.bias
        out = _output(x, weight)
        low_rank = layer.adapted_product(_rows(x), weight.T, down.T, up.T, _rows(out))
        ctx.layer, ctx.combine = layer, combine
        ctx.save_for_backward(down, up, low_rank, *inputs)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        down, up, low_rank, *inputs = ctx.saved_tensors
        x = inputs[0]
        if ctx.combine:
            inputs = [saved.detach().requires_grad_() for saved in inputs]
            with torch.enable_grad():
                x = ctx.combine(*inputs)
        gradient, layer, matmul = _rows(gradient), ctx.layer, ctx.layer.kernels.matmul
        grad_inputs: Sequence[Tensor | None] = [None] * len(inputs)
        if any(ctx.needs_input_grad[4:]):
            grad_x = x.new_empty(x.shape)
            grad_low_rank = layer.adapted_product(gradient, layer.weight, up, down, _rows(grad_x))
            grad_inputs = torch.autograd.grad(x, inputs, grad_x) if ctx.combine else (grad_x,)
        else:
            grad_low_rank = matmul(gradient, up).mul_(layer.scale)
        grad_factors = matmul(grad_low_rank.T, _rows(x)), matmul(low_rank.T, gradient).T
        return None, None, *grad_factors, *grad_inputs


def _is_ordinary(module: Any) -> TypeGuard[nn.Linear | Conv1D]:
    """Return whether a module is an unquantised linear layer. The class alone does not tell."""
    return kind_of(module) in (nn.Linear, Conv1D) and type(stored_weight(module)) is nn.Parameter


def find_layers(root: nn.Module, kernels: Kernels) -> dict[nn.Module, Layer]:
    """Return the ordinary linear and LoRA layers under `root`. Others keep their stock forward."""
    if _is_ordinary(root):
        return {root: Layer(root, kernels)}
    if not isinstance(root, lora.LoraLayer):
        return {
            m: layer
            for child in root.children()
            for m, layer in find_layers(child, kernels).items()
        }
    if (
        type(root) is not lora.Linear
        or not _is_ordinary(root.base_layer)
        or any(type(kind).__name__ != "DoraLinearVariant" for kind in root.lora_variant.values())
        or root.merged
        or list(root.lora_A) != root.active_adapters[:1]
        or any(root.lora_bias.values())
        or any(parameter.requires_grad for parameter in root.base_layer.parameters())
    ):
        return {}
    (name,) = root.lora_A
    down, up = root.lora_A[name].weight, root.lora_B[name].weight
    magnitude = root.lora_magnitude_vector[name].weight if root.lora_variant else None
    return {root: Layer(root.base_layer, kernels, down, up, root.scaling[name], magnitude)}
