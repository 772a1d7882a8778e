"""What trains: LoRA with dropout, DoRA, QLoRA or every weight, and against which reference."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from groupwise import UsageError
from groupwise.backends import load_backend
from groupwise.backends.common.planner import LearningPlan
from groupwise.types import ModelInput, SampleGroup
from tests.helpers import tiny
from tests.helpers.task import HELD_OUT, assert_learned, digits

PLAN = LearningPlan(4096, 700, checkpointing=False)
BOTH_PATHS = pytest.mark.parametrize("fast_path", [True, False])


def moved(source, **options):
    """A back end of which all that trains has left its reference."""
    backend = load_backend(tiny.config(source, **options))
    generator = torch.Generator().manual_seed(1)
    for weight in backend.model.policy.trainable.values():
        weight.data.add_(0.03 * torch.randn(weight.shape, generator=generator))
    return backend


def stock_gradient(backend, groups, entropy_bonus=0.0, temperature=1.0):
    """The policy gradient from the model's own forward pass, a sequence at a time."""
    loss = 0
    for group in groups:
        for target in group.samples:
            logits = backend.model.policy.model(
                torch.tensor([group.prompt.ids + target.ids])
            ).logits[0]
            policy = torch.distributions.Categorical(
                logits=logits[len(group.prompt.ids) - 1 : -1] / temperature
            )
            gain = target.advantages[0] * policy.log_prob(torch.tensor(target.ids))
            loss -= target.policy_weights[0] * (gain + entropy_bonus * policy.entropy()).sum()
    gradients = torch.autograd.grad(loss, list(backend.model.policy.trainable.values()))
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2", "gemma2", "granite", "bloom"])
@pytest.mark.parametrize("tuning", ["dora", "full"])
def test_gradients_and_samples_equal_the_stock_models(kind, tuning):
    backend = moved(kind, tuning=tuning, entropy_bonus=0.3, temperature=0.8, micro_batch_tokens=16)
    assert backend.model.fast == (kind in tiny.FAST)
    groups = tiny.random_groups(random.Random(0))
    backend.learner.forward_backward(groups)
    expected = stock_gradient(backend, groups, 0.3, 0.8)
    torch.testing.assert_close(tiny.gradients(backend), expected, atol=1e-4, rtol=1e-3)

    merged = tiny.sample(backend, [(5, 6, 7)])[0]
    backend.planner.memory_model = replace(backend.planner.memory_model, sampling_copy=0)
    for each in merged + tiny.sample(backend, [(5, 6, 7)])[0]:
        own = tiny.own_logprobs(backend.model.policy.model, (5, 6, 7), each.ids)
        assert each.logprobs == pytest.approx(own.tolist(), abs=1e-4)


def test_a_head_with_a_bias_in_many_slices():
    model = tiny.model()
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, tiny.VOCABULARY))
    backend, groups = (
        moved(model, tuning="full", entropy_bonus=0.3),
        tiny.random_groups(random.Random(0)),
    )
    backend.planner.learning = lambda _: PLAN
    backend.learner.forward_backward(groups)
    expected = stock_gradient(backend, groups, 0.3)
    torch.testing.assert_close(tiny.gradients(backend), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"tuning": "full", "learning_rate": 3e-3},
        {"tuning": "full", "learning_rate": 3e-3, "dtype": "bfloat16"},
        {"tuning": "dora"},
        {"quantization": "4bit"},
        {"quantization": "8bit"},
        {"lora_dropout": 0.2},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.slow
def test_each_kind_raises_reward_and_its_result_loads(train, cli, jsonl, options, caplog):
    held_out = jsonl("held.jsonl", HELD_OUT)
    run = train(
        **options, rewards=[digits], eval_data=held_out, steps=24, group_size=16, beta=0.001
    )
    assert_learned(run)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert "plain path" not in caplog.text
    assert "inputs will be cast" not in caplog.text
    dtype = options.get("dtype", "auto")
    reloaded = json.loads(cli("eval", "--model", "run", "--dtype", dtype, "--json").out)
    assert reloaded["reward"] == pytest.approx(run.summary["after"]["reward"], abs=0.03)
    assert reloaded["reward"] > run.summary["before"]["reward"] + 0.2


def test_a_fully_tuned_model_is_plain_transformers(train):
    run = train(tuning="full", lora_layers=1)
    tuned, base = AutoModelForCausalLM.from_pretrained(run.model), tiny.model(initializer_range=0.3)
    changed = {n for n, p in tuned.named_parameters() if not p.equal(base.get_parameter(n))}
    assert changed == {name for name, _ in base.named_parameters() if ".layers.1." in name}
    with pytest.raises(UsageError, match="tuned the whole model"):
        _ = run.adapter


def test_small_updates_to_a_bfloat16_model_add_up():
    backend = load_backend(tiny.config(tuning="full", dtype="bfloat16"))
    norm = backend.model.policy.causal_lm.model.norm.weight
    optimizer = backend.learner.optimizer
    for _ in range(100):
        with optimizer.accumulating():
            norm.sum().backward()
        optimizer.step(1e-4)
    assert (norm.dtype, norm.tolist()) == (torch.bfloat16, pytest.approx([0.99] * 32, abs=2e-3))


