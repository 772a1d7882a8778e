"""The start-up check of Triton kernels: each must agree with PyTorch on the GPU that will run it.

PyTorch's results are computed in float64. A program may let float32 products round to TF32, and a
sound kernel would then differ from them. Nothing here imports Triton.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from groupwise.backends.pytorch.device import synchronize
from groupwise.backends.pytorch.kernels import Kernels
from groupwise.errors import UsageError, first_line

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2**-5}
"""How far a value may be off, as a share of its own size plus the typical size around it."""

Results = Tensor | Sequence[Tensor]


class Mismatch(Exception):
    """A kernel's result is not PyTorch's."""


@dataclass(frozen=True)
class Trial:
    """Where kernels are checked, and at which of the model's sizes: each compiles to other code."""

    device: torch.device
    dtype: torch.dtype
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 700
    _generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return standard normal values. The run's own random numbers are not drawn on."""
        return torch.randn(shape, generator=self._generator).to(self.device, dtype or self.dtype)

    def compare(
        self, kernel: Callable[..., Results], reference: Callable[..., Results], *inputs: Any
    ) -> None:
        """Raise `Mismatch` unless both give the same results for `inputs`, and the same gradients
        for those that require one. Each gets its own copies, and `reference`'s are in float64.
        """
        ours, theirs = [_copy(x) for x in inputs], [_copy(x, torch.float64) for x in inputs]
        with torch.enable_grad():
            actual, expected = _listed(kernel(*ours)), _listed(reference(*theirs))
        for pair in zip(actual, expected, strict=True):
            self.expect(*pair)
        if not _leaves(ours):
            return
        pairs = [(a, e) for a, e in zip(actual, expected, strict=True) if e.requires_grad]
        slopes = [self.random(*a.shape, dtype=a.dtype) for a, _ in pairs]
        found = torch.autograd.grad([a for a, _ in pairs], _leaves(ours), slopes)
        wanted = torch.autograd.grad([e for _, e in pairs], _leaves(theirs), slopes)
        for gradient, exact in zip(found, wanted, strict=True):
            self.expect(gradient, exact, "gradient")

    def expect(self, actual: Tensor, expected: Tensor, what: str = "result") -> None:
        """Raise `Mismatch` unless they agree: whole numbers exactly, others up to rounding."""
        if actual.shape != expected.shape:
            raise Mismatch(f"its {what} has the shape {[*actual.shape]}, not {[*expected.shape]}")
        room: Tensor | int = 0
        if expected.is_floating_point():
            actual, expected = actual.detach().float(), expected.detach().float()
            squares = expected.square()  # A large row has large errors, in its small values too.
            typical = squares.mean(-1, keepdim=True).maximum(squares.mean()).sqrt()
            room = TOLERANCE[self.dtype] * (expected.abs() + typical)
        gaps = (actual - expected).abs()
        if not (gaps <= room).all():  # Which a NaN fails too.
            raise Mismatch(f"its {what} differs from PyTorch's by {float(gaps.max()):.2g}")


def _copy(x: Any, dtype: torch.dtype | None = None) -> Any:
    if not isinstance(x, Tensor):
        return x
    copy = x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
    return copy.requires_grad_(x.requires_grad)


def _listed(results: Results) -> Sequence[Tensor]:
    return [results] if isinstance(results, Tensor) else results


def _leaves(inputs: Sequence[Any]) -> list[Tensor]:
    return [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]


@dataclass(frozen=True)
class Offer:
    """A kernel for one entry of the table. It is taken only if its check raises nothing."""

    entry: str
    """The name of a field of `Kernels`."""
    kernel: Any
    check: Callable[[Any, Trial], None]
    """Takes the kernel, and runs it forward and, if it has a backward pass, backward."""


def accept(kernels: Kernels, offers: Iterable[Offer], trial: Trial) -> Kernels:
    """Return the table with each offer that passes its check. The others are reported."""
    passed: dict[str, Any] = {}
    failed = []
    for offer in offers:
        try:
            offer.check(offer.kernel, trial)
            passed[offer.entry] = offer.kernel
        except Exception as error:  # The compiler, the assembler and the driver each have theirs.
            require_usable(trial.device)
            failed.append(offer.entry)
            log.warning(
                "The Triton kernel for %s failed its check on this GPU (%s). PyTorch's operators "
                "take its place, which is slower.",
                offer.entry,
                _cause(error),
            )
    if not passed:
        return kernels
    exceptions = f" (but not for {', '.join(failed)})" if failed else ""
    return replace(kernels, description=f"Triton kernels{exceptions}", **passed)


def require_usable(device: torch.device) -> None:
    """After some faults, such as an illegal address, CUDA refuses all that the process asks."""
    try:
        synchronize(device)
    except RuntimeError as error:
        raise UsageError(
            f"Checking the Triton kernels left the GPU unusable ({first_line(error)}). Start "
            "again with gpu_kernels=false."
        ) from error


def _cause(error: Exception) -> str:
    """Triton's compiler quotes the source first, and says what is wrong last."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()
