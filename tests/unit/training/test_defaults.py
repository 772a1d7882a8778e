"""The rules that choose a run's options, on first samples and speeds that are made up by hand."""

from dataclasses import replace

import pytest

from groupwise import Config
from groupwise.rewards.scores import Score
from groupwise.training.defaults import Evidence, choose, needs_trial
from groupwise.training.golds import GoldLengths
from groupwise.training.state import Experience
from groupwise.training.trial import Speed, Trial
from groupwise.types import Completion, Group, Problem

FAST, SLOW = Speed(1e-4, 0, 0, 0), Speed(4e-3, 0, 0, 0)
LABELS = GoldLengths(mean=4, longest=9)


def trial(lengths, limit=128, speed=SLOW, rewards=None, text=""):
    """Eight prompts of 50 tokens, of which 20 are shared. A reply of `limit` tokens is cut off."""
    groups, scores = [], []
    for number in range(8):
        ends = [(n, "length" if n == limit else "stop") for n in lengths]
        replies = [replace(Completion.from_text(text, end), ids=(1,) * n) for n, end in ends]
        groups.append(Group(Problem("?"), (0,) * 20 + (number + 1,) * 30, tuple(replies)))
        scores.append([Score({"r": value}, {"r": 1}) for value in rewards or [0] * len(lengths)])
    return Trial(Experience(groups, [], [], {"flat_groups": 0.5}), scores, limit, speed)


def chosen(first, golds=LABELS, matching=None, problems=2000, held_out=(200,), **options):
    width = options.pop("width", 576)
    config, choices = choose(
        Config(**options), Evidence(width, problems, held_out, golds, first, matching)
    )
    assert all(getattr(config, c.option) == c.value and c.reason for c in choices)
    return {choice.option: choice.value for choice in choices}


def test_a_steps_cost_by_hand():
    first = trial([10, 30], speed=Speed(0.01, 0.002, 0.1, 0.05))
    costs = Evidence(576, 100, [], LABELS, first, None).costs(Config(steps=1, group_size=4))
    tokens = 20 + 8 * 30 + 32 * 20
    assert costs.sampling == pytest.approx(tokens * (0.004 + 0.002) + 30 * 0.1 + 32 * 0.05)
    assert costs.learning == pytest.approx(0.5 * tokens * 0.01)


def test_lengths_past_the_first_samples_limit_follow_the_rate_at_which_replies_ended():
    first = trial([100, 100, 100, 128])
    assert first.mean_length(50) == 50
    assert first.mean_length(128) == 107
    assert first.mean_length(10**6) == pytest.approx(107 + 0.25 * (8 * 428) / 24.5)


def test_a_model_that_seldom_matches_the_golds_is_warmed_up_and_gets_their_length():
    choices = chosen(trial([128] * 4), matching=0.0)
    assert choices["sft_steps"] >= 20
    assert choices["max_completion_length"] == 16
    assert choices["learning_rate"] <= 1e-4


@pytest.mark.parametrize(
    ("matching", "options"),
    [(0.5, {}), (None, {}), (0, {"steps": 30}), (0, {"epochs": 1}), (0, {"sft_steps": 0})],
)
def test_no_warm_up_is_chosen(matching, options):
    assert "sft_steps" not in chosen(trial([5] * 4), matching=matching, **options)


def test_what_the_user_sets_stands_even_at_its_default():
    given = {"max_completion_length": 512, "prompts_per_step": 8, "eval_size": 1000}
    given |= {"learning_rate": 5e-5}
    assert set(chosen(trial([128] * 4), held_out=[1000], **given)) == {"steps"}
    assert chosen(None, **given, steps=100) == {}
    assert not needs_trial(Config(**given, steps=100))
    assert not needs_trial(Config().with_defaults_set())
    assert "schedule" not in chosen(None, max_completion_length=8, steps=9, schedule="constant")


@pytest.mark.parametrize(
    ("first", "options", "length"),
    [
        (trial([10, 20, 30, 50]), {}, 80),
        (trial([2] * 4), {}, 64),
        (trial([128] * 4), {}, 512),
        (trial([100, 1024, 1024, 1024], limit=1024, speed=FAST), {}, 2048),
        (trial([40, 128, 128, 128]), {}, 48),
        (trial([40, 128, 128, 128]), {"steps": 30}, 512),
        (trial([40, 128, 128, 128], speed=FAST), {}, 512),
        (trial([40, 128, 128, 128], text="<think>"), {}, 512),
        (trial([40, 120, 128, 128], rewards=[0, 1, 0, 0]), {}, 128),
    ],
)
def test_the_completion_length(first, options, length):
    assert chosen(first, **options)["max_completion_length"] == length


def test_steps_fill_the_time_but_stop_at_two_passes():
    # A step computes 20 + 8 * 30 + 64 * 20 tokens, and costs 0.4 + 0.5 of their learning time.
    step, evaluations = 1540 * 0.9 * 4e-3, 2 * (20 + 200 * 50) * 0.4 * 4e-3
    assert (480 - evaluations) / step == pytest.approx(80.8, abs=0.1)
    assert chosen(trial([20] * 4))["steps"] == 80
    assert chosen(trial([20] * 4), problems=120)["steps"] == 30
    fast = chosen(trial([20] * 4, speed=FAST))
    assert (fast["steps"], fast["prompts_per_step"]) == (250, 16)


def test_a_slow_job_gets_smaller_steps_and_a_smaller_evaluation():
    choices = chosen(trial([128] * 4), held_out=[1000])
    assert (choices["steps"], choices["prompts_per_step"], choices["eval_size"]) == (20, 4, 128)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"steps": 10}, 4e-4),
        ({"steps": 112}, 2e-4),
        ({"steps": 112, "width": 2304}, 1e-4),
        ({"steps": 28, "tuning": "full"}, 2e-5),
        ({"steps": 28, "sft_steps": 5}, 1e-4),
    ],
)
def test_the_rate(options, rate):
    expected = {"learning_rate": rate, "schedule": "linear"}
    assert chosen(None, max_completion_length=8, **options) == expected
