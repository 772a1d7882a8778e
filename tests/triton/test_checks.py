"""The start-up check takes a sound kernel and no other, and these tests' own tools work."""

import pytest
import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode

from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cuda import checks
from groupwise.backends.pytorch.kernels.cuda.checks import Mismatch, Offer, Trial, accept
from groupwise.backends.pytorch.kernels.cuda.offers import OFFERS
from groupwise.errors import UsageError
from tests.helpers import tiny


@triton.jit
def _product(a, b, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), input_precision="ieee"))


def multiply(a, b):
    out = torch.empty_like(a)
    _product[(1,)](a, b, out, len(a))
    return out


def check_product(kernel, trial):
    trial.compare(kernel, torch.mm, trial.random(16, 16), trial.random(16, 16))


PRODUCT = Offer("matmul", multiply, check_product)


def test_a_sound_kernel_is_taken_and_draws_none_of_the_runs_random_numbers(trial, caplog):
    before = torch.get_rng_state()
    kernels = accept(Kernels(), [PRODUCT], trial)
    assert (kernels.matmul, kernels.description, caplog.text) == (multiply, "Triton kernels", "")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("tl.load(b + at)", "tl.trans(tl.load(b + at))", "its result differs"),
        ('"ieee")', '"ieee") * float("nan")', "by nan"),
        ("tl.dot", "tl.no_such_thing", "no_such_thing"),
    ],
)
def test_a_wrong_or_broken_kernel_gives_way(trial, plant, caplog, right, wrong, said):
    plant(_product, right, wrong)
    assert accept(Kernels(), [PRODUCT], trial) == Kernels()
    assert "for matmul failed its check" in caplog.text
    assert said in caplog.text


def test_tf32_passes_for_bfloat16_only(trial, plant):
    plant(_product, "ieee", "tf32")
    taken = accept(Kernels(), [PRODUCT], trial).matmul is multiply
    assert taken == (trial.dtype == torch.bfloat16)


class ProductsInTf32(TorchFunctionMode):
    """What `torch.set_float32_matmul_precision("high")` does on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(x):
            return x + ((x.detach().view(torch.int32) & -(2**13)).view(x.dtype) - x.detach())

        if "matmul" in function.__name__ and args[0].dtype == torch.float32:
            args = map(rounded, args)
        return function(*args, **kwargs or {})


def test_sound_kernels_pass_in_a_program_that_allows_tf32(caplog):
    trial = Trial(torch.device("cpu"), torch.float32, hidden=16, heads=1, kv_heads=1, head_dim=16)
    with ProductsInTf32():
        assert (accept(Kernels(), OFFERS, trial).description, caplog.text) == ("Triton kernels", "")


def test_a_large_row_may_have_larger_errors_than_the_others():
    trial, expected = Trial(torch.device("cpu"), torch.bfloat16, 1, 1, 1, 1), torch.ones(400, 2)
    expected[0] = torch.tensor([20.0, 0.0])
    errors = torch.zeros_like(expected)
    errors[0, 1] = 0.1
    trial.expect(expected + errors, expected)
    with pytest.raises(Mismatch):
        trial.expect(expected + errors.flip(0), expected)


def test_a_wrong_gradient_fails_that_kernel_alone(trial, caplog):
    def check(kernel, trial):
        trial.compare(kernel, torch.mul, trial.random(9).requires_grad_(), trial.random(9))

    wrong = Offer("swiglu", lambda a, b: a.detach() * b + (a - a.detach()), check)
    kernels = accept(Kernels(), [wrong, PRODUCT], trial)
    assert kernels == Kernels("Triton kernels (but not for swiglu)", multiply)
    assert "its gradient differs" in caplog.text


def test_a_fault_that_ruins_the_gpu_names_the_remedy(trial, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(checks, "synchronize", fault)
    with pytest.raises(UsageError, match=r"illegal memory access.*gpu_kernels=false"):
        accept(Kernels(), [Offer("matmul", multiply, fault)], trial)


@pytest.mark.parametrize("wanted", [True, False])
def test_switched_off_no_kernel_is_tried(monkeypatch, wanted):
    tried = []
    monkeypatch.setattr(
        "groupwise.backends.pytorch.probe.checked_kernels", lambda p: tried.append(p) or p.kernels
    )
    tiny.backend(cpu_kernels=False, gpu_kernels=wanted)
    assert bool(tried) == wanted
