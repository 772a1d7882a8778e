"""What every back end promises the loop, checked on each against transformers' own forward pass.

On a Mac this runs MLX on Metal, and `make tpu` runs it on a TPU.
"""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from groupwise import Config, UsageError
from groupwise.backends import load_backend
from groupwise.backends.common.adapters import read_adapter, write_mlx
from groupwise.backends.common.tensor_files import read_tensors
from groupwise.types import ModelInput, SampleGroup
from tests.helpers import families, masked, tiny
from tests.helpers.task import assert_learned, digits

OTHERS = ["mlx", pytest.param("jax", marks=pytest.mark.jax)]
each_other = pytest.mark.parametrize("other", OTHERS)
each_backend = pytest.mark.parametrize("backend", ["pytorch", *OTHERS])
GROUPS = tiny.random_groups(random.Random(0), (9, 14, 1), size=4, longest=40)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Saves a tiny model of some kind, and a LoRA or DoRA adapter that has moved."""
    root = tmp_path_factory.mktemp("contract")

    def saved(kind="llama", tuning=None):
        folder = root / f"{kind}-{tuning}"
        if not folder.exists():
            model = tiny.model(kind, **tiny.FOR_MLX.get(kind, {}))
            if tuning:
                lora = LoraConfig(r=4, target_modules="all-linear", use_dora=tuning == "dora")
                tiny.disturb(model := get_peft_model(model, lora))
            model.save_pretrained(folder)
        return str(folder)

    return saved


def load(backend, model, training=True, **options):
    config = Config(model=model, backend=backend, dtype="float32", **options)
    return load_backend(config) if training else tiny.frozen(config)


def stock(model, adapter=None):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    return PeftModel.from_pretrained(loaded, adapter) if adapter else loaded


def state(learner, folder):
    folder.mkdir()
    learner.save_state(folder)
    return read_tensors(folder / "learner.safetensors")


def assert_scores_like(a_backend, model, temperature=1.0):
    found = tiny.logprobs(a_backend.model, GROUPS)
    assert len(found) == 12
    for prompt, ids, values in found:
        expected = tiny.own_logprobs(model, prompt, ids, temperature).tolist()
        assert values == pytest.approx(expected, abs=1e-4)


@each_backend
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "phi3", "gemma3_text"])
def test_samples_and_scores_are_the_models_own(backend, kind, folders):
    model, adapter = folders(kind), folders(kind, "dora")
    built, own = load(backend, model, adapter=adapter, temperature=0.7), stock(model, adapter)
    assert_scores_like(built, own, 0.7)
    prompts = [group.prompt.ids for group in GROUPS]
    sampled = tiny.sample(built, prompts, temperature=0.7)
    for prompt, group in zip(prompts, sampled, strict=True):
        for each in group:
            expected = tiny.own_logprobs(own, prompt, each.ids, 0.7).tolist()
            assert each.logprobs == pytest.approx(expected, abs=1e-4)
            assert (each.ids[-1] < 12) == (each.finish_reason == "stop")


@pytest.mark.parametrize("cuts", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.6}], ids=str)
@each_other
def test_both_draw_the_same_tokens(other, cuts, folders):
    def tokens(backend):
        built = load(backend, folders(), training=False)
        sampled = tiny.sample(built, [group.prompt.ids for group in GROUPS], **cuts)
        return [[each.ids for each in group] for group in sampled]

    assert tokens(other) == tokens("pytorch")


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.1},
        {"tuning": "dora", "ratio_level": "sequence", "gradient_checkpointing": True},
        {"lora_dropout": 0.2, "beta": 0.1, "surrogate": "cispo", "micro_batch_tokens": 30},
        {"tuning": "full", "entropy_bonus": 0.05, "beta": 0.1, "micro_batch_tokens": 30},
        {
            "tuning": "full",
            "lora_layers": 1,
            "gradient_checkpointing": True,
            "micro_batch_tokens": 30,
        },
    ],
    ids=lambda options: "-".join(options),
)
@each_other
@pytest.mark.slow
def test_five_steps_agree(other, options, folders, tmp_path):
    tuning = options.get("tuning", "lora")
    adapter = None if tuning == "full" else folders(tuning=tuning)

    def five_steps(backend):
        built = load(backend, folders(), adapter=adapter, temperature=0.8, **options)
        before = state(built.learner, tmp_path / f"{backend}-0")
        old = {(prompt, ids): values for prompt, ids, values in tiny.logprobs(built.model, GROUPS)}
        reused = [
            g._replace(
                samples=[replace(t, old_logprobs=old[g.prompt.ids, t.ids]) for t in g.samples]
            )
            for g in GROUPS
        ]
        updates = [tiny.step(built, reused if i else GROUPS, 1e-3, i) for i in range(5)]
        figures = [(u.loss, u.kl, u.clipped, u.grad_norm) for u in updates]
        return np.array(figures), before, state(built.learner, tmp_path / backend)

    (figures, before, after), (its_figures, _, its_after) = map(five_steps, ("pytorch", other))
    assert figures[-1, 2] > 0, "nothing was clipped, so the old log-probabilities went untested"
    assert its_figures == pytest.approx(figures, rel=1e-4, abs=1e-4)
    assert its_after.keys() == after.keys()
    assert max(np.abs(after[name] - value).max() for name, value in before.items()) > 4e-3
    for name, value in after.items():
        assert np.abs(its_after[name] - value).max() < 1e-4, name


@each_backend
def test_an_interrupted_step_changes_nothing_and_an_empty_one_has_no_gradient(backend, folders):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"adapter": folders(tuning="lora"), "gradient_checkpointing": True, "beta": 0.1}
    whole, broken = (load(backend, folders(), **options) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        broken.learner.forward_backward(GROUPS, 0, interrupt)
    for built in (whole, broken):
        assert tiny.step(built, GROUPS, 1e-2).kl == pytest.approx(0, abs=1e-4)
        assert tiny.step(built, [], 1e-2).grad_norm == 0
    assert tiny.logprobs(broken.model, GROUPS) == tiny.logprobs(whole.model, GROUPS)


@each_backend
def test_a_gradient_that_is_not_finite_is_skipped(backend, folders):
    built = load(backend, folders())
    before = tiny.logprobs(built.model, GROUPS)
    wild = GROUPS[0]._replace(samples=(tiny.sample_of((5, 6), float("inf")),))
    assert not np.isfinite(tiny.step(built, [wild], 1e-2).grad_norm)
    assert tiny.logprobs(built.model, GROUPS) == before


@each_backend
def test_a_separate_reference_is_measured(backend, folders):
    built = load(backend, folders(), reference_model=folders("qwen2"), beta=0.1)
    for prompt, ids, values in tiny.logprobs(built.reference, GROUPS[:1]):
        expected = tiny.own_logprobs(stock(folders("qwen2")), prompt, ids).tolist()
        assert values == pytest.approx(expected, abs=1e-4)


@each_backend
@pytest.mark.parametrize("tuning", ["lora", "dora", "full"])
@pytest.mark.slow
def test_a_result_loads_everywhere(backend, tuning, folders, tmp_path):
    result, model = tmp_path / "result", folders("qwen3")
    built = load(backend, model, tuning=tuning, lora_layers=1)
    for _ in range(2):
        tiny.step(built, GROUPS, 1e-2)
    built.learner.save_result(result)
    sources = {"model": str(result)} if tuning == "full" else {"model": model, "adapter": result}
    own, readers = stock(**sources), ("pytorch", "jax" if backend == "jax" else "mlx")
    for each in (built, *(load(name, training=False, **sources) for name in readers)):
        assert_scores_like(each, own)
    if backend == "jax":  # Its environment has no MLX.
        return

    import mlx.core as mx
    from mlx_lm import utils

    in_mlx, _ = utils.load_model(tmp_path / sources["model"])
    if tuning != "full":
        write_mlx(read_adapter(result), tmp_path)
        utils.load_adapters(in_mlx, tmp_path)
        for name in readers:
            assert_scores_like(load(name, model, training=False, adapter=tmp_path), own)
    ids = [list(GROUPS[1].prompt.ids)]
    with torch.no_grad():
        logits, base = (m(input_ids=torch.tensor(ids)).logits.numpy() for m in (own, stock(model)))
    assert np.abs(np.array(in_mlx(mx.array(ids))) - logits).max() < 1e-4
    assert np.abs(base - logits).max() > 0.1


@each_backend
def test_options_that_cannot_apply_are_refused(backend, folders):
    for options, message in [
        ({"lora_layers": 3}, "has 2 blocks"),
        ({"lora_targets": ["q_prj"]}, "Did you mean 'q_proj'"),
        ({"adapter": folders(tuning="lora"), "lora_rank": 2}, "keeps its shape"),
        ({"adapter": folders("qwen3", "lora")}, "trained on this model"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(backend, folders(), **options)


@each_backend
@pytest.mark.slow
def test_reward_rises(backend, train):
    assert_learned(train(backend=backend, rewards=[digits], steps=24, group_size=16, beta=0.001))


@each_other
@pytest.mark.parametrize("begins_there", [False, True])
@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_back_end(other, begins_there, train):
    backend, other = (other, "pytorch") if begins_there else ("pytorch", other)
    options = {"beta": 0.1, "updates_per_batch": 2, "dtype": "float32", "learning_rate": 1e-3}
    whole = train(backend=backend, output="whole", **options)
    for name, then in (("same", backend), ("other", other)):
        train(backend=backend, output=name, steps=1, **options)
        resumed = train(backend=then, output=name, resume=True, **options)
        for key in ("reward", "kl", "grad_norm"):
            ours, theirs = ([step[key] for step in run.metrics] for run in (resumed, whole))
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-6)
        if then == backend:
            file = "adapter/adapter_model.safetensors"
            assert (resumed.path / file).read_bytes() == (whole.path / file).read_bytes()


@each_backend
def test_a_checkpoint_of_a_multimodal_models_text_model_resumes(backend, tmp_path):
    model = families.publish("Gemma 3", tmp_path / "base")
    tiny.step(first := load("pytorch", model), GROUPS, 1e-2)
    saved = state(first.learner, tmp_path / "older")
    families.as_text_model(tmp_path / "older")
    (learner := load(backend, model).learner).load_state(tmp_path / "older")
    np.testing.assert_equal(state(learner, tmp_path / "again"), saved)


@each_backend
@pytest.mark.parametrize("micro_batch_tokens", [None, 6])
def test_a_masked_span_is_read_but_not_trained_on(backend, micro_batch_tokens, folders):
    masked.step(folders(), folders(tuning="lora"), backend, micro_batch_tokens)


@each_backend
def test_cross_entropy_weights_give_the_supervised_gradient(backend, folders, tmp_path):
    """The first completion is only imitated, at two of its tokens. The second is only read."""
    model, adapter, prompt, ids = folders(), folders(tuning="lora"), (4, 5, 6), (20, 21, 22)
    silent = tiny.sample_of(ids, advantage=3.0, weight=0.0)
    imitated = replace(silent, cross_entropy_weights=(0.5, 0.0, 0.25))
    built = load(backend, model, adapter=adapter, adam_beta1=0, max_grad_norm=0)
    loss = tiny.step(built, [SampleGroup(ModelInput(prompt), (imitated, silent))], 1e-3).loss

    own = PeftModel.from_pretrained(stock(model), adapter, is_trainable=True)
    expected = -tiny.own_logprobs(own, prompt, ids) @ torch.tensor([0.5, 0.0, 0.25])
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    saved = state(built.learner, tmp_path / "state")
    for name, weight in own.named_parameters():
        if weight.requires_grad:
            np.testing.assert_allclose(saved[f"exp_avg/{name}"], weight.grad, atol=1e-4)
