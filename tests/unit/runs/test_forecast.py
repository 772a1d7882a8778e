"""The time left, against hand calculations, and what a run says to a newcomer."""

from types import SimpleNamespace

import pytest

from groupwise import Config
from groupwise.runs.diagnoses import advise
from groupwise.runs.forecast import Forecast
from groupwise.runs.wording import explain_step
from groupwise.training.defaults import Evidence


def step(number, update, flat):
    return {
        "step": number,
        "step_seconds": 4 + update,
        "update_seconds": update,
        "flat_groups": flat,
    }


@pytest.mark.parametrize(
    ("options", "flat", "seconds"),
    [({}, 0.75, 4 + 8 * 0.375), ({}, 0, 6), ({}, 1, 6), ({"beta": 0.1}, 0.75, 6)],
)
def test_a_first_step_that_was_mostly_flat_is_not_taken_for_typical(options, flat, seconds):
    forecast = Forecast(Config(steps=11, **options), 0, 1.0)
    forecast.add_step(step(1, 2, flat))
    assert forecast.seconds_left() == 10 * seconds
    for number in range(2, 7):
        forecast.add_step(step(number, 1, 0.5))
    assert forecast.seconds_left() == 5 * 5


def test_the_time_left_has_the_stages_evaluations():
    forecast = Forecast(Config(steps=30, eval_every=10, sft_steps=3), 3, 0.25)
    forecast.add_evaluation({"seconds": 100})
    forecast.add_step({"step": 1, "step_seconds": 7})
    assert forecast.seconds_left() == 2 * 7 + 100
    forecast.add_step(step(4, 1, 0))
    assert forecast.seconds_left() == 29 * 5 + 2 * 25 + 100
    forecast.add_evaluation({"seconds": 10, "partial": True})
    forecast.add_step(step(24, 1, 0))
    assert forecast.seconds_left() == 9 * 5 + 40


@pytest.mark.parametrize(
    ("tokens_kept", "later_encodings", "evaluation"),
    [(25 * 64, [8, 4, 0, 0], 2), (24 * 64, [8, 8, 8, 8], 7)],
)
def test_an_image_that_stays_cached_is_encoded_once(tokens_kept, later_encodings, evaluation):
    """There are 20 problems and 5 held out. An image takes a second, and the rest of a step 3."""
    group = SimpleNamespace(prompt=SimpleNamespace(media=[SimpleNamespace(length=64)]))
    trial = SimpleNamespace(groups=[group] * 8, speed=SimpleNamespace(encoded_prompt=1.0))
    evidence = Evidence(576, 20, [5], None, trial, None, image_tokens_kept=tokens_kept)
    config = Config(steps=5)
    forecast = Forecast(config, 0, 1.0, savings=evidence.costs(config).savings(20, 5, 0))
    forecast.add_evaluation({"step": 0, "seconds": 7})
    seconds = [3 + count for count in (0, *later_encodings)]
    for number, taken in enumerate(seconds, 1):
        forecast.add_step({"step": number, "step_seconds": taken})
        assert forecast.seconds_left() == sum(seconds[number:]) + evaluation


def test_only_a_real_gap_is_explained_and_only_by_its_causes():
    def said(accuracy, truncated):
        config = Config(temperature=0.8, max_completion_length=24)
        held_out = {"metric": "accuracy", "accuracy": 0.52}
        return " ".join(
            explain_step({"accuracy": accuracy, "truncated": truncated}, held_out, config)
        )

    assert "temperature 0.8, not greedily; stops at 24 tokens, not 512" in said(0.05, 0.4)
    assert "stops at" not in said(0.05, 0)
    assert "held-out" not in said(0.5, 0.4)


@pytest.mark.parametrize(
    ("before", "mean", "flat", "rewards", "words"),
    [
        (0.97, 0.01, 0.9, [0.9] * 10, "harder problems"),
        (0.1, 0.0, 0.9, [0.1] * 10, "warm up (sft_epochs=1) or raise group_size: 90%"),
        (0.5, 0.04, 0.2, [0.5] * 10, "hold out more"),
        (0.5, -0.01, 0.2, [0.1] * 5 + [0.7] * 5, "more varied problems"),
        (0.5, -0.01, 0.2, [0.5] * 10, "raise learning_rate"),
        (0.5, 0.0, 0.0, [], "warm up for longer"),
        (0.5, 0.2, 0.2, [0.5] * 10, None),
        (0.5, -0.2, 0.2, [0.5] * 10, None),
    ],
)
def test_no_clear_change_says_what_to_try(before, mean, flat, rewards, words):
    change = {"measure": "accuracy", "mean": mean, "interval": [mean - 0.1, mean + 0.1]}
    steps = [{"flat_groups": flat, "reward": reward, "accuracy": reward} for reward in rewards]
    advice = advise({"change": change, "before": {"score": before}}, steps)
    assert words in advice if words else advice is None
