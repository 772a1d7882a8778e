import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from groupwise import Config
from groupwise.algorithm.advantages import group_advantages
from groupwise.algorithm.intervals import accuracy_interval, change_interval
from groupwise.algorithm.objective import Tokens, grpo_loss
from groupwise.algorithm.schedule import learning_rate
from groupwise.algorithm.targets import build_targets
from tests.helpers import tiny


def test_advantages_by_hand():
    rewards = [[1, 0], [3, 3, 0]]
    assert group_advantages(rewards, "none") == [[0.5, -0.5], [1, 1, -2]]
    assert group_advantages(rewards, "group")[1][2] == pytest.approx(-2 / (math.sqrt(3) + 1e-4))
    assert group_advantages(rewards, "batch")[0][0] == pytest.approx(0.5 / (math.sqrt(2.3) + 1e-4))


def test_an_unjudged_completion_does_not_skew_its_group():
    assert group_advantages([[-1, -3, None], [None, 5], [None, None]], "none") == [
        [1, -1, 0],
        [0, 0],
        [0, 0],
    ]


@given(st.lists(st.integers(-50, 50), min_size=2, max_size=16), st.integers(-100, 100))
def test_advantages_sum_to_zero_and_ignore_a_shift(rewards, shift):
    plain, shifted = group_advantages([rewards, [r + shift for r in rewards]], "group")
    assert sum(plain) == pytest.approx(0, abs=1e-9)
    assert shifted == pytest.approx(plain, abs=1e-9)


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [("token", [1 / 8, 1 / 8]), ("sequence", [1 / 4, 1 / 12]), ("constant", [1 / 40, 1 / 40])],
)
def test_weights_count_the_groups_that_are_skipped(normalization, expected):
    groups = [tiny.group((5,), [6], [6, 7, 8]), tiny.group((5,), [6, 7], [6, 7])]
    options = Config(loss_normalization=normalization)
    (kept,) = build_targets(groups, [[1, -1], [0, 0]], options, 10, 0)
    assert [target.weights[0] for target in kept.targets] == pytest.approx(expected)


def test_the_objective_by_hand_in_two_frameworks():
    ratios, advantages = [1.5, 1.5, 0.5, 0.5], [1.0, -1.0, 1.0, -1.0]

    def loss(xp, array, logprobs, stop_gradient):
        old = array([-2 - math.log(ratio) for ratio in ratios])
        tokens = Tokens(
            logprobs,
            old,
            array([False] * 4),
            array([-1.0] * 4),
            array(advantages),
            array([0.25] * 4),
        )
        return grpo_loss(tokens, Config(beta=0.1, epsilon_high=0.3), xp, stop_gradient)

    logprobs = torch.full((4,), -2.0, requires_grad=True)
    for result in (
        loss(np, np.array, np.full(4, -2.0), np.copy),
        in_torch := loss(torch, torch.tensor, logprobs, torch.Tensor.detach),
    ):
        assert result.policy.item() == pytest.approx(-(1.3 - 1.5 + 0.5 - 0.8) / 4)
        assert result.kl.item() == pytest.approx(4 * (math.e - 2))
        assert result.clipped.item() == 2
    in_torch.policy.backward()
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5 / 4, -0.5 / 4, 0])


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_schedules(schedule, after_warmup):
    options = Config(steps=5, warmup_steps=2, learning_rate=1, schedule=schedule)
    rates = [learning_rate(step, options) for step in range(5)]
    assert rates == pytest.approx([1 / 3, 2 / 3, *after_warmup])


def test_the_optimiser_is_adamw_with_clipping():
    options = {"adam_beta1": 0.8, "adam_beta2": 0.9, "weight_decay": 0.1, "max_grad_norm": 0.01}
    backend, groups = tiny.backend(**options), tiny.random_groups(random.Random(0))
    expected = tiny.weights(backend).requires_grad_()
    adamw = torch.optim.AdamW([expected], 1e-2, (0.8, 0.9), weight_decay=0.1)
    for _ in range(3):
        backend.learner.accumulate(groups)
        gradient = tiny.gradients(backend)
        expected.grad = gradient * 0.01 / gradient.norm()
        adamw.step()
        assert backend.learner.step(groups, 1e-2).grad_norm == pytest.approx(
            gradient.norm().item(), rel=1e-4
        )
    torch.testing.assert_close(tiny.weights(backend), expected)


def test_wilsons_interval_by_hand():
    assert accuracy_interval([1] * 50 + [0] * 50) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert accuracy_interval([0] * 10) == pytest.approx((0, 0.2775), abs=1e-4)


@pytest.mark.parametrize(
    ("n", "gain", "loss"), [(200, 0.3, 0.05), (200, 0.1, 0.1), (20, 0.05, 0.0)]
)
def test_the_paired_interval_covers_the_true_change(n, gain, loss):
    rng = random.Random(0)
    draws = (rng.choices([1, -1, 0], [gain, loss, 1 - gain - loss], k=n) for _ in range(500))
    covered = sum(low <= gain - loss <= high for low, high in map(change_interval, draws))
    assert covered / 500 > 0.925
    assert n < 100 or covered / 500 < 0.98
