"""Published checkpoints are loaded as they are meant, or refused."""

import json
import random
from pathlib import Path

import mlx.core as mx
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from groupwise import Config, UsageError
from groupwise.backends import load_backend
from groupwise.backends.common import model_config
from groupwise.backends.mlx.memory import MlxMemory
from groupwise.backends.pytorch.model import pretrained
from tests.helpers import exports, families, tiny
from tests.helpers.rows import to_problem
from tests.helpers.watching import close

GROUPS = tiny.random_groups(random.Random(0))


def tuned(backend):
    return {name.split(".lora_")[0] for name in backend.model.policy.trainable}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda all_: {
                k.replace("model.language_model", "language_model.model"): v
                for k, v in all_.items()
            },
            "missing.*MLX's layout, which needs backend=mlx",
        ),
        (lambda all_: {k: v for k, v in all_.items() if "A_log" not in k}, "such as .*A_log"),
        (
            lambda all_: {k: v.mT if "conv1d" in k else v for k, v in all_.items()},
            "another shape, such as .*conv1d",
        ),
    ],
)
def test_missing_or_mismatched_weights_are_refused(change, message):
    families.rewrite(families.publish("Qwen3.5"), change)
    with pytest.raises(UsageError, match=message):
        load_backend(Config(model="base"))


def test_a_hybrid_keeps_its_float32_vectors_and_gets_an_adapter_on_every_layer():
    backend = load_backend(Config(model=families.publish("Qwen3.5"), dtype="float32"))
    name = "model.language_model.layers.0.linear_attn"
    own = backend.model.policy.causal_lm.get_parameter(f"{name}.A_log")
    assert torch.equal(own, families.stored("base")[f"{name}.A_log"])
    assert "on bfloat16 weights, fast path" in backend.info.description
    assert f"base_model.model.{name}.out_proj" in tuned(backend)


def test_full_tuning_leaves_the_vision_model_alone_and_keeps_its_files():
    run = exports.train(families.publish("Gemma 3"), "run", tuning="full", weight_decay=0.5)
    before, after = families.stored("base"), families.stored(run.model)
    changed = {name for name in before if not torch.equal(before[name].float(), after[name])}
    assert changed == {name for name in before if name.startswith("language_model.")}
    assert (run.model / families.PROCESSOR).is_file()


def test_an_adapter_and_a_checkpoint_of_the_text_model_alone_still_load(cli):
    text = AutoModelForCausalLM.from_pretrained(families.publish("Qwen3.5"), dtype=torch.float32)
    older = get_peft_model(text, LoraConfig(target_modules=["in_proj_z", "q_proj"]))
    tiny.disturb(older)
    older.save_pretrained("older")
    backend = tiny.frozen(Config(model="base", adapter="older", dtype="float32"))
    for prompt, ids, found in tiny.logprobs(backend.model, GROUPS):
        close(torch.tensor(found), tiny.own_logprobs(older, prompt, ids).detach())

    assert cli("export", "older", "--format", "adapter", "--output", "out").status == 0
    assert all("model.language_model." in name for name in families.stored("out"))

    first, second = (load_backend(Config(model="base")) for _ in range(2))
    tiny.step(first, GROUPS, 1e-2)
    first.learner.save_state(Path())
    state = load_file("learner.safetensors")
    kept = {
        k.replace("language_model.", ""): v.clone() for k, v in state.items() if "out_proj" not in k
    }
    save_file(kept, "learner.safetensors")
    second.learner.load_state(Path())
    (on_mlx := load_backend(Config(model="base", backend="mlx"))).learner.load_state(Path())
    for name, weight in second.model.policy.trainable.items():
        if "lora_B" in name:
            expected = first.model.policy.trainable[name] * ("out_proj" not in name)
            assert torch.equal(weight, expected)
            assert on_mlx.model.policy.weights()[name].tolist() == expected.tolist()


