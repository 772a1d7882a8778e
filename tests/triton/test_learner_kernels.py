"""Each of the learner's kernels against PyTorch, and its start-up check against planted errors."""

import gc
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from groupwise.backends.common.packing import completion_segments, extend, joined_paths
from groupwise.backends.pytorch.kernels.cuda import elementwise, log_softmax, tree
from groupwise.backends.pytorch.kernels.cuda.checks import Mismatch, Trial
from groupwise.backends.pytorch.kernels.cuda.learner_offers import LEARNER_OFFERS
from groupwise.backends.pytorch.kernels.operations import tree_places
from groupwise.backends.pytorch.model.packed import CUDA_TREE_DIM
from groupwise.types import ModelInput
from tests.triton.compiling import RELEASES, compile_for_gpus

OFFERS = {offer.entry: offer for offer in LEARNER_OFFERS}
CPU = torch.device("cpu")


def forest(past, lengths, seed=0):
    """Completions in two letters, so that they fork early and late. Returns paths and positions."""
    rng = random.Random(seed)
    stem = [rng.randrange(2) for _ in range(max(lengths))]
    completions = [(*stem[: rng.randrange(n)], *rng.choices(range(2), k=n))[:n] for n in lengths]
    group = SimpleNamespace(prompt=ModelInput((0,) * (past + 1)), completions=completions)
    segments = completion_segments(group, 0, extend(None, ModelInput((0,) * past)), 10**6)
    return joined_paths(segments), [at for segment in segments for at in segment.positions]


def attend_path_by_path(query, key, value, *, past, paths, window):
    """Each path is an ordinary causal sequence after the past."""
    out = torch.zeros_like(query)
    for path in map(torch.tensor, paths):
        keys = torch.cat([torch.arange(past), past + path])
        mask = torch.ones(len(path), len(keys), dtype=torch.bool).tril(past)
        mask = mask.triu(past - window + 1) if window else mask
        out[:, :, path] = F.scaled_dot_product_attention(
            query[:, :, path], key[:, :, keys], value[:, :, keys], mask, scale=0.1, enable_gqa=True
        )
    return out


def compare_attention(trial, past, lengths, heads, kv_heads, dim, window):
    paths, positions = forest(past, lengths)
    places = tree_places(past, paths, positions)
    # As a model with one projection for all three has them: strided views, by token first.
    joined = trial.random(1, len(places), heads + 2 * kv_heads, dim).requires_grad_()

    def split(x):
        query, key, value = x.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)
        return query[:, :, past:], key, value

    trial.compare(
        lambda x: tree.tree_attention(*split(x), places, 0.1, window),
        lambda x: attend_path_by_path(*split(x), past=past, paths=paths, window=window),
        joined,
    )


def compare_swiglu(trial):
    def in_halves(function):
        return lambda x: function(*x.chunk(2, -1))

    for shape in ((1, 2, 2 * 1030), (5, 2 * 3)):
        x = (4 * trial.random(*shape)).requires_grad_()
        trial.compare(in_halves(elementwise.swiglu), in_halves(lambda g, u: F.silu(g) * u), x)


