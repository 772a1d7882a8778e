"""The kernels for decoding, one by one, against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from groupwise.backends.pytorch.kernels import Kernels, sampling
from groupwise.backends.pytorch.kernels.cuda import (
    decode_attention,
    decode_checks,
    decode_linear,
    decode_rotary,
)
from groupwise.backends.pytorch.kernels.cuda import sampling as triton_sampling
from groupwise.backends.pytorch.kernels.cuda.checks import TOLERANCE, Mismatch, Trial, accept
from groupwise.backends.pytorch.kernels.cuda.decode_attention import PieceTables, Reader
from groupwise.backends.pytorch.kernels.cuda.offers import OFFERS
from groupwise.backends.pytorch.kernels.operations import LinearWeights, Variant
from groupwise.types import SamplingParams

CPU = torch.device("cpu")
DECODING = [offer for offer in OFFERS if offer.entry in ("decode_blocks", "choose_tokens")]


@pytest.fixture
def small():
    return Trial(CPU, torch.float32, hidden=72, heads=2, kv_heads=1, head_dim=8)


def test_the_kernels_pass_their_checks_in_any_order_of_programs(trial, backwards, caplog):
    kernels = accept(Kernels(), DECODING, trial)
    assert (kernels.description, caplog.text) == ("Triton kernels", "")


def test_rounding_takes_under_half_of_the_tolerance_for_swiglu(small, monkeypatch):
    """Each model's sizes draw other numbers, and the unluckiest must pass too."""
    monkeypatch.setitem(TOLERANCE, torch.bfloat16, TOLERANCE[torch.bfloat16] / 2)
    for hidden in (16, 32, 48, 64):
        decode_checks.check_mlp(replace(small, dtype=torch.bfloat16, hidden=hidden))


def test_a_product_sums_over_several_tiles_in_each_split(small):
    decode_checks.check_mlp(replace(small, hidden=24), rows=1, inner=600)


def test_attention_for_more_readers_and_pieces_than_one_launch_has_lanes_and_programs(small):
    many_heads = replace(small, heads=24)  # Two rows fill a tile.
    decode_checks.check_attention(many_heads, own=(2100, 3, 5, 7, 4))


def test_a_shared_slot_is_in_one_piece_and_shapes_follow_the_batch_size():
    prompts = [np.r_[:600, start : start + 40] for start in (600, 700)]
    readers = [Reader(prompts[n % 2], np.arange(9) + 1000 + 10 * n) for n in range(8)]
    make = PieceTables(group=7)
    slots, pieces, (count,), *_ = tables = make(readers, 8)
    read = np.concatenate([slots[first : first + size] for first, size, *_ in pieces[:count]])
    assert sorted(read) == sorted({slot for reader in readers for slot in np.concatenate(reader)})
    assert [table.shape for table in make(readers[:3], 8)] == [table.shape for table in tables]


def test_the_far_end_of_a_cache_of_over_two_billion_numbers(tmp_path):
    trial = Trial(CPU, torch.bfloat16, hidden=16, heads=3, kv_heads=3, head_dim=16)
    shape = 3, 2**26 + 1, 16  # The file is sparse: only the pages that are written take room.
    cache = torch.from_file(str(tmp_path / "cache"), True, int(np.prod(shape)), dtype=trial.dtype)
    cache, x, last = cache.view(shape), trial.random(1, 16), np.array([2**26])
    layer = LinearWeights(trial.random(48, 16))
    product, no_turn = decode_linear.Projection([layer] * 3)(x), (x * 0 + 1, x * 0)
    # Keys and values are the same here, so one tensor holds both.
    queries = decode_rotary.rotate_and_store(
        product, None, 0.0, *no_turn, cache, cache, torch.tensor(last)
    )
    tables = list(map(torch.tensor, PieceTables(1)([Reader(last[:0], last)], None)))
    variant = Variant(1.0, None, None, None)
    out = decode_attention.attend(queries, cache, cache, torch.tensor([0]), tables, variant)
    trial.expect(cache[:, -1].flatten(), layer.weight @ x[0])
    trial.expect(out[0], layer.weight @ x[0])


@pytest.mark.parametrize("vocabulary", [5, 4500])
def test_the_same_random_numbers_give_the_same_tokens(small, vocabulary):
    decode_checks.check_sampling(
        triton_sampling.choose_tokens, replace(small, vocabulary=vocabulary)
    )


def choose(logits, uniform, **options):
    rows = [SamplingParams(1, **options)]
    settings, uniforms = torch.tensor(sampling.settings_of(rows)), torch.full((1, 2), uniform)
    return triton_sampling.choose_tokens(
        logits[None], uniforms, settings, sampling.Methods.of(rows)
    )


WAYS = [{}, {"temperature": 0.0}, {"temperature": 1e-4}, {"top_k": 1}, {"top_p": 1e-6}]


@pytest.mark.parametrize("options", WAYS)
def test_the_extreme_random_numbers_never_draw_an_impossible_token(options):
    logits = torch.full((400,), -torch.inf)
    logits[200] = 3.0
    for uniform in (0.0, 1 - 2**-24):
        assert [x.item() for x in choose(logits, uniform, **options)] == [200, 0.0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("options", WAYS)
def test_logits_that_are_not_numbers_show_in_the_logprob_and_give_a_real_id(options):
    for logits in (torch.full((130,), torch.nan), torch.tensor([1.0, torch.nan, 2.0])):
        token, logprob = choose(logits, 0.5, **options)
        assert 0 <= token < len(logits)
        assert logprob.isnan()


MLP, ROTARY, ATTENTION = (
    decode_checks.check_mlp,
    decode_checks.check_rotary,
    decode_checks.check_attention,
)


def check_sampling(trial):
    decode_checks.check_sampling(triton_sampling.choose_tokens, trial)


@pytest.mark.parametrize("check", [MLP, ROTARY, ATTENTION, check_sampling])
def test_with_nothing_planted_a_check_passes(small, check):
    check(replace(small, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("check", "kernel", "right", "wrong"),
    [
        (MLP, decode_linear._project, "/ inputs + epsilon", "/ (inputs + 64) + epsilon"),
        (MLP, decode_linear.read_product, "layer * rank", "0 * rank"),
        (MLP, decode_linear._add_and_norm, "x += read", "x -= read"),
        (MLP, decode_linear._swiglu, "sigmoid(gate)", "sigmoid(value)"),
        (ROTARY, decode_rotary._rotate_and_store, "y * c + x * s", "y * c - x * s"),
        (ATTENTION, decode_attention._attend_to_pieces, "behind >= 0", "behind >= -1"),
        (ATTENTION, decode_attention._attend_to_pieces, "behind < window", "behind <= window"),
        (ATTENTION, decode_attention._join_pieces, "real, 0.0) * share", "real, 0.0)"),
        (check_sampling, triton_sampling._summarize_blocks, "token < limit", "token < width"),
        (check_sampling, triton_sampling._choose, "tl.load(settings + 2) *", "1.0 *"),
        (check_sampling, triton_sampling._draw, "uniforms + 1", "uniforms"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_check_catches_a_planted_error(small, plant, check, kernel, right, wrong):
    plant(kernel, right, wrong)
    with pytest.raises(Mismatch):
        check(replace(small, dtype=torch.bfloat16))  # Where the tolerance is widest.