def test_an_adapter_for_layers_that_the_model_lacks_is_refused(model_folder):
    deeper = tiny.model(num_hidden_layers=3)
    get_peft_model(deeper, LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    with pytest.raises(UsageError, match=r"tunes model\.layers\.2.*does not have"):
        load_backend(Config(model=model_folder, adapter="adapter"))


@pytest.mark.parametrize("experts", [False, True])
def test_a_reloaded_adapter_tunes_what_it_did(experts):
    base = families.publish("Qwen3-Next")
    first = load_backend(Config(model=base, lora_experts=experts))
    tiny.disturb(first.model.policy.model)
    first.learner.save_result(Path("adapter"))
    again = load_backend(Config(model=base, adapter="adapter"))
    assert tuned(again) == tuned(first)
    assert any(".experts" in name for name in tuned(first)) == experts
    assert ("lora_experts trains them" in first.info.trains) != experts
    stock = PeftModel.from_pretrained(families.stock(base), "adapter")
    assert sum(".lora_A." in name for name in stock.state_dict()) == len(tuned(first))
    for prompt, ids, found in tiny.logprobs(again.model, GROUPS):
        close(torch.tensor(found), tiny.own_logprobs(stock, prompt, ids).detach())


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_lora_on_experts_has_pefts_gradient(kind):
    fast, plain = (
        tiny.backend(kind, lora_experts=True, beta=0.1, fast_path=f) for f in (True, False)
    )
    assert fast.model.fast
    for backend in (fast, plain):
        backend.learner.forward_backward(GROUPS)
    assert all(p.grad.any() for p in fast.model.policy.trainable.values())
    close(tiny.gradients(fast), tiny.gradients(plain))
    with pytest.raises(UsageError, match="no experts"):
        tiny.backend("llama", lora_experts=True)


@pytest.mark.slow
def test_the_start_up_line_counts_what_trains_and_what_is_quantised():
    whole = families.stock(families.publish("Qwen3-MoE"))
    sizes = {name: weight.numel() for name, weight in whole.named_parameters()}
    share = {
        part: sum(size for name, size in sizes.items() if all(p in name for p in part))
        / sum(sizes.values())
        for part in [("self_attn", "_proj"), ("experts",)]
    }
    said = load_backend(Config(model="base", quantization="4bit")).info.trains
    assert said.startswith("LoRA on q_proj, k_proj, v_proj, o_proj: ")
    assert f"of {sum(sizes.values()):,}; {share['self_attn', '_proj']:.0%} of all" in said
    assert f"{share['experts',]:.0%} of all weights, are frozen" in said
    assert said.endswith("and not quantised")


def test_mxfp4_is_widened_on_any_device(monkeypatch):
    model = tiny.model("gpt_oss", intermediate_size=32)
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.bfloat16().save_pretrained("base")

    def packed(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            size = count, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.full((*size, 16), 0x33, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full(size, 127 - 4, dtype=torch.uint8)
        return tensors

    families.rewrite("base", packed)
    asked, real = [], pretrained.Mxfp4Config
    monkeypatch.setattr(pretrained, "Mxfp4Config", lambda **how: asked.append(how) or real(**how))
    backend = load_backend(Config(model="base"))
    assert asked == [{"dequantize": True}]
    assert (backend.model.policy.blocks[0].mlp.experts.down_proj == 1.5 / 16).all()
    assert tiny.step(backend, GROUPS, 1e-3).grad_norm > 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_base_that_is_stored_in_4_bits_trains_and_exports(dtype):
    how = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    source = exports.save_model("whole")
    small = exports.stock(source, quantization_config=how, dtype=dtype, device_map={"": "cpu"})
    small.save_pretrained("base")
    AutoTokenizer.from_pretrained(source).save_pretrained("base")
    run = exports.train("base", "run", dtype="float32")
    assert run.metrics[0]["grad_norm"] > 0
    assert (run.export("out", format="gguf") / "model.gguf").is_file()
    with pytest.raises(UsageError, match="quantised already"):
        load_backend(Config(model="base", quantization="8bit"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("Gemma 3", {}), ("Llama", {"quantization": "8bit"})]
)
def test_an_export_that_loses_its_rope_is_refused(family, options, monkeypatch):
    run = exports.train(families.publish(family), "run", **options)
    real = model_config.with_older_terms

    def forgetful(config):
        return {name: value for name, value in real(config).items() if name != "rope_scaling"}

    monkeypatch.setattr(model_config, "with_older_terms", forgetful)
    for bits in (None, 4):
        with pytest.raises(UsageError, match=r"0\.001 is allowed"):
            run.export("out", format="mlx", bits=bits)


def test_a_gated_model_says_to_log_in(monkeypatch, cli):
    def gated(*_, **__):
        raise OSError("You are trying to access a gated repo.\nMake sure to have access to it.")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", gated)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", gated)
    assert "hf auth login" in cli("generate", "--model", "owner/gated", "Hi").err
    assert "hf auth login" in cli("export", "owner/gated", "--output", "out").err


def test_mlx_wires_the_memory_that_the_gpu_advises(model_folder, monkeypatch):
    wired = []
    monkeypatch.setattr(MlxMemory, "_advised", lambda _: 10**11)
    monkeypatch.setattr(mx, "set_wired_limit", wired.append)
    load_backend(Config(model=model_folder, backend="mlx"))
    assert wired == [10**11]


@pytest.mark.parametrize(
    "row",
    [{"audio": {"bytes": b"x", "path": None}}, {"videos": ["a/cat.MP4"]}, {"audio": "data:audio/"}],
)
def test_rows_with_video_or_sound_are_refused_by_name(row):
    with pytest.raises(UsageError, match=f"row 3 has media in the column '{next(iter(row))}'"):
        to_problem({"prompt": "What is this?", **row}, "row 3")
    assert to_problem({"prompt": "Run it", "image": "python:3.12", "images": []}, "row").prompt


def test_older_terms_leave_transformers_reading_the_same():
    before = tiny.model("gemma4_text")
    before.save_pretrained("base")
    model_config.complete_model(Path("base"), None, {})
    assert json.loads(Path("base/config.json").read_text())["global_head_dim"] == 16
    close(exports.logits(families.stock("base")), exports.logits(before))


def test_a_fully_tuned_result_keeps_the_draft_head():
    run = exports.train(families.publish("Qwen3.5"), "run", tuning="full")
    assert families.stored(run.model).keys() == families.stored("base").keys()


def test_a_rope_for_each_kind_of_layer_gives_its_older_terms():
    rope = {"full_attention": tiny.PLAIN_ROPE, "sliding_attention": tiny.PLAIN_ROPE}
    config = {"model_type": "olmo3", "rope_parameters": rope}
    assert model_config.with_older_terms(config)["rope_theta"] == 500