def compare_rotate(trial):
    def stock(x, cos, sin):
        x = x.unflatten(2, (-1, cos.shape[2]))
        return apply_rotary_pos_emb(x, x, cos, sin, unsqueeze_dim=2)[0].flatten(2)

    for tokens, heads, dim in ((1, 1, 2), (3, 11, 96)):
        angles = trial.random(1, dim // 2, tokens).mT.repeat(1, 1, 2)
        x = trial.random(1, heads * dim, tokens).mT.requires_grad_()
        # YaRN scales both, so the turn's inverse is not its gradient.
        trial.compare(elementwise.rotate, stock, x, 1.2 * angles.cos(), 1.2 * angles.sin())


def compare_rms_norm(trial):
    stock = LlamaRMSNorm(24, eps=0.1).requires_grad_(False)
    stock.weight.copy_(trial.random(24))
    x = trial.random(1, 5, 3, 24).requires_grad_()
    for weight in (stock.weight, stock.weight.to(trial.dtype)):
        assert elementwise.rms_norm(x, weight, 0.1).dtype == x.dtype
        trial.compare(partial(elementwise.rms_norm, weight=weight, epsilon=0.1), stock, x)


def compare_target_logprobs(trial):
    for vocabulary, cap, offset in ((7, 2.0, 0), (9001, None, 150)):  # exp(150) overflows.
        raw = 3 * trial.random(2, vocabulary) + offset
        if cap is None:
            raw[0, :5000], raw[1, -2] = -torch.inf, offset + 16  # The maximum comes last.
        targets = torch.tensor([vocabulary - 1, 0])
        scaled = (raw.double() * 0.5).requires_grad_()
        logits = (scaled / cap).tanh() * cap if cap else scaled
        expected = (logits / 0.5).log_softmax(1)[range(2), targets]
        before = raw.clone()
        for derive in (False, True):
            assert torch.equal(raw, before)
            actual = log_softmax.target_logprobs(raw, targets, 0.5, cap, 0.5, derive)
            replace(trial, dtype=torch.float32).expect(actual, expected)
        trial.expect(raw, torch.autograd.grad(expected.sum() * 0.5, scaled)[0])


COMPARISONS = {
    "tree_attention": lambda trial: compare_attention(trial, 9, (70, 33, 5), 2, 1, 8, 20),
    "swiglu": compare_swiglu,
    "rotate": compare_rotate,
    "rms_norm": compare_rms_norm,
    "target_logprobs": compare_target_logprobs,
}


@pytest.mark.parametrize("entry", COMPARISONS)
def test_a_kernel_equals_pytorch_and_passes_its_check(trial, entry, backwards):
    COMPARISONS[entry](trial)
    OFFERS[entry].check(OFFERS[entry].kernel, replace(trial, heads=2, kv_heads=1))


@pytest.mark.parametrize(
    ("past", "lengths", "heads", "kv_heads", "dim", "window"),
    [
        (0, (1,), 1, 1, 16, None),
        (0, (64,), 1, 1, 16, 1),
        (65, (1, 1, 2), 6, 2, 24, None),
        (3, (70, 9, 66, 31), 1, 1, 80, None),
        (100, (70, 40), 2, 2, 16, 17),
        (5, (20, 17), 2, 1, 256, None),
    ],
)
def test_attention_over_ragged_trees(trial, past, lengths, heads, kv_heads, dim, window):
    compare_attention(trial, past, lengths, heads, kv_heads, dim, window)


def test_attentions_gradients_do_not_depend_on_the_order_of_programs(trial, request):
    places = tree_places(20, *forest(20, (40, 35)))
    query = trial.random(1, 2, len(places) - 20, 16).requires_grad_()
    shared = trial.random(1, 1, len(places), 16).requires_grad_()

    def gradients():
        out = tree.tree_attention(query, shared, shared, places, 0.3, None)
        return torch.cat([x.flatten() for x in torch.autograd.grad(out, (query, shared), query)])

    first = gradients()
    request.getfixturevalue("backwards")
    assert torch.equal(gradients(), first)


def test_no_block_that_is_seen_is_skipped():
    for seed in range(60):
        rng = random.Random(seed)
        past, window, block = rng.randrange(40), rng.choice([1, 7, 30, 999]), rng.choice([4, 16])
        paths, positions = forest(past, [rng.randint(1, 90) for _ in range(5)], seed)
        meets = tree.blocks_that_meet(
            tree_places(past, paths, positions), len(positions), window, block
        ).tolist()
        for path in paths:
            keys = [*range(past), *(past + token for token in path)]
            for end, query in enumerate(path, past + 1):
                assert all(meets[query // block][key // block] for key in keys[:end][-window:])


def test_blocks_of_other_completions_and_beyond_the_window_are_skipped():
    paths = [range(start, start + 1024) for start in range(0, 8192, 1024)]
    places = tree_places(128, paths, [*range(128, 128 + 1024)] * 8)
    assert tree.blocks_that_meet(places, 8192, 9999, 64).sum() == 8 * (16 * 2 + 16 * 17 // 2)
    assert tree.blocks_that_meet(places, 8192, 64, 64).sum() == 8 * 16 * 2


def test_layers_share_a_schedule_that_goes_with_its_pass():
    gc.collect()
    places, before = tree_places(0, [range(9)], range(9)), len(tree._schedules)
    assert tree._schedule(places, 9, 9, 16, CPU) is tree._schedule(places, 9, 9, 16, CPU)
    del places
    assert len(tree._schedules) == before


@pytest.mark.parametrize(
    ("entry", "kernel", "right", "wrong"),
    [
        ("tree_attention", tree._visible, " & (query < reach)", ""),
        ("tree_attention", tree._visible, "window < key_position", "window <= key_position"),
        ("tree_attention", tree._forward, "mixture * decay[:, None]", "mixture"),
        ("tree_attention", tree._backward_to_queries, " - delta[:, None]", ""),
        ("tree_attention", tree._backward_to_keys, "to_k * scale", "to_k"),
        ("tree_attention", tree._backward_to_keys, "to_v +=", "to_v ="),
        ("swiglu", elementwise._swiglu_forward, "g * tl.sigmoid(g)", "tl.maximum(g, 0.0)"),
        ("swiglu", elementwise._swiglu_backward, "(1 - sigmoid)", "sigmoid"),
        ("rotate", elementwise._rotate, " * sign", ""),
        ("target_logprobs", log_softmax._target_logprobs, " * tl.exp(previous - highest)", ""),
        ("target_logprobs", log_softmax._target_logprobs, " * damping", ""),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_planted_error_fails_the_check_and_the_test(plant, entry, kernel, right, wrong):
    plant(kernel, right, wrong)
    trial = Trial(CPU, torch.bfloat16, hidden=8, heads=1, kv_heads=1, head_dim=16)  # The laxer.
    with pytest.raises(Mismatch):
        OFFERS[entry].check(OFFERS[entry].kernel, trial)
    with pytest.raises(Mismatch):
        COMPARISONS[entry](replace(trial, dtype=torch.float32))


def test_a_norm_without_its_epsilon_fails_the_check(trial):
    with pytest.raises(Mismatch):
        OFFERS["rms_norm"].check(lambda x, weight, _: elementwise.rms_norm(x, weight, 0), trial)


def launch_attention(dtype, dim, past, tokens, window=None):
    places = tree_places(past, [range(tokens)], range(past, past + tokens))
    query = torch.zeros(1, 28, tokens, dim, dtype=dtype, requires_grad=True)
    key = torch.zeros(1, 4, past + tokens, dim, dtype=dtype)
    tree.tree_attention(query, key, key, places, 0.1, window).sum().backward()


def launch_a_7b_model():
    """At several lengths, of which none may compile anything again."""
    zeros = partial(torch.zeros, dtype=torch.bfloat16)
    for past, tokens, window in ((0, 1, None), (16, 32, 16), (3, 7, 1)):
        launch_attention(torch.bfloat16, 128, past, tokens, window)
        wide, angles = zeros(1, tokens, 18_944, requires_grad=True), zeros(1, tokens, 128)
        elementwise.swiglu(wide, wide).sum().backward()
        elementwise.rotate(wide[..., :3584], angles, angles).sum().backward()
        targets = torch.zeros(past + tokens, dtype=torch.long)[past:]
        log_softmax.target_logprobs(zeros(tokens, 152_064), targets, 1, None, 1, True)


def launch_the_largest_tiles():
    for dtype in (torch.bfloat16, torch.float32):
        launch_attention(dtype, CUDA_TREE_DIM, 3, 7)
    log_softmax.target_logprobs(torch.zeros(1, 50_257), torch.tensor([0]), 1, 30, 1, True)


@pytest.mark.parametrize("release", RELEASES)
def test_a_model_compiles_each_kernel_once_for_each_gpu(release):
    assert list(compile_for_gpus(launch_a_7b_model, release).values()) == [1] * 7


def test_the_widest_heads_fit_in_shared_memory():
    assert compile_for_gpus(launch_the_largest_tiles, "oldest")["_backward_to_keys"] == 2
