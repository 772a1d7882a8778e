"""Each diagnosis on a real run that is built to have its problem, and the verdict's wording."""

import json
import re

import pytest

import groupwise
from groupwise import Config, UsageError
from groupwise.runs.diagnoses import check_findings, diagnose
from groupwise.runs.summary import summarize
from groupwise.runs.wording import describe_best, describe_rewards
from groupwise.training import stopping
from groupwise.training.state import TrainState
from tests import ROOT
from tests.helpers import tiny
from tests.helpers.records import record
from tests.helpers.task import HELD_OUT, digits


def brevity(completion_ids):
    return [-len(ids) for ids in completion_ids]


def only_x(completions):
    return [text.count("x") for text in completions]


def diagnoses(run):
    return {
        each["name"]: f"{each['finding']} {each['remedy']}" for each in run.summary["diagnoses"]
    }


LONG = {"steps": 30, "group_size": 16}
RASH = {"rewards": [digits], "group_size": 16, "learning_rate": 0.1}
PROBLEMS = {
    "flat_groups": (
        {
            "data": [{"prompt": f"Say {n}", "answer": '{"a": 1}'} for n in "abc"],
            "rewards": "format",
        },
        "In 100% of groups every completion has the same reward",
    ),
    "constant_reward:format": (
        {"rewards": [digits, "format"]},
        "format was always 0.* ask for them in system_prompt",
    ),
    "cut_off": ({}, r"\d+% of completions are cut off.* Raise max_completion_length"),
    "length_collapse": (
        LONG
        | {
            "rewards": ["accuracy", brevity],
            "max_completion_length": 12,
            "steps": 20,
            "system_prompt": "Think.",
        },
        r"shrunk from \d+ tokens to \d,",
    ),
    "entropy_collapse": (
        LONG | {"rewards": ["accuracy", only_x]},
        "Entropy has fallen.* entropy_bonus",
    ),
    "kl_runaway": (RASH | {"beta": 1e-3}, "KL to the reference is .* raise beta"),
    "hollow_gain": (LONG | {"rewards": ["accuracy", only_x]}, "The reward only_x moved most"),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_a_problem_is_named_during_the_run_and_in_the_report(train, capsys, name):
    options, words = PROBLEMS[name]
    run = train(**{"steps": 8, "eval_every": 5} | options)
    assert re.search(words, diagnoses(run)[name])
    during = capsys.readouterr().out.rpartition("\nStep ")[0]
    assert len(re.findall(f"Warning: .*{words}", during)) == 1
    assert re.search(words, (run.path / "report.html").read_text())


def step(number, **changes):
    figures = {"flat_groups": 0.3, "truncated": 0, "accuracy": 0.5, "answered": 1, "kl": None}
    figures |= {"reward": 0.5, "rewards": {"accuracy": 0.5}, "varied": {"accuracy": 0.7}}
    figures |= {"completion_length": 100, "entropy": 1, "clipped": 0, "skipped": False}
    figures |= {"metric": "accuracy", "short_answers": False}
    return {"step": number, "prompts": 8 * number, "step_seconds": 1} | figures | changes


def test_growing_brief_and_sure_is_no_fault_in_a_model_that_has_learned():
    late = {"accuracy": 0.9, "completion_length": 20, "entropy": 0.01, "flat_groups": 0.9}
    assert diagnose([step(n, **(late if n > 10 else {})) for n in range(1, 21)], []) == []


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"accuracy": 1}, "already gets these right"),
        ({"accuracy": 0}, "check the gold answers"),
        ({"accuracy": 0, "answered": 0}, "No answer can be read"),
        ({"accuracy": 0, "truncated": 1}, "raise max_completion_length"),
        ({"rewards": {"mine": 0}, "metric": "reward"}, "check that they fit the data"),
        ({}, "raise temperature"),
    ],
)
def test_flat_groups_get_their_cause_within_three_steps(changes, remedy):
    steps = [step(n, flat_groups=1, **changes) for n in (1, 2, 3)]
    assert remedy in diagnose(steps, [])[0].remedy
    assert diagnose(steps[:2], []) == []