def test_a_dora_adapter_is_continued(train, model_folder):
    first = train(tuning="dora")
    second = train(adapter=first.adapter, output="second", beta=0.1)
    assert second.evaluations[0]["rewards"] == first.evaluations[-1]["rewards"]
    assert second.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    base = AutoModelForCausalLM.from_pretrained(model_folder)
    assert PeftModel.from_pretrained(base, second.adapter).active_peft_config.use_dora
    with pytest.raises(UsageError, match="adapter is plain LoRA"):
        train(adapter=train(output="lora").adapter, tuning="dora", output="third")


@pytest.mark.parametrize(("bits", "kind"), [("4bit", "Linear4bit"), ("8bit", "Linear8bitLt")])
def test_a_quantised_base_is_quantised_and_sampled_as_it_is_scored(model_folder, bits, kind):
    backend = load_backend(tiny.config().replace(model=model_folder, quantization=bits))
    tiny.disturb(backend.model.policy.model)
    assert type(backend.model.policy.blocks[0].mlp.up_proj.base_layer).__name__ == kind
    (sampled,) = tiny.sample(backend, [(5, 6, 7)])
    groups = [
        SampleGroup(ModelInput((5, 6, 7)), tuple(tiny.sample_of(each.ids) for each in sampled))
    ]
    gaps = tiny.scored(backend, groups, PLAN)[0] - torch.tensor(
        [v for c in sampled for v in c.logprobs]
    )
    assert gaps.abs().mean() < (1e-4 if bits == "4bit" else 0.03)
    with pytest.raises(UsageError, match="already loaded"):
        tiny.trainer(quantization=bits)


@BOTH_PATHS
def test_dropout_changes_the_gradient_but_not_the_ratio_or_the_kl(fast_path):
    def second_update(**options):
        trainer = tiny.trainer(
            beta=0.1, epsilon=1e-3, learning_rate=0, fast_path=fast_path, **options
        )
        backend = tiny.backend_of(trainer)
        tiny.disturb(backend.model.policy.model)
        groups, before = trainer.generate(["hello"]), tiny.weights(backend)
        metrics = [trainer.update(groups, [[1, 0, 0, 0]]) for _ in range(2)][1]
        assert torch.equal(tiny.weights(backend), before)
        return metrics, tiny.gradients(backend)

    (plain, whole), (metrics, gradient) = second_update(), second_update(lora_dropout=0.5)
    assert metrics["kl"] == pytest.approx(plain["kl"], abs=1e-6)
    assert (metrics["clipped"], plain["kl"] > 1e-3) == (0, True)
    assert 0.15 < (gradient == 0).float().mean() - (whole == 0).float().mean() < 0.35
    split = second_update(lora_dropout=0.5, micro_batch_tokens=1, gradient_checkpointing=True)[1]
    torch.testing.assert_close(split, gradient, atol=1e-5, rtol=1e-3)


@BOTH_PATHS
@pytest.mark.parametrize("penalty", ["loss", "reward"])
def test_a_separate_reference(fast_path, penalty):
    other = tiny.model("gpt2")
    trainer = tiny.trainer(reference_model=other, beta=0.1, kl_penalty=penalty, fast_path=fast_path)
    (group,) = trainer.generate(["hello"])
    theirs = [tiny.own_logprobs(other, group.prompt.ids, each.ids) for each in group.completions]
    gaps = torch.cat(theirs) - torch.tensor([v for c in group.completions for v in c.logprobs])
    expected = gaps.exp() - gaps - 1 if penalty == "loss" else -gaps
    metrics = trainer.update([group], [[0] * 4])
    assert metrics["kl"] == pytest.approx(expected.mean().item(), rel=1e-3)
    assert metrics["grad_norm"] > 0


def test_dora_on_int8_is_refused(train):
    for options in ({"tuning": "dora"}, {"adapter": train(tuning="dora", steps=1).adapter}):
        with pytest.raises(UsageError, match="Use quantization=4bit"):
            train(quantization="8bit", output="int8", **options)


def test_a_references_shorter_context_bounds_the_completions():
    trainer = tiny.trainer(reference_model=tiny.model("gpt2", max_position_embeddings=12), beta=0.1)
    (group,) = trainer.generate(["hi"])
    assert max(len(group.prompt.ids + each.ids) for each in group.completions) == 12
    assert trainer.update([group], [[1, 0, 0, 0]])["kl"] > 0


def test_a_reference_with_another_vocabulary_is_refused(train):
    tiny.model().save_pretrained("other")
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained("other")
    path = Path("other/tokenizer.json")
    path.write_text(path.read_text().replace('"Z"', '"\u00e9"'))
    with pytest.raises(UsageError, match="differs from the model's in 1 tokens, such as 'Z'"):
        train(reference_model="other", beta=0.1)
    with pytest.raises(UsageError, match="has 50 tokens"):
        tiny.trainer(reference_model=tiny.model(vocab_size=50), beta=0.1)
