"""The operations that the fast path can run faster than PyTorch's own operators do.

`choosing.py` picks a kernel for each, by the number type and the CPU's instruction set. Those in
`csrc/` are compiled for the machine at start-up.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from groupwise.backends.pytorch.kernels.decode import DecodeAttention
from groupwise.backends.pytorch.kernels.delta import DeltaTree
from groupwise.backends.pytorch.kernels.linear import DecodeLinear, LinearWeights
from groupwise.backends.pytorch.kernels.matmul import Matmul, torch_matmul
from groupwise.backends.pytorch.kernels.tree import TreeAttention


@dataclass(frozen=True)
class Kernels:
    """Where an operation is None, the model's own code or PyTorch's operator runs."""

    description: str = ""
    matmul: Matmul = torch_matmul
    """For the many rows of a prefill or of learning."""
    decode_linear: Callable[[LinearWeights], DecodeLinear] | None = None
    decode_attention: type[DecodeAttention] | None = None
    tree_attention: TreeAttention | None = None
    delta_step: Callable[..., Tensor] | None = None
    delta_tree: DeltaTree | None = None
    convolve: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
