"""The loss and the optimiser, against hand calculations and PyTorch's own."""

import math
import random

import numpy as np
import pytest
import torch

from groupwise import Config
from groupwise.algorithm.objective import Tokens, grpo_loss
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [("token", [1 / 8, 1 / 8]), ("sequence", [1 / 4, 1 / 12]), ("constant", [1 / 40, 1 / 40])],
)
def test_weights_count_the_groups_that_are_skipped(normalization, expected):
    groups = [tiny.group((5,), [6], [6, 7, 8]), tiny.group((5,), [6, 7], [6, 7])]
    options = Config(loss_normalization=normalization)
    (kept,) = tiny.samples_of(groups, [[1, -1], [0, 0]], options, 10)
    assert [each.policy_weights[0] for each in kept.samples] == pytest.approx(expected)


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
            policy_weights=array([0.25] * 4),
            kl_weights=array([0.5, 0.0, 0.0, 0.0]),
            cross_entropy_weights=array([0.0, 0.0, 0.0, 0.3]),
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
        others = 0.1 * 0.5 * 1.5 * (math.e - 2) + 0.3 * 2
        assert (result.total - result.policy).item() == pytest.approx(others)
    in_torch.policy.backward()
    assert logprobs.grad.tolist() == pytest.approx([0, 1.5 / 4, -0.5 / 4, 0])


def test_the_optimiser_is_adamw_with_clipping():
    options = {"adam_beta1": 0.8, "adam_beta2": 0.9, "weight_decay": 0.1, "max_grad_norm": 0.01}
    backend, groups = tiny.backend(**options), tiny.random_groups(random.Random(0))
    expected = tiny.weights(backend).requires_grad_()
    adamw = torch.optim.AdamW([expected], 1e-2, (0.8, 0.9), weight_decay=0.1)
    for _ in range(3):
        backend.learner.forward_backward(groups)
        gradient = tiny.gradients(backend)
        expected.grad = gradient * 0.01 / gradient.norm()
        adamw.step()
        assert tiny.step(backend, groups, 1e-2).grad_norm == pytest.approx(
            gradient.norm().item(), rel=1e-4
        )
    torch.testing.assert_close(tiny.weights(backend), expected)
