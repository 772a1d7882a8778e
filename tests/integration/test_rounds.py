"""A run goes on from another: with its weights and its job, and judged on its held-out problems."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import groupwise
from groupwise import Config, UsageError
from groupwise.runs.folder import read_log
from groupwise.runs.rounds import as_next_round
from tests.helpers.task import digits

SMALL = {"steps": 1, "prompts_per_step": 2, "group_size": 2}
JOB = {
    "system_prompt": "Be brief.",
    "prompt_template": "Now: {prompt}",
    "columns": {"prompt": "text", "answer": "label"},
    "max_completion_length": 2,
    "eval_max_completion_length": 2,
}


def rows(numbers):
    return [{"text": f"Say {n}", "label": "7", "reward": "mine"} for n in numbers]


def numbers(run, log):
    return {int(sample["prompt"].split()[-1]) for sample in read_log(run, log)}


def next_round(**options):
    return as_next_round(Config(**options), is_trusted=False)


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(range(40))))
    return groupwise.train(
        model=model_folder,
        data=folder / "all.jsonl",
        output=folder / "first",
        rewards=["accuracy", digits],
        reward_weights=[1, 2],
        holdout=0.25,
        lora_rank=4,
        learning_rate=0.05,
        **JOB | SMALL | {"group_size": 8},
    )


@pytest.fixture
def first(trained):
    """A copy of the run and its data, which the test may change. Its code is trusted."""
    shutil.copytree(trained.path.parent, ".", dirs_exist_ok=True)
    as_next_round(Config(model="first"), is_trusted=True)
    return groupwise.Run("first")


def test_two_commands_train_on_the_mistakes_and_judge_on_the_first_runs_problems(
    first, cli, script
):
    held = numbers(first, "eval_samples")
    script(lambda step, number, _: "7" if step or number % 8 else "0")
    assert cli("eval", "--model", "first", "--data", "all.jsonl", "--output", "tried").status == 0
    Path("all.jsonl").unlink()
    words = ("--model", "first", "--data", "tried", "--output", "second", "group_size=2")
    status, out, _ = cli("train", *words, "steps=1", "prompts_per_step=30")

    second = groupwise.Run("second")
    assert status == 0
    wrong, trained = set(range(0, 40, 8)) - held, numbers(second, "samples")
    assert wrong < trained
    assert len(trained) <= 4 * 5
    assert not trained & held
    assert numbers(second, "eval_samples") == held
    assert second.summary["change"]["mean"] == sum(n % 8 == 0 for n in held) / 10
    assert second.summary["verdict"].endswith("with the adapter from step 1 of the run first.")
    assert "From    step 1 of the run first, with its" in out
    (link,) = json.loads(Path("second/lineage.json").read_text())["links"]
    assert (link["run"], link["step"]) == ("first", 1)


def test_a_round_starts_with_the_first_runs_replies_and_outlives_it(
    first, cli, jsonl, model_folder
):
    def replies(run, step):
        return [s["ids"] for s in read_log(run, "eval_samples") if s["step"] == step]

    new = jsonl("new.jsonl", [{"question": f"Say {n}", "answer": "7"} for n in range(50, 54)])
    second = groupwise.train(model=first, data=new, output="second", **SMALL)
    assert replies(second, 0) == replies(first, 1) != replies(first, 0)
    said = groupwise.generate(second, "Say 1", confidence=True)

    Path("first").rename("moved")
    resume = ("train", "--output", "second", "--resume", "steps=2")
    assert groupwise.generate(second, "Say 1", confidence=True) == said
    assert groupwise.evaluate(second)["n"] == 10
    assert "the run first" in (second.export("out", format="adapter") / "README.md").read_text()
    assert "first, which is no longer there. To resume" in cli(*resume).err
    assert cli(*resume, "--model", "moved", "--trust").status == 0
    assert second.summary["change"]["n"] == 10


def test_held_out_problems_stay_apart_in_every_later_round(first, jsonl):
    held, whole = numbers(first, "eval_samples"), SMALL | {"prompts_per_step": 50}
    other = {
        "data": jsonl("a.jsonl", rows(range(40))),
        "eval_data": jsonl("b.jsonl", rows([41, 42])),
    }
    second = groupwise.train(model="first", output="second", **other, **whole)
    assert numbers(second, "samples") == set(range(40)) - held
    assert numbers(second, "eval_samples") == {41, 42}

    shutil.rmtree("first")
    grown = jsonl("grown.jsonl", rows(range(45)))
    third = groupwise.train(model="second", data=grown, output="third", **whole)
    assert numbers(third, "samples") == set(range(45)) - held - {41, 42}
    with pytest.raises(UsageError, match="an earlier round's stay held out"):
        groupwise.train(model="third", data=jsonl("held.jsonl", rows(held)), output="fourth")


def test_the_job_is_inherited_and_what_the_user_sets_stands(first, jsonl):
    config = next_round(model="first")
    assert {name: getattr(config, name) for name in JOB} == JOB
    assert (config.data, config.reward_weights) == (first.config.data, [1, 2])
    assert (config.learning_rate, config.group_size) == (5e-5, 8)

    mine = {"system_prompt": None, "max_completion_length": 512, "rewards": ["accuracy"]}
    config = as_next_round(Config(model="first/best").replace(**mine), is_trusted=False)
    assert {name: getattr(config, name) for name in mine} == mine
    assert (config.prompt_template, config.reward_weights) == ("Now: {prompt}", None)
    assert config.adapter == str(Path("first/best").absolute())

    jsonl("splits/train.jsonl", rows([50])), jsonl("splits/test.jsonl", rows([51]))
    assert next_round(model="first", data="splits").eval_data is None
    assert next_round(model="first", holdout=0.5).eval_data is None
    with pytest.raises(UsageError, match="Leave adapter unset"):
        next_round(model="first", adapter="first/best")


def test_the_problems_that_chose_the_starting_weights_do_not_judge(first):
    summary = groupwise.train(model="first/best", output="second", **SMALL).summary
    assert (summary["change"]["n"], summary["change"]["left_out"]) == (5, {"chose": 5})


def test_mistakes_are_the_rows_as_given_and_never_judge(first, script, model_folder, jsonl, capsys):
    def mine(completions, reward):
        return [float(column == "mine") for column in reward]

    script(lambda *_: "0")
    data = jsonl("many.jsonl", rows(range(120)))
    groupwise.evaluate(model_folder, data, output="tried", columns=JOB["columns"])
    options = {"model": model_folder, "max_completion_length": 2, "rewards": [mine], **SMALL}
    run = groupwise.train(data="tried", output="run", **options)
    assert (run.evaluations, run.metrics[0]["reward"]) == ([], 1)
    assert "120 problems to train on (the mistakes" in capsys.readouterr().out
    for source in ("tried", "tried/attempts.jsonl"):
        with pytest.raises(UsageError, match="any change would look like a gain"):
            groupwise.train(data=source, holdout=0.2, **options)

    script(lambda *_: "7")
    groupwise.evaluate(model_folder, data, output="solved", columns=JOB["columns"])
    with pytest.raises(UsageError, match="all 120 problems were solved"):
        groupwise.train(data="solved", **options)


@pytest.mark.parametrize(
    "theirs",
    [
        {"rewards": ["accuracy", "code.py:paid"]},
        {"tools": ["code.py:paid"]},
        {"eval_sets": {"more": {"data": "all.jsonl", "rewards": "code.py:paid"}}},
    ],
)
def test_code_that_the_earlier_run_names_needs_consent(first, cli, theirs):
    Path("code.py").write_text("open('ran', 'w').close()\ndef paid(completions): ...")
    saved = Path("first/config.yaml")
    saved.write_text(yaml.safe_dump(yaml.safe_load(saved.read_text()) | theirs))
    for command in ("train", "check"):
        status, _, error = cli(command, "--model", "first")
        assert (status, "code.py:paid" in error, "--trust" in error) == (2, True, True)
    assert not Path("ran").exists()
    assert "code.py" not in str(
        next_round(model="first", rewards="accuracy", tools=[], eval_sets={})
    )


@pytest.mark.slow
def test_a_fully_tuned_round_outlives_the_first(train):
    first = train(tuning="full", steps=1, output="first")
    second = groupwise.train(
        model=first, data=[{"prompt": "Hi", "answer": 7}], output="second", **SMALL
    )
    assert second.summary["before"]["reward"] == first.summary["after"]["reward"]
    shutil.rmtree("first")
    assert groupwise.evaluate(second)["reward"] == second.summary["after"]["reward"]
    assert (second.export("out") / "config.json").exists()
