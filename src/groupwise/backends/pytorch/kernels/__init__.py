"""The table of operations that the fast path runs on.

Its defaults are PyTorch's operators. `cpu/` and `cuda/` each replace the entries that they have a
faster kernel for. Nothing in this package knows the model or the cache that calls it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from groupwise.backends.pytorch.kernels import operators, sampling
from groupwise.backends.pytorch.kernels.operations import (
    AdaptedMatmul,
    BlockWeights,
    DeltaTree,
    LinearWeights,
    Matmul,
    PagedAttention,
    PagedBlocks,
    Recorder,
    TargetLogprobs,
    TreeAttention,
)
from groupwise.backends.pytorch.kernels.paged_attention import SharedPagesAttention


@dataclass(frozen=True)
class Kernels:
    """Where an entry is None, the model's own code runs."""

    description: str = ""
    matmul: Matmul = operators.torch_matmul
    """For the many rows of a prefill or of learning."""
    adapted_matmul: AdaptedMatmul | None = None
    decode_linear: Callable[[LinearWeights], Callable[[Tensor], Tensor]] | None = None
    """Prepares a linear layer, with its LoRA update, for the few rows of a decoding step."""
    paged_attention: Callable[[], PagedAttention] = SharedPagesAttention
    decode_blocks: Callable[[Sequence[BlockWeights]], PagedBlocks] | None = None
    """Prepares all of a model's blocks for decoding, attention included."""
    choose_tokens: Callable[..., tuple[Tensor, Tensor]] = sampling.choose_tokens
    tree_attention: TreeAttention | None = None
    delta_step: Callable[..., Tensor] = operators.delta_step
    delta_tree: DeltaTree | None = None
    convolve: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    swiglu: Callable[[Tensor, Tensor], Tensor] | None = None
    rms_norm: Callable[[Tensor, Tensor, float], Tensor] | None = None
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    softmax_slice: Callable[[Tensor, Tensor, Tensor, float], Tensor] = operators.softmax_slice
    target_logprobs: TargetLogprobs | None = None
    recorder: Callable[[], Recorder] | None = None
    """Makes the recorder for one run of decoding steps, on a device that can replay them."""
