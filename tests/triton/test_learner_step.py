"""A whole learning step on the learner's kernels, against the plain path."""

import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from groupwise.backends.common import probe
from groupwise.backends.common.packing import shape_of_groups
from groupwise.backends.pytorch.kernels import Kernels
from groupwise.backends.pytorch.kernels.cuda.learner_offers import LEARNER_OFFERS
from groupwise.backends.pytorch.kernels.cuda.log_softmax import target_logprobs
from groupwise.backends.pytorch.model import policy
from groupwise.backends.pytorch.model.head import Head
from groupwise.backends.pytorch.model.masks import MaskTable
from groupwise.types import ModelInput, SampleGroup
from tests.helpers import tiny

ALL = {offer.entry for offer in LEARNER_OFFERS}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def calls(monkeypatch):
    """Gives a model on the CPU the learner's kernels, and counts the calls to each."""
    counts = Counter()

    def counted(offer):
        def kernel(*inputs):
            counts[offer.entry] += 1
            return offer.kernel(*inputs)

        return kernel

    kernels = Kernels(**{offer.entry: counted(offer) for offer in LEARNER_OFFERS})
    monkeypatch.setattr(policy, "cpu_kernels", lambda *_: kernels)
    # The interpreter takes longer over the model's probe than over a step, which shows more.
    monkeypatch.setattr(probe, "find_fault", lambda *_: None)
    return counts


@pytest.mark.parametrize(
    ("kind", "options", "used"),
    [
        ("qwen3", {}, ALL),
        ("mistral", {"micro_batch_tokens": 16, "gradient_checkpointing": True}, ALL),
        ("qwen2", {"dtype": "bfloat16"}, ALL),
        ("llama", {"tuning": "full"}, {"tree_attention", "swiglu", "rotate"}),
        ("gemma2", {}, {"target_logprobs"}),
    ],
)
def test_a_steps_gradient_equals_the_plain_paths(calls, kind, options, used):
    def build(**more):
        model = tiny.model(kind, initializer_range=0.1, **SMALL)
        return tiny.backend(model, beta=0.1, temperature=0.8, **more)

    fast, plain = build(**options), build(fast_path=False, tuning=options.get("tuning", "lora"))
    assert fast.model.fast
    is_narrow = fast.model.policy.dtype == torch.bfloat16
    assert is_narrow == ("dtype" in options)
    calls.clear()
    groups = tiny.random_groups(random.Random(0), (9, 14), letters=2, longest=8)
    for each in (fast, plain):
        each.learner.forward_backward(groups)
    assert set(calls) == used
    expected = tiny.gradients(plain)
    assert (tiny.gradients(fast) - expected).norm() < (
        0.05 if is_narrow else 1e-5
    ) * expected.norm()


@pytest.mark.parametrize("chunk", [1, 80, 10**6])
def test_the_head_gives_the_same_whatever_its_chunk(chunk):
    torch.manual_seed(0)
    head = Head(torch.nn.Linear(8, 50).requires_grad_(False), 2.0, 3.0, kernel=target_logprobs)
    hidden, targets = torch.randn(7, 8, requires_grad=True), torch.randint(50, (7,))
    logits = (head.linear(hidden) * 2 / 3).tanh() * 3
    expected = (logits / 0.7).log_softmax(1)[range(7), targets]
    actual, weights = head.logprobs(hidden, targets, 0.7, chunk), torch.randn(7)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, hidden, weights) for x in (actual, expected))
    )


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_head_applies_each_rows_mask(cap):
    torch.manual_seed(0)
    hidden, targets = torch.randn(7, 8, requires_grad=True), torch.randint(50, (7,))
    allowed = (torch.rand(7, 50) < 0.3).scatter_(1, targets[:, None], True)
    masks = list(map(bytes, np.packbits(allowed.numpy(), axis=1, bitorder="little")))
    linear, table = torch.nn.Linear(8, 50).requires_grad_(False), MaskTable.of(masks, 50, "cpu")
    head = Head(linear, 2.0, cap, kernel=target_logprobs, masks=table)
    logits = (linear(hidden) * 2 / cap).tanh() * cap if cap else linear(hidden) * 2
    expected = (logits / 0.7).masked_fill(~allowed, -torch.inf).log_softmax(1)[range(7), targets]
    actual = head.logprobs(hidden, targets, 0.7, 80)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), hidden) for x in (actual, expected)))


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside the block hold at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._made = 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **kwargs or {})
        if not any(result.alias_info for result in operator._schema.returns):
            results = out if isinstance(out, tuple | list) else [out]
            self._made |= {x.untyped_storage() for x in results if isinstance(x, torch.Tensor)}
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._made))
        return out


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_stays_within_its_memory_plan(calls, checkpointing):
    model = tiny.model("qwen2", vocab_size=2000, intermediate_size=160, **SMALL)
    built = tiny.backend(model, dtype="bfloat16", gradient_checkpointing=checkpointing)
    samples = tuple(tiny.sample_of([token] * 12) for token in (5, 6))
    groups = [SampleGroup(ModelInput((7,) * 40), samples)]
    planner = built.model.planner
    plan = planner.learning(shape_of_groups([group.tokens for group in groups]))
    with PeakBytes() as measured:
        built.learner.forward_backward(groups)
    assert plan.memory / 8 < measured.peak < plan.memory
