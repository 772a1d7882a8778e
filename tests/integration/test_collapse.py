"""A run that collapses stops, and goes back to its last good weights."""

import json
import math
from pathlib import Path

import pytest

import groupwise
from groupwise import Run, UsageError
from groupwise.backends.pytorch.learner import TorchLearner
from tests.helpers.mock_vllm import mocking
from tests.helpers.task import HELD_OUT, ROWS, assert_same_run, digits

WARM = {"sft_steps": 12, "sft_batch_size": 4, "sft_learning_rate": 1e-2, "tuning": "full"}
WARM["sft_replay"] = 0
SMALL = {"eval_data": HELD_OUT[:4], "prompts_per_step": 8, "steps": 30}
PROMPTS = [row["prompt"] for row in ROWS]


def falls_at(step):
    def reward(completions, trainer_state):
        level = 10 * (trainer_state.global_step < step)
        return [level + value for value in digits(completions)]

    return reward


def weights(run):
    return next(run.path.glob("*/*model.safetensors")).read_bytes()


def health(run):
    return json.loads(max(run.path.glob("checkpoints/*/state.json")).read_text())["health"]


@pytest.mark.slow
def test_a_real_collapse_leaves_the_warmed_up_model_and_a_verdict_about_it(train):
    options = WARM | SMALL | {"rewards": ["accuracy"], "keep_best": False, "keep_checkpoints": 1}
    with pytest.raises(UsageError, match=r"collapsed from 0.9\d* to .* learning_rate below 0.5"):
        train(**options, learning_rate=0.5, save_every=2)
    run, collapsed = Run("run"), Run("run/collapsed")
    assert weights(run) == weights(train(**options | {"steps": 0}, output="warm"))
    assert groupwise.generate(run, "Say 10") == "7"
    assert (run.summary["steps"], len(run.metrics), run.summary["after"]["score"]) == (12, 12, 1)
    assert (
        f"by step {len(collapsed.metrics)}, so the run went back to step 12"
        in (run.summary["verdict"])
    )
    assert collapsed.metrics[-1]["reward"] < 0.2

    gentle = train(**options | {"steps": 2}, learning_rate=1e-4, resume=True)
    assert (gentle.summary["stopped"], gentle.summary["after"]["score"]) == (None, 1)
    assert not Path("run/last_good").exists()


@pytest.mark.slow
def test_the_kept_step_is_evaluated_and_a_resumed_run_stops_as_an_unbroken_one(train):
    options = SMALL | {"rewards": [falls_at(5)], "save_every": 2, "keep_checkpoints": 1}
    options |= {"data": PROMPTS, "keep_best": False}
    with pytest.raises(UsageError, match="Stopped after step 8"):
        train(**options, output="unbroken")
    train(**options, callbacks=[lambda metrics: metrics["step"] == 7])
    with pytest.raises(UsageError, match="Stopped after step 8"):
        train(**options, resume=True)
    run, short = Run("run"), train(**options | {"steps": 4}, output="short")
    for other in (Run("unbroken"), short):
        assert_same_run(run, other)
        assert run.summary["change"] == other.summary["change"]
        assert health(run) == health(other)
    run.export("exported")
    assert list(Path("exported").glob("*.safetensors"))

    options |= {"steps": 9, "output": "run/collapsed"}
    assert train(**options, resume=True, stop_on_collapse=False).summary["steps"] == 9


@pytest.mark.slow
def test_a_collapse_at_the_last_step_is_not_the_result_even_with_no_checkpoints(train):
    with pytest.raises(UsageError, match="Stopped after step 5"):
        train(**SMALL | {"steps": 5}, rewards=[falls_at(2)], save_every=0)
    run = Run("run")
    assert run.summary["verdict"].endswith("the model that it began with. No training is kept.")
    assert run.metrics == []
    run.export("exported")


@pytest.mark.slow
def test_a_changed_reward_or_a_harder_stage_is_no_collapse(train):
    options = SMALL | {"rewards": [falls_at(99)], "eval_data": None}
    train(**options | {"steps": 4})
    assert train(**options | {"steps": 9}, reward_weights=[0.1], resume=True).summary["steps"] == 9

    rows = [{"prompt": level, "difficulty": level} for level in ("easy", "hard")]
    options |= {"data": rows, "rewards": [falls_at(4)], "steps": 9, "output": "staged"}
    stages = {"curriculum_difficulties": ["easy", "hard"], "curriculum_steps": [4]}
    assert train(**options, **stages, curriculum=True).summary["stopped"] is None


@pytest.mark.slow
def test_gradients_that_stay_infinite_stop_a_run(train, monkeypatch):
    monkeypatch.setattr(TorchLearner, "optimizer_step", lambda *_: math.inf)
    with pytest.raises(UsageError, match="not finite for 3 batches in a row"):
        train(**SMALL, updates_per_batch=2)
    assert len(Run("run/collapsed").metrics) == 5


@pytest.mark.slow
def test_a_runaway_kl_keeps_weights_from_under_the_limit(train):
    with pytest.raises(UsageError, match="above max_kl"):
        train(learning_rate=0.005, steps=30, max_kl=0.5, save_every=1, keep_checkpoints=1)
    kept, kls = Run("run").summary["steps"], [step["kl"] for step in Run("run/collapsed").metrics]
    assert kls[kept] <= 0.5 < min(kls[-3:])
    assert kept > 0


@pytest.mark.slow
def test_a_run_that_samples_ahead_on_servers_goes_back_too(train, uniform_folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = SMALL | {"model": uniform_folder, "data": PROMPTS, "rewards": [falls_at(5)]}
    with mocking() as server, pytest.raises(UsageError, match="has collapsed"):
        train(**options, save_every=2, sampler_urls=server.url, overlap_sampling=True)
    assert [evaluation["step"] for evaluation in Run("run").evaluations] == [0, 4]


@pytest.mark.slow
def test_a_student_that_collapses_is_stopped_though_its_rewards_weigh_nothing(train):
    taught = train(**WARM, steps=0, eval_data=None, output="teacher")
    student = train(**WARM | {"sft_steps": 6}, steps=0, eval_data=None, output="student")
    options = SMALL | {"model": student.model, "teacher": taught.path, "rewards": []}
    assert train(**options | {"steps": 10}, learning_rate=1e-3).summary["stopped"] is None
    with pytest.raises(UsageError, match="less the KL to the teacher, has collapsed"):
        train(**options, learning_rate=1, output="rash")