@pytest.mark.parametrize(
    ("name", "mean", "finding"),
    [
        ("accuracy", 0, "accuracy was always 0,"),
        ("accuracy", 0.875, "accuracy never varied within a group (its mean was 0.875),"),
        ("mine", 0, "mine never varied within a group (its mean was 0),"),
    ],
)
def test_a_steady_mean_is_not_passed_off_as_every_completions_reward(name, mean, finding):
    steps = [
        step(n, rewards={name: mean}, varied={name: 0}, reward_weights={name: 1}) for n in (1, 2, 3)
    ]
    assert [finding in each.finding for each in diagnose(steps, [])] == [True]


@pytest.mark.parametrize(
    ("after", "names", "remedy"),
    [
        ([1.0] * 40, ["flat_groups"], "risen to 0.999. If that is full marks"),
        ([1.0, 0.4] * 20, ["flat_groups", "entropy_collapse"], "check that they fit the data"),
    ],
)
def test_a_reward_that_the_warm_up_has_mastered_is_not_blamed(after, names, remedy):
    own = {"metric": "reward", "reward": 0.999, "rewards": {"mine": 0.999}, "varied": {"mine": 0.1}}
    steps = [step(n, flat_groups=0.97, entropy=0.05 * (n == 1), **own) for n in range(1, 11)]
    ends = [record([0.2, 0.4] * 20, metric="reward"), record(after, metric="reward", step=1)]
    found = diagnose(steps, ends)
    assert [each.name for each in found] == names
    assert remedy in found[0].remedy


def test_one_fact_does_not_get_two_remedies():
    batch = step(1, flat_groups=1, varied={"accuracy": 0}, reward_weights={"accuracy": 1})
    assert [each.name for each in check_findings(batch, None)] == ["flat_groups"]


def test_a_long_reply_that_is_its_own_answer_is_not_quoted_beside_itself():
    def reading(reply, extracted):
        sample = {"reward": 0, "rewards": {}, "gold": "a", "tokens": 1, "finish_reason": "stop"}
        return describe_rewards(sample | {"completion": reply, "extracted": extracted})

    long = "word " * 20 + "end"
    assert "read the whole reply for 'a'" in reading(f"{long}\n", long)
    assert f"read '{long}' for" in reading(f"<answer>{long}</answer>", long)
    assert "read 'b' for" in reading("b", "b")


def test_the_start_says_that_only_part_of_the_held_out_set_is_used(train, capsys):
    train(steps=1, eval_data=HELD_OUT, eval_size=3)
    assert "3 of 20 to evaluate on; eval_size=null takes all" in capsys.readouterr().out
    train(steps=1, eval_data=HELD_OUT, eval_size=None, output="all")
    assert ", 20 to evaluate on\n" in capsys.readouterr().out


def test_steps_that_keep_being_skipped():
    assert [d.name for d in diagnose([step(n, skipped=True) for n in (1, 2, 3)], [])] == [
        "not_finite"
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("quickstart", set()), ("finishing-bonus", {"cut_off", "length_collapse", "hollow_gain"})],
)
def test_the_logs_of_real_runs(name, expected):
    """SmolLM2-135M-Instruct: the quickstart, and SVAMP in 48 tokens with 0.1 for finishing."""
    logs = json.loads((ROOT / f"tests/data/runs/{name}.json").read_text())
    task = {"metric": "accuracy", "short_answers": False}
    task["reward_weights"] = {"accuracy": 1, "finished": 0.1}
    metrics, said = [line | task for line in logs["metrics"]], set()
    records = [record(line["correct"], step=line["step"]) for line in logs["evaluations"]]
    for done in range(len(metrics) + 1):
        evaluations = [each for each in records if each.step <= done]
        said |= {each.name for each in diagnose(metrics[:done], evaluations)}
    assert said == expected


