"""When and how a decoding step is captured. These are the decisions alone, made with no GPU."""

from contextlib import nullcontext
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from groupwise.backends.pytorch.kernels.cuda import cuda_kernels
from groupwise.backends.pytorch.model.experts import can_capture_experts
from tests.helpers import tiny

GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("kind", "dtype", "capability", "captures"),
    [
        ("llama", torch.float32, (7, 5), True),
        ("qwen3_moe", torch.bfloat16, (8, 0), False),
        ("qwen3_moe", torch.bfloat16, (8, 9), False),
        ("qwen3_moe", torch.bfloat16, (9, 0), True),
        ("qwen3_moe", torch.bfloat16, (10, 0), True),
        ("qwen3_moe", torch.bfloat16, (12, 0), False),
        ("qwen3_moe", torch.float32, (9, 0), False),
    ],
)
def test_experts_are_captured_only_where_grouped_mm_has_a_kernel(kind, dtype, capability, captures):
    can_capture = can_capture_experts(tiny.model(kind).to(dtype), capability)
    assert bool(cuda_kernels(GPU, can_capture=can_capture).recorder) == captures


def test_a_loop_over_the_experts_is_never_captured():
    eager = tiny.model("qwen3_moe").bfloat16()
    eager.set_experts_implementation("eager")
    adapted = tiny.backend("qwen3_moe", lora_experts=True).model.policy.causal_lm.bfloat16()
    assert not can_capture_experts(eager, (9, 0))
    assert not can_capture_experts(adapted, (9, 0))


@pytest.fixture
def graph(monkeypatch):
    graph = create_autospec(torch.cuda.graph)  # It keeps PyTorch's own signature.
    graph.return_value.__exit__.return_value = None
    monkeypatch.setattr(torch.cuda, "graph", graph)
    for name in ("graph_pool_handle", "Stream", "CUDAGraph", "current_stream", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return graph


def test_a_capture_leaves_other_threads_free_to_use_the_gpu(graph):
    cuda_kernels(GPU, can_capture=True).recorder()(lambda: None)
    assert graph.call_args.kwargs["capture_error_mode"] == "thread_local"


@pytest.mark.parametrize("waits", [False, True])
def test_a_step_that_would_wait_is_stopped_before_it_spoils_the_capture(graph, caplog, waits):
    """Here the CPU stands for the GPU."""

    def hook(module, inputs, output):
        assert not waits or output.isfinite().all()

    def record_once(step):
        raise InterruptedError(record(step) is step)

    backend = tiny.backend(cpu_kernels=False)
    backend.model.policy.blocks[0].mlp.register_forward_hook(hook)
    record = cuda_kernels(torch.device("cpu"), can_capture=True).recorder()
    runner = backend.sampler.scheduler.runner
    runner.burst, runner.recorder = 2, lambda: record_once
    with pytest.raises(InterruptedError, match=str(waits)):
        tiny.sample(backend, [(5, 6, 7)])
    assert ("__bool__ waits for the GPU" in caplog.text) == waits
