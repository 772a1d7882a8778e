"""What only a real GPU can check. Without one, these are skipped."""

import random

import pytest
import torch

from tests import tiny
from tests.task import assert_learned, digits

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs CUDA or MPS")
kinds = pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gemma2", "gpt2"])
dtypes = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])


def backends(kind, dtype):
    def build(**options):
        return tiny.backend(tiny.model(kind, initializer_range=0.05), beta=0.1, **options)

    return build(device=DEVICE, dtype=dtype), build(fast_path=False)


@kinds
@dtypes
def test_gradients_equal_the_cpus(kind, dtype, tolerance):
    gpu, cpu = backends(kind, dtype)
    assert gpu.fast
    groups = tiny.random_groups(random.Random(0), (90, 140, 6), longest=260)
    for backend in (gpu, cpu):
        backend.learner.accumulate(groups)
    expected = tiny.gradients(cpu)
    assert (tiny.gradients(gpu).cpu() - expected).norm() < tolerance * expected.norm()


@kinds
@dtypes
def test_sampled_logprobs_equal_the_cpus(kind, dtype, tolerance, caplog):
    gpu, cpu = backends(kind, dtype)
    prompts = [group.prompt_ids for group in tiny.random_groups(random.Random(0))]
    sampled = tiny.sample(gpu, prompts, count=8, max_tokens=200, stop_below=2)
    assert "cannot be captured" not in caplog.text
    for prompt, group in zip(prompts, sampled, strict=True):
        for completion in group:
            expected = tiny.own_logprobs(cpu.policy.model, prompt, completion.ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("tuning", ["lora", "dora", "full"])
def test_a_run_learns_across_a_resume(train, tuning):
    options = {"rewards": [digits], "group_size": 16, "beta": 0.001, "backend": "pytorch"}
    train(steps=10, tuning=tuning, **options)
    assert_learned(train(steps=30, resume=True, tuning=tuning, **options))