@pytest.mark.slow
def test_the_kl_guard_stops_a_run_and_leaves_it_whole(train):
    options = {"learning_rate": 0.3, "steps": 8, "max_kl": 0.5}
    with pytest.raises(UsageError, match=r"after step 4: .* Lower learning_rate from 0.3"):
        train(**options)
    assert "above max_kl" in (groupwise.Run("run").path / "report.html").read_text()
    assert train(**options | {"max_kl": 1e12}, resume=True).summary["stopped"] is None

    with pytest.raises(
        UsageError, match="after step 4"
    ):  # Even the last step's weights are judged.
        train(**options | {"steps": 4}, output="ended")
    with pytest.raises(UsageError, match="before any update, so reference_model is far"):
        train(reference_model=tiny.model("gpt2"), beta=0.1, max_kl=0.1, output="far")


@pytest.mark.parametrize(
    ("values", "changes", "cause"),
    [
        (range(14), {}, "rewards pull harder than beta"),
        (range(14), {"clipped": 0.5}, "Lower updates_per_batch"),
        ([0, 0, 900, 0, 900, 900], {}, None),
        ([0, None, None, None], {"skipped": True}, "Stopped after step 4"),
    ],
)
def test_the_guards_other_causes(values, changes, cause):
    steps = [step(n, kl=kl, **changes) for n, kl in enumerate(values, 1)]
    state = TrainState()
    for each in steps:
        state = state.after_update(each["kl"], each["skipped"])
    config = Config(beta=0.01)
    assert stopping.is_runaway(state, config) == bool(cause)
    assert not cause or cause in stopping.describe_runaway(steps, config, 1e-3)


def verdict(before, after, truncated=0.0):
    """Each problem as a letter: Right, Wrong, or a Slip of form."""

    def evaluation(letters):
        letters += "R" * (200 - len(letters))
        slips = [c == "S" for c in letters]
        return record([c == "R" for c in letters], slips=slips, truncated=truncated)

    return summarize([step(1)], [evaluation(before), evaluation(after)])["verdict"]


@pytest.mark.parametrize(
    ("gains", "losses", "words"), [(30, 5, "improved:"), (9, 5, "No clear"), (5, 30, "got worse")]
)
def test_the_verdict(gains, losses, words):
    said = verdict("W" * gains + "R" * losses, "R" * gains + "W" * losses, truncated=0.5)
    assert words in said
    assert "50% of answers were cut off" in said
    assert ("smallest gain that these 200 problems" in said) == (words != "improved:")


def test_a_best_that_no_other_problems_measured_is_not_passed_off_as_measured():
    summary = {"steps": 9, "best": {"step": 3, "score": 0.4}, "before": record([0, 1]).totals}
    assert describe_best(summary).endswith("40.0%, so expect less on new problems.")


def test_the_verdict_tells_format_from_correctness():
    said = verdict("S" * 40 + "WWR", "R" * 40 + "RRW")
    assert said.startswith("The model improved in format, but not clearly in correctness")
    assert re.search(r"by \+20.5 points.*Correctness accounts for \+0.5 .* format for \+20.0", said)
    assert verdict("S" * 40 + "W" * 20, "R" * 60).startswith("The model improved:")


@pytest.mark.parametrize(
    ("reply", "slip"),
    [("7", 0), ("8", 0), ("no", 1), ("7, then 9", 1), ("3, then 9", 0), ("1" * 20, 1)],
)
def test_what_counts_as_a_slip(train, reply, slip):
    prompt = "3 + 4"
    model = tiny.scripted_model([0] * (len(prompt) + 5) + [*tiny.ids_of(reply), tiny.EOS])
    rows = [{"prompt": prompt, "answer": 7}]
    run = train(
        model=model,
        tokenizer=tiny.tokenizer(),
        eval_data=rows,
        steps=1,
        eval_max_completion_length=10,
    )
    assert run.evaluations[0]["slips"] == [slip]
