"""No option is ignored, and none comes to mean something else as a run goes on or is resumed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import groupwise
from groupwise import Config, Trainer, UsageError
from groupwise.runs.folder import RunFolder
from groupwise.runs.paths import with_absolute_paths
from groupwise.runs.resuming import check_same_options
from tests.helpers import tiny
from tests.helpers.task import HELD_OUT, ROWS

WANDERING = """
import os

def wander():
    os.makedirs("elsewhere", exist_ok=True)
    os.chdir("elsewhere")

wander()

def reward(completions):
    wander()
    return list(map(len, completions))
"""


@pytest.mark.parametrize("output", ["run", None])
def test_code_that_changes_the_folder_moves_no_path(train, jsonl, model_folder, tmp_path, output):
    shutil.copytree(model_folder, "model")
    Path("wanders.py").write_text(WANDERING)
    Path("stays.py").write_text("def other(completions): return [0] * len(completions)")
    jsonl("rows.jsonl", ROWS), jsonl("held.jsonl", HELD_OUT[:2])
    options = {"model": "model", "data": "rows.jsonl", "eval_data": "held.jsonl", "steps": 1}
    options |= {"rewards": "wanders.py:reward,stays.py:other", "output": output}
    run = train(**options, eval_sets={"more": {"data": "held.jsonl", "rewards": "stays.py:other"}})
    assert Path.cwd() != tmp_path
    assert not [path for path in (tmp_path / "elsewhere").rglob("*") if path.is_file()]
    assert groupwise.train(output=run.path, resume=True, steps=2).summary["steps"] == 2


def test_names_that_are_no_files_stay_names():
    os.mkdir("judge")
    config = Config(model="org/name", rewards="judge", judge_model="judge", judge_url="http://a/v1")
    assert with_absolute_paths(config) == config


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 1},
        {"data": ROWS},
        {"updates_per_batch": 2},
        {"prompts_per_step": 2},
        {"output": "run"},
        {"patience": 2},
        {"curriculum": True},
        {"sharding": "fsdp"},
    ],
    ids=str,
)
def test_a_trainer_refuses_what_only_the_loop_would_use(options):
    with pytest.raises(UsageError, match=f"Only `train` uses {next(iter(options))}:"):
        Trainer(Config(model="never loaded", **options))


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"steps": 2, "schedule": "linear", "algorithm": "gspo"}, "zero after its 2 steps"),
        ({"max_kl": 1e-6, "learning_rate": 0.01}, "above max_kl"),
    ],
)
def test_a_trainer_stops_at_its_limits(options, refusal):
    trainer = tiny.trainer(**options)
    groups = trainer.generate(["Hi"])
    with pytest.raises(UsageError, match=refusal):
        [trainer.update(groups, [[0, 1, 2, 3]]) for _ in range(6)]
    assert trainer.step == options.get("steps", 4)


def changes_on_resume(first, then):
    Path("run").mkdir(exist_ok=True)
    Path("run/run.json").write_text(json.dumps({"format_version": 2, "data_hash": ""}))
    Path("run/config.yaml").write_text(
        json.dumps({"model": "m", "holdout": None, "sft_replay": 0.5} | first)
    )
    return check_same_options(RunFolder("run"), Config(model="m", **first | then), {}, step=1)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("teacher", "http://127.0.0.1:1", "http://127.0.0.1:2"),
        ("judge_url", "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"),
        ("mcp_server", "serve one", "serve another"),
        ("reward_timeout", None, 5),
    ],
)
def test_a_resume_records_another_server_or_limit(name, old, new):
    assert changes_on_resume({name: old}, {name: new}) == {name: [old, new]}


@pytest.mark.parametrize("name", ["teacher", "judge_model", "rewards"])
def test_a_resume_refuses_another_folder_of_the_same_name_unless_it_has_moved(name, tmp_path):
    first, second = tmp_path / "a/teacher", tmp_path / "b/teacher"
    first.mkdir(parents=True), second.mkdir(parents=True)
    with pytest.raises(UsageError, match=f"began with the model in {first}"):
        changes_on_resume({name: str(first)}, {name: str(second)})
    first.rmdir()
    assert changes_on_resume({name: str(first)}, {name: str(second)}) == {}


def test_a_resumed_warm_up_keeps_the_length_that_it_began_with(train):
    options = {"sft_epochs": 1, "sft_batch_size": 2, "steps": 1, "eval_data": None}
    train(**options, callbacks=[lambda _: True])
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"sft_steps": 4}))
    run = train(**options, resume=True)
    assert [bool(step.get("sft")) for step in run.metrics] == [True] * 4 + [False]
    assert (run.config.sft_epochs, run.config.sft_steps) == (1, None)
