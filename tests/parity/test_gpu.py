"""What only a real GPU can check. Without one, these are skipped."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from groupwise import Config
from groupwise.backends import load_backend
from groupwise.backends.common.packing import shape_of_groups
from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cuda import with_triton
from groupwise.backends.pytorch.kernels.cuda.checks import Trial
from groupwise.backends.pytorch.kernels.operations import tree_places
from tests.helpers import tiny
from tests.helpers.task import assert_learned, digits

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs CUDA or MPS")
HAS_TRITON = (
    DEVICE == "cuda" and not torch.version.hip and torch.cuda.get_device_capability()[0] >= 8
)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs an NVIDIA GPU from Ampere on")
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
    assert gpu.model.fast
    assert not HAS_TRITON or gpu.model.policy.kernels.description == "Triton kernels"
    groups = tiny.random_groups(random.Random(0), (90, 140, 6), longest=260)
    for backend in (gpu, cpu):
        backend.learner.forward_backward(groups)
    expected = tiny.gradients(cpu)
    assert (tiny.gradients(gpu).cpu() - expected).norm() < tolerance * expected.norm()


@kinds
@dtypes
def test_sampled_logprobs_equal_the_cpus(kind, dtype, tolerance, caplog):
    gpu, cpu = backends(kind, dtype)
    prompts = [group.prompt.ids for group in tiny.random_groups(random.Random(0))]
    sampled = tiny.sample(gpu, prompts, count=8, max_tokens=200, stop_below=2)
    assert "cannot be captured" not in caplog.text
    for prompt, group in zip(prompts, sampled, strict=True):
        for completion in group:
            expected = tiny.own_logprobs(cpu.model.policy.model, prompt, completion.ids)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA graphs")
def test_a_step_that_cannot_be_captured_leaves_the_gpu_usable(caplog):
    def hook(module, inputs, output):
        assert output.isfinite().all()

    gpu, _ = backends("llama", "bfloat16")
    gpu.model.policy.blocks[0].mlp.register_forward_hook(hook)
    tiny.sample(gpu, [(5, 6, 7)])
    assert "cannot be captured" in caplog.text
    torch.rand(2**24, device="cuda")
    held = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held


@needs_triton
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_the_second_gpu_samples_from_any_thread():
    gpu = tiny.backend(tiny.model().to("cuda:1"), dtype="bfloat16")
    assert gpu.model.policy.kernels.description == "Triton kernels"
    with ThreadPoolExecutor() as pool:
        assert pool.submit(tiny.sample, gpu, [(5, 6, 7)]).result() == tiny.sample(gpu, [(5, 6, 7)])


@pytest.fixture(scope="module")
def of_7b():
    """A trial at Qwen2.5-7B's sizes, and the kernels that pass it."""
    trial = Trial(torch.device("cuda", 0), torch.bfloat16, 3584, 28, 4, 128, 152_064)
    return trial, with_triton(Kernels(), trial)


@needs_triton
def test_every_kernel_passes_its_check_at_a_real_models_sizes(of_7b):
    assert of_7b[1].description == "Triton kernels"


@needs_triton
def test_attentions_gradients_are_the_same_each_time(of_7b):
    trial, kernels = of_7b
    paths = [range(start, start + 500) for start in range(0, 4000, 500)]
    places = tree_places(150, paths, [*range(150, 650)] * 8)
    shapes = (28, 4000), (4, 4150), (4, 4150)
    inputs = [trial.random(1, *shape, 128).requires_grad_() for shape in shapes]

    def gradients():
        out = kernels.tree_attention(*inputs, places, 0.1, None)
        return torch.cat([x.flatten() for x in torch.autograd.grad(out, inputs, inputs[0])])

    assert torch.equal(gradients(), gradients())


@needs_triton
def test_a_step_stays_within_its_memory_plan():
    model = tiny.model("qwen2", hidden_size=512, intermediate_size=2048, vocab_size=32_000)
    gpu = tiny.backend(model, device="cuda", dtype="bfloat16", beta=0.1)
    groups = tiny.random_groups(random.Random(0), (200, 300), size=8, longest=700)
    plan = gpu.model.planner.learning(shape_of_groups([group.tokens for group in groups]))
    gpu.learner.forward_backward(groups)  # cuBLAS keeps the workspaces that this makes.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gpu.learner.forward_backward(groups)
    assert torch.cuda.max_memory_allocated() - before < plan.memory


@pytest.mark.parametrize("tuning", ["lora", "dora", "full"])
def test_a_run_learns_across_a_resume(train, tuning):
    options = {"rewards": [digits], "group_size": 16, "beta": 0.001, "backend": "pytorch"}
    train(steps=10, tuning=tuning, **options)
    assert_learned(train(steps=30, resume=True, tuning=tuning, **options))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs NCCL")
@pytest.mark.parametrize("tuning", ["lora", "full"])
@dtypes
def test_fsdp_on_one_gpu_learns_saves_and_loads(model_folder, tuning, dtype, tolerance, tmp_path):
    def build(**options):
        config = Config(model=model_folder, tuning=tuning, beta=0.1, **options)
        return load_backend(config, among_ranks=config.sharding == "fsdp")

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    try:
        sharded, cpu = build(sharding="fsdp", dtype=dtype), build(device="cpu")
        groups = tiny.random_groups(random.Random(0), (90, 140, 6), longest=260)
        ours, theirs = (tiny.step(each, groups, 1e-3) for each in (sharded, cpu))
        assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=tolerance)
        sampled = tiny.sample(sharded, [(5, 6, 7)])

        sharded.learner.save_state(tmp_path)
        sharded.learner.save_result(tmp_path / "result")
        tiny.step(sharded, groups, 1e-1)
        for each in (sharded, cpu):
            each.learner.load_state(tmp_path)
        assert torch.equal(tiny.weights(sharded).cpu(), tiny.weights(cpu))
        assert tiny.sample(sharded, [(5, 6, 7)]) == sampled
    finally:
        torch.distributed.destroy_process_group()
