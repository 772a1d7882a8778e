"""The fast path against the plain path, and both against the stock forward pass."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groupwise.backends.common.planner import LearningPlan
from groupwise.backends.pytorch.model.head import Head
from groupwise.types import ModelInput, SampleGroup
from tests.helpers import tiny
from tests.helpers.watching import close, count_tokens

ONE_PASS = LearningPlan(micro_batch_tokens=4096, head_chunk=700, checkpointing=False)


def same_gradients(first, second, groups):
    losses = [backend.learner.forward_backward(groups).sums for backend in (first, second)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4, rel=1e-5)  # Some sums pass 100.
    assert tiny.gradients(second).abs().max() > 1e-3
    close(tiny.gradients(first), tiny.gradients(second).float())


@pytest.mark.parametrize("kind", tiny.FAST)
def test_logprobs_and_gradients_equal_the_plain_paths(kind):
    options = {"beta": 0.1, "temperature": 0.8}
    fast, plain = tiny.backend(kind, **options), tiny.backend(kind, fast_path=False, **options)
    assert fast.model.fast
    assert not plain.model.fast
    groups = tiny.random_groups(random.Random(0))
    assert min(len(group.prompt.ids) for group in groups) > tiny.WINDOW

    def stock(model):
        pairs = [(group.prompt.ids, target.ids) for group in groups for target in group.samples]
        return torch.cat([tiny.own_logprobs(model, *pair, 0.8) for pair in pairs]).detach()

    for backend in (fast, plain):
        policy, reference = tiny.scored(backend, groups, ONE_PASS)
        close(policy, stock(plain.model.policy.model))
        close(reference, stock(tiny.model(kind)))
    if kind == "qwen3_5_text":  # In float32, transformers' own gradient is nearly 1e-4 off.
        tiny.compute_in_float64(plain)
    same_gradients(fast, plain, groups)


@pytest.mark.parametrize("kind", [*tiny.FAST, *tiny.PLAIN])
def test_the_samplers_logprobs_equal_the_learners(kind):
    backend = tiny.backend(kind, temperature=0.8)
    prompts = [group.prompt.ids for group in tiny.random_groups(random.Random(1))]
    sampled = tiny.sample(backend, prompts, temperature=0.8)
    assert len({len(each.ids) for group in sampled for each in group}) > 2

    groups = [
        SampleGroup(ModelInput(prompt), tuple(tiny.sample_of(each.ids) for each in group))
        for prompt, group in zip(prompts, sampled, strict=True)
    ]
    recorded = [value for group in sampled for each in group for value in each.logprobs]
    close(tiny.scored(backend, groups, ONE_PASS)[0], torch.tensor(recorded))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gemma2", "opt", *tiny.HYBRID])
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_splitting_a_group_keeps_the_prompts_gradient(kind, tokens, checkpointing):
    split = tiny.backend(
        kind, beta=0.1, micro_batch_tokens=tokens, gradient_checkpointing=checkpointing
    )
    plain = tiny.backend(kind, beta=0.1, fast_path=False)
    same_gradients(split, plain, tiny.random_groups(random.Random(2), (9, 30, 14, 6)))


@pytest.fixture(scope="module", params=["gemma3_text", "qwen3_5_text"])
def paths(request):
    """The fast path, the plain path, and the plain path in float64."""
    backends = [tiny.backend(request.param, beta=0.1, fast_path=on) for on in (True, False, False)]
    tiny.compute_in_float64(backends[2])
    return backends


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    shared=st.integers(0, 40),
    longest=st.sampled_from([2, 12, 260]),
    letters=st.sampled_from([1, 2, 90]),
    seed=st.integers(0, 99),
)
def test_any_arrangement_of_prompts(paths, lengths, shared, longest, letters, seed):
    """One-token prompts, long completions, and sequences that are equal or begin alike."""
    groups = tiny.random_groups(random.Random(seed), lengths, shared, 4, longest, letters)
    losses = [backend.learner.forward_backward(groups).sums for backend in paths[:2]]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4, rel=1e-5)
    fast, plain = map(tiny.gradients, paths[:2])
    assert plain.abs().max() > 1e-3
    if not (fast - plain).abs().max() <= 1e-4:
        # Over a long completion, transformers' own float32 gradient can be 6e-4 off.
        paths[2].learner.forward_backward(groups)
        exact = tiny.gradients(paths[2]).float()
        assert (fast - exact).abs().max() <= 4 * (plain - exact).abs().max()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("beta", [0, 0.1])
def test_tuning_the_last_blocks(beta, layers, checkpointing):
    def build(**options):
        model = tiny.model(num_hidden_layers=4)
        return tiny.backend(model, lora_layers=layers, beta=beta, **options)

    fast = build(gradient_checkpointing=checkpointing, micro_batch_tokens=16)
    tuned = {name.split(".layers.")[1][0] for name in fast.model.policy.trainable}
    assert tuned == set("0123"[-layers:])
    same_gradients(fast, build(fast_path=False), tiny.random_groups(random.Random(3)))


@pytest.mark.parametrize("kind", tiny.HYBRID)
def test_tuning_the_last_block_or_all_weights_of_a_hybrid(kind):
    for how in ({"lora_layers": 1}, {"tuning": "full"}):
        both = [tiny.backend(kind, beta=0.1, fast_path=fast, **how) for fast in (True, False)]
        same_gradients(*both, tiny.random_groups(random.Random(3), letters=2))


@pytest.mark.parametrize(("kind", "with_prompts"), [("qwen3_5_text", 2), ("gemma4_text", 1)])
def test_a_hybrid_computes_a_prompt_once_and_only_as_far_as_its_last_state(kind, with_prompts):
    backend = tiny.backend(kind)
    group = SampleGroup(
        ModelInput(tuple(range(4, 25))), tuple(tiny.sample_of((n, 7, 8)) for n in range(4, 9))
    )
    counts = count_tokens(backend, "mlp")
    backend.learner.forward_backward([group])
    assert counts == {block: 5 * 3 + 20 * (block < with_prompts) for block in counts}


def test_each_token_is_computed_once():
    backend = tiny.backend(tiny.model(num_hidden_layers=3), lora_layers=2, beta=0.1)
    groups = tiny.random_groups(random.Random(4), (9, 14, 6), shared=4)
    prompts = 4 + (9 - 5) + (14 - 5) + (6 - 5)
    groups[0] = SampleGroup(
        groups[0].prompt, tuple(map(tiny.sample_of, [(5, 6, 7), (8,), (5, 6), (5, 9)]))
    )
    completions = 5 + sum(len(target.ids) for group in groups[1:] for target in group.samples)
    counts = count_tokens(backend, "mlp")
    backend.learner.forward_backward(groups)
    assert counts == {
        0: prompts + completions,  # Frozen: once for the policy and the reference.
        1: 2 * (prompts + completions),
        2: 2 * completions,  # The last block gives a prompt only keys and values.
    }


def test_sampling_computes_each_distinct_token_once():
    backend = tiny.backend()
    prompts = [group.prompt.ids for group in tiny.random_groups(random.Random(4), (9, 14, 6), 4)]
    counts = count_tokens(backend, "mlp")
    sampled = tiny.sample(backend, prompts, 8, temperature=0.3)
    written = sum(len({c.ids[:i] for c in group for i in range(len(c.ids))}) for group in sampled)
    assert written < sum(len(each.ids) for group in sampled for each in group) - 3 * 7
    assert counts == {0: 4 + 4 + 9 + 1 + written, 1: written}


@pytest.mark.parametrize("kind", tiny.PLAIN)
def test_other_models_train_on_the_plain_path_and_say_so(kind, caplog):
    backend = tiny.backend(kind, gradient_checkpointing=True, micro_batch_tokens=30)
    assert "Using the plain path" in caplog.text
    assert "plain path" in backend.info.description
    groups, policy = tiny.random_groups(random.Random(6)), backend.model.policy
    loss = sum(
        -0.05 * each.advantages[0] * tiny.own_logprobs(policy.model, prompt.ids, each.ids).sum()
        for prompt, samples, *_ in groups
        for each in samples
    )
    expected = torch.cat(
        [g.flatten() for g in torch.autograd.grad(loss, [*policy.trainable.values()])]
    )
    backend.learner.forward_backward(groups)
    assert expected.abs().max() > 1e-3
    close(tiny.gradients(backend), expected)


def test_the_probe_catches_a_model_that_mixes_tokens_outside_attention(caplog):
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    assert not tiny.backend(model).model.fast
    assert "log-probabilities differ" in caplog.text


def test_the_probe_catches_a_cap_that_only_large_logits_feel(caplog):
    def cap(_, __, output):
        output.logits = output.logits.clamp(max=50)

    model = tiny.model()
    model.register_forward_hook(cap)
    assert not tiny.backend(model).model.fast
    assert "transforms its logits" in caplog.text


def test_between_calls_the_model_is_a_stock_one():
    trainer = tiny.trainer(beta=0.1, gradient_checkpointing=True)
    trainer.update(trainer.generate(["hi"]), [[1, 0, 0, 0]])
    model = tiny.backend_of(trainer).model.policy.model
    assert not any("forward" in vars(module) for module in model.modules())
    assert model.generate(
        input_ids=torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3
    ).shape == (1, 5)


def test_bfloat16_stays_near_float32():
    half = tiny.backend(tiny.model(initializer_range=0.05), dtype="bfloat16", beta=0.1)
    full = tiny.backend(tiny.model(initializer_range=0.05), beta=0.1)
    assert half.model.fast
    groups = tiny.random_groups(random.Random(5))
    for backend in (half, full):
        backend.learner.forward_backward(groups)
    assert torch.cosine_similarity(tiny.gradients(half), tiny.gradients(full), 0) > 0.999
    ((completion,),) = tiny.sample(half, [(5, 6, 7)], count=1, stop_below=0)
    expected = tiny.own_logprobs(full.model.policy.model, (5, 6, 7), completion.ids)
    assert completion.logprobs == pytest.approx(expected.tolist(), abs=0.02)


def test_tokens_that_are_only_read_skip_the_head(monkeypatch):
    rows, real = [], Head.logprobs
    monkeypatch.setattr(
        Head, "logprobs", lambda h, x, *rest: rows.append(len(x)) or real(h, x, *rest)
    )
    fast, plain = (tiny.backend(beta=0.1, fast_path=each) for each in (True, False))
    weights = (0.1, 0.0, 0.0, 0.1)
    partly = replace(tiny.sample_of((5, 6, 7, 8)), policy_weights=weights, kl_weights=weights)
    rows.clear()
    same_gradients(
        fast, plain, [SampleGroup(ModelInput((4, 9, 9)), (partly, tiny.sample_of((5, 6, 9))))]
    )
    assert rows == [4, 4]  # Of five in the trie, for the reference and for the policy.
