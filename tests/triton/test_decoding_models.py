"""Whole models that sample through the kernels for decoding."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import GridExecutor

from groupwise.backends.pytorch import probe
from groupwise.backends.pytorch.generate.fused_decoder import can_fuse
from groupwise.backends.pytorch.kernels.cuda import decode_linear
from groupwise.backends.pytorch.kernels.cuda.checks import accept
from groupwise.backends.pytorch.kernels.cuda.offers import OFFERS
from groupwise.backends.pytorch.model.linear import Linears
from tests.helpers import tiny
from tests.triton.test_decoding import DECODING

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
PROMPTS = [range(4, 13), [4, 5, 6, 40, 41], [50]]


def on_kernels(kind, record=lambda step: (step(), step)[1], changes=None, **options):
    """A back end that decodes as on a GPU: in bursts, on padded rows, by replaying a step."""
    model = tiny.model(kind, **SMALL | (changes or {}))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # Biases start at 0 and gains at 1, where a mix-up would not show.
                weight.add_(0.2 * torch.randn_like(weight))
    backend = tiny.backend(model, cpu_kernels=False, **options)
    policy, runner = backend.model.policy, backend.sampler.scheduler.runner
    policy.kernels = replace(policy.kernels, **{o.entry: o.kernel for o in DECODING})
    runner.burst, runner.recorder = 2, lambda: record
    return backend


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {}),
        ("qwen3", {"tuning": "dora"}),
        ("mistral", {"tuning": "full"}),
    ],
)
def test_sampling_equals_the_plain_forward_pass(kind, options):
    backend = on_kernels(kind, **options)
    policy, how = backend.model.policy, {"count": 2, "max_tokens": 3, "temperature": 0.8}
    assert can_fuse(policy, Linears(policy).layers)
    groups = tiny.sample(backend, PROMPTS, **how)
    for prompt, outputs in zip(PROMPTS, groups, strict=True):
        for output in outputs:
            expected = tiny.own_logprobs(policy.model, prompt, output.ids, 0.8)
            assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)

    policy.kernels = type(policy.kernels)()
    again = tiny.sample(backend, PROMPTS, **how)
    assert [o.ids for g in groups for o in g] == [o.ids for g in again for o in g]


def test_other_blocks_and_hooked_ones_keep_their_own_code():
    other, hooked = (on_kernels(kind).model.policy for kind in ("gemma2", "llama"))
    hooked.blocks[1].mlp.register_forward_hook(lambda *_: None)
    assert not any(can_fuse(policy, Linears(policy).layers) for policy in (other, hooked))


class Trace(TorchDispatchMode):
    """Counts PyTorch's operators, apart from views and allocations, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.launches, self.waits = Counter(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}:
            self.waits.append(operator)
        if not operator.is_view and "empty" not in operator.name():
            self.launches[operator.name()] += 1
        return operator(*args, **kwargs or {})


def test_a_layer_takes_ten_launches_and_a_step_never_waits_for_the_device(monkeypatch):
    traces, launch = [], GridExecutor.__call__

    def counted(kernel, *arguments, **keywords):
        traces[-1].launches[kernel.fn.__name__] += 1
        with _disable_current_modes():  # The interpreter's own copies.
            launch(kernel, *arguments, **keywords)

    def record(step):
        traces.append(Trace())
        with monkeypatch.context() as patch, traces[-1]:
            patch.setattr(GridExecutor, "__call__", counted)
            for name in ("tolist", "numpy", "cpu"):  # On a CPU these reach no operator.
                patch.setattr(torch.Tensor, name, lambda _, n=name: pytest.fail(f"{n} waits"))
            step()
        return lambda: None

    for layers in (1, 2):
        backend = on_kernels("qwen3", record, {"num_hidden_layers": layers})
        tiny.sample(backend, PROMPTS[:1], count=1, max_tokens=1, top_p=0.9)
    one, two = traces
    assert (two.launches - one.launches).total() == 10
    assert not one.waits + two.waits


def test_every_launch_is_made_with_its_tensors_device_current(monkeypatch):
    """Another thread may run the sampler, and a new thread starts on the first GPU."""
    current, guarded, launch = [], [], GridExecutor.__call__

    @contextmanager
    def device_of(tensor):
        current.append(tensor.device)
        yield
        current.pop()

    def noted(kernel, *arguments, **keywords):
        guarded.append(bool(current))
        launch(kernel, *arguments, **keywords)

    backend = on_kernels("llama", changes={"num_hidden_layers": 1})
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(GridExecutor, "__call__", noted)
    tiny.sample(backend, PROMPTS[:1], count=1, max_tokens=1, top_p=0.9)
    assert set(guarded) == {True}


@pytest.mark.parametrize("is_sound", [True, False])
def test_start_up_probes_the_whole_model_on_the_kernels(monkeypatch, plant, caplog, is_sound):
    unchecked = [replace(offer, check=lambda *_: None) for offer in OFFERS]
    monkeypatch.setattr(
        probe, "checked_kernels", lambda p: accept(p.kernels, unchecked, probe.kernel_trial(p))
    )
    if not is_sound:
        plant(decode_linear._swiglu, "sigmoid(gate)", "sigmoid(value)")
    model = tiny.model(num_hidden_layers=1, **SMALL)
    backend = tiny.backend(model, cpu_kernels=False, dtype="bfloat16")
    assert backend.model.fast
    assert ("with Triton kernels" in backend.info.description) == is_sound
    assert bool(backend.model.policy.kernels.decode_blocks) == is_sound
    assert ("On the Triton kernels, LlamaForCausalLM failed" in caplog.text) != is_sound
