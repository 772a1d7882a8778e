"""What every back end promises the loop, checked on each against transformers' own forward pass.

On a Mac this runs MLX on Metal.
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
from groupwise.backends.common.tensor_files import read_tensors
from tests.helpers import masked, tiny
from tests.helpers.task import assert_learned, digits

BACKENDS = ("pytorch", "mlx")
each_backend = pytest.mark.parametrize("backend", BACKENDS)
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
    return load_backend(config, training=training)


def stock(model, adapter=None):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    return PeftModel.from_pretrained(loaded, adapter) if adapter else loaded


def state(learner, folder):
    folder.mkdir()
    learner.save_state(folder)
    return read_tensors(folder / "learner.safetensors")


def assert_scores_like(a_backend, model, temperature=1.0):
    found = a_backend.logprobs(GROUPS)
    assert len(found) == 12
    for (prompt, ids), values in found.items():
        expected = tiny.own_logprobs(model, prompt, ids, temperature).tolist()
        assert values == pytest.approx(expected, abs=1e-4)


@each_backend
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "phi3", "gemma3_text"])
def test_samples_and_scores_are_the_models_own(backend, kind, folders):
    model, adapter = folders(kind), folders(kind, "dora")
    built, own = load(backend, model, adapter=adapter, temperature=0.7), stock(model, adapter)
    assert_scores_like(built, own, 0.7)
    prompts = [group.prompt_ids for group in GROUPS]
    sampled = tiny.sample(built, prompts, temperature=0.7)
    for prompt, group in zip(prompts, sampled, strict=True):
        for each in group:
            expected = tiny.own_logprobs(own, prompt, each.ids, 0.7).tolist()
            assert each.logprobs == pytest.approx(expected, abs=1e-4)
            assert (each.ids[-1] < 12) == (each.finish_reason == "stop")


@pytest.mark.parametrize("cuts", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.6}], ids=str)
def test_both_draw_the_same_tokens(cuts, folders):
    def tokens(backend):
        built = load(backend, folders(), training=False)
        sampled = tiny.sample(built, [group.prompt_ids for group in GROUPS], **cuts)
        return [[each.ids for each in group] for group in sampled]

    assert tokens("mlx") == tokens("pytorch")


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
def test_five_steps_agree(options, folders, tmp_path):
    tuning = options.get("tuning", "lora")
    adapter = None if tuning == "full" else folders(tuning=tuning)

    def five_steps(backend):
        built = load(backend, folders(), adapter=adapter, temperature=0.8, **options)
        before, old = state(built.learner, tmp_path / f"{backend}-0"), built.logprobs(GROUPS)
        reused = [
            replace(
                g, targets=[replace(t, old_logprobs=old[g.prompt_ids, t.ids]) for t in g.targets]
            )
            for g in GROUPS
        ]
        updates = [built.learner.step(reused if i else GROUPS, 1e-3) for i in range(5)]
        figures = [(u.loss, u.kl or 0, u.clipped, u.grad_norm) for u in updates]
        return np.array(figures), before, state(built.learner, tmp_path / backend)

    (figures, before, after), (mlx_figures, _, mlx_after) = map(five_steps, BACKENDS)
    assert figures[-1, 2] > 0, "nothing was clipped, so the old log-probabilities went untested"
    assert mlx_figures == pytest.approx(figures, rel=1e-4, abs=1e-4)
    assert mlx_after.keys() == after.keys()
    assert max(np.abs(after[name] - value).max() for name, value in before.items()) > 4e-3
    for name, value in after.items():
        assert np.abs(mlx_after[name] - value).max() < 1e-4, name


@each_backend
def test_an_interrupted_step_changes_nothing_and_an_empty_one_counts(backend, folders):
    def interrupt(*_):
        raise KeyboardInterrupt

    options = {"adapter": folders(tuning="lora"), "gradient_checkpointing": True, "beta": 0.1}
    whole, broken = (load(backend, folders(), **options) for _ in range(2))
    with pytest.raises(KeyboardInterrupt):
        broken.learner.step(GROUPS, 1e-2, interrupt)
    assert broken.learner.version == 0
    for built in (whole, broken):
        assert built.learner.step(GROUPS, 1e-2).kl == pytest.approx(0, abs=1e-6)
        assert built.learner.step([], 1e-2).grad_norm == 0
    assert broken.logprobs(GROUPS) == whole.logprobs(GROUPS)
    assert tiny.sample(broken, [(4, 5)])[0][0].policy_version == 2


@each_backend
def test_a_gradient_that_is_not_finite_is_skipped(backend, folders):
    built = load(backend, folders())
    before = built.logprobs(GROUPS)
    wild = replace(GROUPS[0], targets=(tiny.target((5, 6), float("inf")),))
    assert built.learner.step([wild], 1e-2).skipped
    assert built.logprobs(GROUPS) == before


@each_backend
def test_a_separate_reference_is_measured(backend, folders):
    built = load(backend, folders(), reference_model=folders("qwen2"), beta=0.1)
    for (prompt, ids), values in built.learner.reference_logprobs(GROUPS[:1]).items():
        expected = tiny.own_logprobs(stock(folders("qwen2")), prompt, ids).tolist()
        assert values == pytest.approx(expected, abs=1e-4)


@each_backend
@pytest.mark.parametrize("tuning", ["lora", "dora", "full"])
@pytest.mark.slow
def test_a_result_loads_everywhere(backend, tuning, folders, tmp_path):
    import mlx.core as mx
    from mlx_lm import utils

    from groupwise.backends.common.adapters import read_adapter, write_mlx

    result, model = tmp_path / "result", folders("qwen3")
    built = load(backend, model, tuning=tuning, lora_layers=1)
    for _ in range(2):
        built.learner.step(GROUPS, 1e-2)
    built.learner.save_result(result)
    sources = {"model": str(result)} if tuning == "full" else {"model": model, "adapter": result}
    own = stock(**sources)
    for each in (built, *(load(name, training=False, **sources) for name in BACKENDS)):
        assert_scores_like(each, own)

    in_mlx, _ = utils.load_model(tmp_path / sources["model"])
    if tuning != "full":
        write_mlx(read_adapter(result), tmp_path)
        utils.load_adapters(in_mlx, tmp_path)
        for name in BACKENDS:
            assert_scores_like(load(name, model, training=False, adapter=tmp_path), own)
    ids = [list(GROUPS[1].prompt_ids)]
    with torch.no_grad():
        logits, base = (m(input_ids=torch.tensor(ids)).logits.numpy() for m in (own, stock(model)))
    assert np.abs(np.array(in_mlx(mx.array(ids))) - logits).max() < 1e-4
    assert np.abs(base - logits).max() > 0.1


@each_backend
def test_options_that_cannot_apply_are_refused(backend, folders):
    for options, message in [
        ({"lora_layers": 3}, "has 2 blocks"),
        ({"lora_targets": ["q_prj"]}, "Did you mean 'q_proj'"),
        ({"adapter": folders(tuning="lora"), "lora_rank": 2}, "shapes a new adapter"),
        ({"adapter": folders("qwen3", "lora")}, "trained on this model"),
    ]:
        with pytest.raises(UsageError, match=message):
            load(backend, folders(), **options)


@each_backend
@pytest.mark.slow
def test_reward_rises(backend, train):
    assert_learned(train(backend=backend, rewards=[digits], steps=24, group_size=16, beta=0.001))


@each_backend
@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_back_end(backend, train):
    other = BACKENDS[BACKENDS.index(backend) - 1]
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
@pytest.mark.parametrize("micro_batch_tokens", [None, 6])
def test_a_masked_span_is_read_but_not_trained_on(backend, micro_batch_tokens, folders):
    masked.step(folders(), folders(tuning="lora"), backend, micro_batch_tokens)
