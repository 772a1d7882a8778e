"""The table's entries for CUDA.

Triton launches on the thread's current GPU, wherever the tensors are, and a new thread's is the
first. So each entry makes its tensors' GPU current.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from groupwise.backends.pytorch.device import is_out_of_memory
from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cuda.checks import TOLERANCE, Trial, accept
from groupwise.backends.pytorch.kernels.operations import Recorder, Step
from groupwise.errors import first_line

log = logging.getLogger(__name__)

LEAST_CAPABILITY = (8, 0)


def cuda_kernels(device: torch.device, *, can_capture: bool) -> Kernels:
    return Kernels(recorder=CudaGraphs(device) if can_capture else None)


def with_triton(kernels: Kernels, trial: Trial) -> Kernels:
    """Return the table with those Triton kernels that agree with PyTorch on this GPU."""
    if obstacle := _obstacle(trial):
        log.warning("Using PyTorch's operators, which are slower: the Triton kernels %s.", obstacle)
        return kernels
    from groupwise.backends.pytorch.kernels.cuda.offers import OFFERS

    with torch.cuda.device(trial.device):
        return accept(kernels, OFFERS, trial)


def _obstacle(trial: Trial) -> str | None:
    if not find_spec("triton"):
        return "need the package triton, which PyTorch's CUDA builds for Linux bring"
    if torch.version.hip or torch.cuda.get_device_capability(trial.device) < LEAST_CAPABILITY:
        return "need an NVIDIA GPU of compute capability 8.0 or more"
    if trial.dtype not in TOLERANCE:
        return "need dtype to be bfloat16 or float32"
    return None


class _RefusingToWait(TorchFunctionMode):
    """Raises before a call that would wait for the device, so that a capture can end cleanly.

    If CUDA itself refuses the call, PyTorch may leave its allocator capturing (pytorch#180395).
    """

    _WAITING = frozenset(
        {"__bool__", "__float__", "__index__", "__int__", "item", "nonzero", "tolist", "unique"}
    )

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", None)
        if name in self._WAITING and args and args[0].device == self._device:
            raise RuntimeError(f"its call to {name} waits for the GPU")
        return function(*args, **kwargs or {})


class CudaGraphs:
    """Records steps as CUDA graphs, which launch all of a step's kernels at once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._usable, self._has_captured = True, False

    def __call__(self) -> Recorder:
        pool = torch.cuda.graph_pool_handle()  # Steps never overlap, so they can share memory.
        # A stream of its own: an old graph's end frees its stream's cuBLAS workspace, even under
        # newer graphs (pytorch#193402).
        capturing = torch.cuda.Stream(self._device)

        def record(step: Step) -> Step:
            step()  # Also the warm-up that a capture needs. The capture itself runs nothing.
            if not self._usable:
                return step
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
            # Only the first is watched, since that slows every call.
            watch = nullcontext() if self._has_captured else _RefusingToWait(self._device)
            try:
                # In the default mode, a reward that used the GPU on another thread would fail it.
                capture = torch.cuda.graph(
                    graph, pool, capturing, capture_error_mode="thread_local"
                )
                with torch.cuda.device(self._device), capture, watch:
                    step()
            except RuntimeError as error:
                torch.cuda.set_stream(stream)  # A failed capture leaves its own stream current.
                if is_out_of_memory(error):
                    raise
                self._usable = False
                log.warning(
                    "This model's decoding step cannot be captured as a CUDA graph (%s), so "
                    "sampling will be slower.",
                    first_line(error),
                )
                return step
            self._has_captured = True
            return graph.replay

        return record
