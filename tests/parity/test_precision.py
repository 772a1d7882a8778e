"""16 bits on a CPU: weights that are held in bfloat16, the products' type, and who chooses."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from groupwise import Config, Trainer
from groupwise.backends import load_backend
from groupwise.backends.pytorch import backend as assembling
from groupwise.backends.pytorch.kernels import cpu as cpu_entries
from groupwise.backends.pytorch.kernels.cpu import Cpu, library
from groupwise.backends.pytorch.model.storage import stored_types
from groupwise.types import Shape
from tests.helpers import tiny

AVX2 = Cpu("AVX2", compiled=True)
ZEN_3 = Cpu("AVX2", compiled=True, int16=True)
ZEN_5 = Cpu("AVX-512", compiled=True, bfloat16_pairs=True, int16=True, slow_mkl=True)
XEON = Cpu("AVX-512", compiled=True, amx=True, int16=True)
GROUPS = tiny.random_groups(random.Random(0))


@pytest.fixture
def on(monkeypatch):
    """Makes Groupwise choose as it would on another CPU. Every choice can run on this one."""
    if not library.available():
        pytest.skip("needs a compiler with OpenMP")

    def use(cpu):
        def detect(compile_kernels):
            return replace(cpu, compiled=compile_kernels)

        monkeypatch.setattr(assembling, "detect_cpu", detect)

    use(AVX2)
    return use


def load(model, **options):
    built = load_backend(Config(model=model, beta=0.1, **options))
    tiny.disturb(built.model.policy.model)
    return built


def gradient(backend):
    backend.learner.forward_backward(GROUPS)
    return tiny.gradients(backend)


def frozen_bytes(backend):
    return sum(p.nbytes for p in backend.model.policy.model.parameters() if not p.requires_grad)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tuning": "dora"}),
        ("qwen2", {"lora_layers": 1, "lora_targets": "v_proj", "entropy_bonus": 0.1}),
        ("gemma3_text", {}),  # It scales its embeddings by a number that bfloat16 would round.
        ("opt", {}),  # Its positions have an embedding class of their own.
        ("phi3", {}),
    ],
)
def test_weights_held_in_bfloat16_are_the_same_model(on, kind, options):
    folder = tiny.saved_in_bfloat16("model", kind)
    compact, plain = load(folder, **options), load(folder, fast_path=False, **options)
    assert "float32 on bfloat16 weights, fast path" in compact.info.description
    assert frozen_bytes(compact) < 0.9 * frozen_bytes(plain)
    assert torch.equal(tiny.weights(compact), tiny.weights(plain))
    torch.testing.assert_close(gradient(compact), gradient(plain), atol=1e-4, rtol=0)
    (sampled,) = tiny.sample(compact, [(5, 6, 7)], stop_below=0)
    for each in sampled:
        expected = tiny.own_logprobs(plain.model.policy.model, (5, 6, 7), each.ids)
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("cpu", [AVX2, ZEN_5, XEON], ids=["widened", "pairs", "oneDNN"])
def test_bfloat16_products_learn_as_float32_does(on, cpu):
    folder = tiny.saved_in_bfloat16("model", initializer_range=0.05, hidden_size=64)
    on(cpu)
    half, full = load(folder, dtype="bfloat16"), load(folder, dtype="float32")
    assert (half.model.fast, half.info.dtype, full.info.dtype) == (True, "bfloat16", "float32")
    ours, exact = gradient(half), gradient(full)
    assert 1e-4 < (ours - exact).norm() / exact.norm() < 0.02
    ((completion,),) = tiny.sample(half, [(5, 6, 7)], count=1, stop_below=0)
    expected = tiny.own_logprobs(full.model.policy.model, (5, 6, 7), completion.ids)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=0.01)


def test_int16_products_learn_as_float32_does(on):
    folder = tiny.saved_in_bfloat16("model", initializer_range=0.05, hidden_size=64)
    on(ZEN_3)
    rounded, full = load(folder), load(folder, dtype="float32")
    assert (rounded.model.fast, rounded.info.dtype, full.info.dtype) == (True, "int16", "float32")
    ours, exact = gradient(rounded), gradient(full)
    assert 1e-5 < (ours - exact).norm() / exact.norm() < 1e-3
    (completions,) = tiny.sample(rounded, [(5, 6, 7)], count=32, stop_below=0)
    for completion in completions[:2]:
        expected = tiny.own_logprobs(full.model.policy.model, (5, 6, 7), completion.ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_sampling_sees_an_update_that_merging_would_round_away(on, bfloat16_folder):
    backend = load(bfloat16_folder)
    assert backend.planner.memory_model.sampling_copy == 0
    assert not backend.planner.sampling(Shape(1, 4, 8, 8)).merged

    def logprobs(size):
        tiny.disturb(backend.model.policy.model, size)
        ((each,),) = tiny.sample(backend, [(5, 6, 7)], count=1, temperature=0, stop_below=0)
        expected = tiny.own_logprobs(backend.model.policy.model, (5, 6, 7), each.ids)
        return torch.tensor(each.logprobs), expected.detach()

    (before, expected_before), (after, expected_after) = logprobs(0), logprobs(1e-4)
    change = expected_after - expected_before
    assert (after - before - change).norm() < 0.05 * change.norm()


@pytest.mark.parametrize(
    ("cpu", "options", "said"),
    [
        (AVX2, {}, "float32 on bfloat16 weights, fast path with C kernels for AVX2"),
        (ZEN_3, {}, "int16 on bfloat16 weights, fast path with C kernels for AVX2"),
        (ZEN_3, {"tuning": "full"}, "float32, fast path with C kernels"),
        (ZEN_5, {}, "bfloat16 with float32 sums, fast path with C kernels for AVX-512 BF16"),
        (XEON, {}, "bfloat16 with float32 sums, fast path with C kernels for AVX-512, oneDNN"),
        (ZEN_5, {"dtype": "float32"}, "float32 on bfloat16 weights"),
        (ZEN_5, {"tuning": "full"}, "float32, fast path with C kernels"),
        (ZEN_5, {"cpu_kernels": False}, "float32, fast path with oneDNN"),
        (ZEN_5, {"fast_path": False}, "float32, plain path"),
    ],
)
def test_auto_chooses_by_the_cpu_and_says_what(on, bfloat16_folder, cpu, options, said):
    on(cpu)
    assert said in load(bfloat16_folder, **options).info.description


def test_auto_never_rounds_weights(on, model_folder):
    on(ZEN_5)
    settings = json.loads(Path(model_folder, "config.json").read_text())
    mixed = tiny.model().bfloat16()
    mixed.model.layers[1].float()
    mixed.save_pretrained("mixed", max_shard_size="10KB")
    Path("mixed/config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    tiny.model().bfloat16().save_pretrained("shards", max_shard_size="10KB")
    assert stored_types("shards") == ({"BF16"}, {"BF16"})
    for folder in (model_folder, "mixed"):
        assert "float32, fast path" in load(folder, tokenizer=model_folder).info.description


@pytest.mark.parametrize("kind", ["bloom", "gpt_oss", "gpt2"])
def test_other_models_are_loaded_whole(on, kind):
    on(ZEN_5)
    backend = load(tiny.saved_in_bfloat16("model", kind))
    assert {p.dtype for p in backend.model.policy.model.parameters()} == {torch.float32}
    assert backend.info.dtype == "float32"


def test_an_adapter_that_holds_a_whole_layer_still_loads(on, bfloat16_folder):
    base = AutoModelForCausalLM.from_pretrained(bfloat16_folder, dtype=torch.float32)
    settings = LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"])
    adapted = get_peft_model(base, settings)
    for weight in adapted.parameters():
        weight.data += 0.01 * weight.requires_grad
    adapted.save_pretrained("adapter")
    backend = tiny.frozen(Config(model=bfloat16_folder, adapter="adapter"))
    ((each,),) = tiny.sample(backend, [(5, 6, 7)], count=1, stop_below=0)
    expected = tiny.own_logprobs(adapted, (5, 6, 7), each.ids)
    assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("level", "features", "instruction", "expected"),
    [
        ("AVX2", {"sse4a": True}, False, AVX2),
        ("AVX512", {"sse4a": True}, True, ZEN_5),
        ("AVX2", {"sse4a": True, "avx512_bf16": True}, False, AVX2),  # Held to AVX2.
        ("AVX512", {"amx_bf16": True}, True, XEON),
        ("AVX2", {"amx_bf16": True}, False, AVX2),
        ("AVX512", {}, False, Cpu("AVX-512", compiled=True)),
    ],
)
def test_what_a_cpu_offers(monkeypatch, level, features, instruction, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: level)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(cpu_entries, "_may_use_tiles", lambda: True)
    monkeypatch.setattr(library, "available", lambda: True)
    monkeypatch.setattr(library, "constant", lambda _: instruction)
    assert cpu_entries.detect_cpu(compile_kernels=True) == expected


def recorded(run):
    return json.loads((run.path / "run.json").read_text())["dtype"]


@pytest.mark.parametrize(("first", "second"), [(XEON, AVX2), (AVX2, ZEN_5), (ZEN_3, ZEN_5)])
@pytest.mark.slow
def test_a_run_keeps_its_type_on_another_cpu(on, train, bfloat16_folder, first, second):
    """The tiny model is too narrow for oneDNN, so these CPUs differ only in what auto means."""
    options = {"model": bfloat16_folder, "beta": 0.1, "eval_every": 2}
    on(first)
    unbroken = train(**options, output="unbroken")
    train(**options, steps=2)
    on(second)
    resumed = train(**options, resume=True)
    assert recorded(resumed) == {XEON: "bfloat16", AVX2: "float32", ZEN_3: "int16"}[first]
    assert resumed.config.dtype == "auto"
    assert resumed.metrics[-1]["kl"] == unbroken.metrics[-1]["kl"]
    weights = [(run.adapter / "adapter_model.safetensors") for run in (resumed, unbroken)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_a_run_that_recorded_no_type_stays_in_float32(on, train, bfloat16_folder):
    marker = train(model=bfloat16_folder, steps=1).path / "run.json"
    record = json.loads(marker.read_text())
    del record["dtype"]
    marker.write_text(json.dumps(record | {"format_version": 1}))
    on(ZEN_5)
    assert recorded(train(model=bfloat16_folder, steps=2, resume=True)) == "float32"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", ["compact", "loaded", "plain", "separate"])
def test_equal_rewards_at_the_start_give_no_gradient(bfloat16_folder, dtype, kind):
    options = {
        "compact": {"model": bfloat16_folder},
        "loaded": {},
        "plain": {"fast_path": False},
        "separate": {"model": bfloat16_folder, "reference_model": bfloat16_folder},
    }[kind]
    config = tiny.config(kl_penalty="reward", beta=0.04, dtype=dtype).replace(**options)
    trainer = Trainer(config)
    metrics = trainer.update(trainer.generate(["hi", "there"]), [[1] * 4] * 2)
    assert (metrics["kl"], metrics["grad_norm"]) == (0, 0)
