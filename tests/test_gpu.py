"""What only a real GPU can check. Without one, these are skipped."""

import random

import pytest
import torch

from tests import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = [
    pytest.mark.skipif(DEVICE is None, reason="needs CUDA or MPS"),
    pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gemma2", "gpt2"]),
    pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)]),
]


def backends(kind, dtype):
    def build(**options):
        return tiny.backend(tiny.model(kind, initializer_range=0.05), beta=0.1, **options)

    return build(device=DEVICE, dtype=dtype), build(fast_path=False)


def test_gradients_equal_the_cpus(kind, dtype, tolerance):
    gpu, cpu = backends(kind, dtype)
    assert gpu.fast
    groups = tiny.random_groups(random.Random(0), (90, 140, 6), longest=260)
    for backend in (gpu, cpu):
        backend.learner.accumulate(groups)
    expected = tiny.gradients(cpu)
    assert (tiny.gradients(gpu).cpu() - expected).norm() < tolerance * expected.norm()


def test_sampled_logprobs_equal_the_cpus(kind, dtype, tolerance, caplog):
    gpu, cpu = backends(kind, dtype)
    prompts = [group.prompt_ids for group in tiny.random_groups(random.Random(0))]
    sampled = tiny.sample(gpu, prompts, count=8, max_tokens=200, stop_below=2)
    assert "cannot be captured" not in caplog.text
    for prompt, group in zip(prompts, sampled, strict=True):
        for completion in group:
            expected = tiny.own_logprobs(cpu.policy.model, prompt, completion.ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)
