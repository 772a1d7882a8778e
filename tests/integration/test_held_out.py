"""A verdict rests on problems that neither trained nor chose the weights, each counted once."""

import json
import shutil
from pathlib import Path

import pytest

import groupwise
from groupwise.runs.folder import held_out_samples, read_log
from tests.helpers.episodes import TEMPLATE


def rows(numbers, **more):
    return [{"prompt": f"Say {n}", "answer": "7", **more} for n in numbers]


def prompts(run, log):
    return {sample["prompt"] for sample in read_log(run, log)}


def learns(step, number, _):
    return "7" if step else "0"


def test_one_file_gets_a_verdict_on_problems_that_no_stage_has_seen(
    train, script, jsonl, capsys, monkeypatch
):
    from groupwise.rollout.supervision import Supervision

    demonstrated, targets = set(), Supervision.targets

    def watched(self, problem, *rest, **options):
        demonstrated.add(problem.prompt)
        return targets(self, problem, *rest, **options)

    monkeypatch.setattr(Supervision, "targets", watched)
    script(learns)
    data = jsonl("one.jsonl", rows([*range(100), *range(100)]))
    options = {"sft_epochs": 1, "sft_batch_size": 64, "steps": 1, "prompts_per_step": 180}
    options["sft_replay"] = 0
    run = train(data=data, eval_data=None, group_size=2, max_completion_length=2, **options)

    held = prompts(run, "eval_samples")
    assert len(held) == run.summary["change"]["n"] == 10
    assert prompts(run, "samples") == demonstrated == {f"Say {n}" for n in range(100)} - held
    assert run.summary["verdict"].startswith("The model improved")
    assert (
        "180 problems to train on, 10 to evaluate on, held out of data" in capsys.readouterr().out
    )
    again = groupwise.evaluate(run, output="again")
    assert {
        json.loads(line)["prompt"] for line in Path("again/attempts.jsonl").read_text().splitlines()
    } == held
    assert again["trained_on"] == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"data": rows(range(99))}, "fewer than 100 distinct problems"),
        ({"data": rows(range(200)), "holdout": 0}, "holdout is 0"),
        (
            {"data": [{"prompt": f"{n}", "completion": "Hi"} for n in range(200)], "rewards": None},
            "no short answer to check",
        ),
    ],
)
def test_a_run_that_holds_nothing_out_trains_whole_and_says_why(train, capsys, options, reason):
    run = train(eval_data=None, steps=0, sft_steps=1, **options)
    printed = capsys.readouterr().out
    assert f"{len(options['data'])} problems to train on" in printed
    assert reason in printed
    assert run.summary["verdict"].startswith("Whether the model improved is not known")


@pytest.mark.parametrize("held", [{}, {"eval_data": None, "data": "generated:word-problems"}])
def test_holdout_beside_other_held_out_data_is_refused(train, held):
    with pytest.raises(groupwise.UsageError, match="holdout"):
        train(holdout=0.2, **held)


@pytest.mark.parametrize("road", ["eval_data", "eval_sets"])
def test_overlap_is_left_out_of_training_and_counted(train, capsys, road):
    held = rows(range(5, 20))
    named = {"eval_data": held}
    if road == "eval_sets":
        named = {"eval_data": rows(range(30, 34)), "eval_sets": {"more": {"data": held}}}
    run = train(data=rows(range(8), system="Be brief."), steps=1, prompts_per_step=8, **named)
    assert prompts(run, "samples") == {f"Say {n}" for n in range(5)}
    assert "Training rows left out: 3 whose" in capsys.readouterr().out


def test_a_run_that_overlap_leaves_with_too_little_is_refused(train, model_folder, script, jsonl):
    with pytest.raises(groupwise.UsageError, match="7 of the 8 rows of data are also held out"):
        train(data=rows(range(8)), eval_data=rows(range(1, 8)), model="never loaded")
    script(lambda *_: "7")
    groupwise.evaluate(model_folder, rows(range(10, 30)), output="tried")
    with pytest.raises(groupwise.UsageError, match="20 of the 20 rows of sft_data"):
        train(sft_data="tried")


def test_eval_names_the_problems_that_a_run_trained_on_and_compares_without_them(
    train, script, cli, jsonl, model_folder
):
    script(learns)
    own = jsonl("own.jsonl", rows(range(4)))
    train(data=own, steps=1)
    Path(own).unlink()
    train(data=rows([4, 5]), adapter="run/adapter", output="second", steps=1)
    command = ["eval", "--against", model_folder, "--data", jsonl("x.jsonl", rows(range(2, 10)))]
    groupwise.Run("run").export("exported", format="adapter")
    for run, trained in (("run", [0, 1]), ("exported", [0, 1]), ("second", [0, 1, 2, 3])):
        found = json.loads(cli(*command, "--model", run, "--json").out)
        assert (found["trained_on"], found["difference"]["n"]) == (trained, 8 - len(trained))
    printed = cli(*command[:-1], jsonl("y.jsonl", rows(range(3))), "--model", "run").out
    assert "trained on 3 of these problems" in printed
    assert "cannot be compared" in printed

    later = train(data=rows([6]), eval_data=rows(range(6)), adapter="run/adapter", output="third")
    assert later.summary["change"]["n"] == later.summary["after"]["n"] == 2
    assert "Problems left out: 4 that were trained on." in later.summary["verdict"]


def test_the_ends_get_a_thousand_problems_and_the_curve_a_random_few(train, script):
    script(lambda step, number, _: "7" if number % 100 < (50, 90, 55)[step] else "0")
    run = train(eval_data=rows(range(100, 2100)), steps=2, eval_every=1, rewards="accuracy")
    asked = {step: [s["prompt"] for s in some] for step, some in held_out_samples(run).items()}
    assert [len(set(asked[step])) for step in range(3)] == [1000, 256, 1000]
    assert asked[1] == asked[0][:256]
    assert max(int(prompt[4:]) for prompt in asked[1]) > 2000

    summary = run.summary
    gained = sum(50 <= int(prompt[4:]) % 100 < 55 for prompt in asked[0])
    assert (summary["change"]["n"], summary["change"]["mean"]) == (1000, gained / 1000)
    assert summary["change"]["smallest_gain"] == pytest.approx(0.006)
    assert (summary["best"]["step"], summary["best"]["change"]["n"]) == (1, 128)


def test_what_chooses_the_weights_does_not_judge_them(train, script, model_folder):
    script(lambda *_: "0")
    (first, _) = train(eval_data=rows(range(100)), steps=1, output="probe").evaluation_records
    ids = dict(zip(first.problems, range(100), strict=True))
    lucky = {ids[key] for key in first.choosing_ids}

    script(lambda step, number, _: "7" if step and number in lucky else "0")
    run = train(eval_data=rows(range(100)), steps=9, eval_every=1, patience=1, rewards="accuracy")
    summary = run.summary
    assert (summary["steps"], summary["best"]["score"], len(lucky)) == (2, 1, 50)
    assert summary["best"]["after"]["score"] == summary["after"]["score"] == 0
    assert summary["verdict"].startswith("No clear change: held-out accuracy moved by +0.0")
    assert "50 that chose the weights" in summary["verdict"]
    assert groupwise.evaluate(run.best, against=model_folder)["difference"]["n"] == 50


def test_a_run_that_patience_stops_is_judged_on_all_its_other_problems(train, script):
    script(lambda *_: "0")
    run = train(eval_data=rows(range(300)), steps=9, eval_every=1, patience=1, rewards="accuracy")
    assert (run.summary["steps"], run.summary["change"]["n"]) == (1, 300 - 128)
    assert [len(line["correct"]) for line in run.evaluations] == [300, 300]


def test_a_callback_that_stops_at_a_lucky_score_gets_a_wider_interval(train, script):
    class Satisfied:
        def on_evaluation(self, metrics):
            return metrics["score"] > 0

    script(lambda step, number, _: "7" if step and number < 107 else "0")
    options = {"eval_data": rows(range(100, 200)), "rewards": "accuracy", "eval_every": 1}
    assert train(steps=1, output="plain", **options).summary["change"]["interval"][0] > 0
    summary = train(steps=20, callbacks=[Satisfied()], **options).summary
    assert (summary["steps"], summary["change"]["mean"]) == (1, 0.07)
    assert summary["verdict"].startswith("No clear change")
    assert "any of 20 evaluations" in summary["verdict"]


def test_best_is_not_given_the_results_of_a_step_that_was_taken_again(train, script):
    options = {"eval_every": 1, "save_every": 1, "keep_checkpoints": 9, "rewards": "accuracy"}
    script(lambda step, *_: "7" if step == 2 else "0")
    run = train(steps=3, **options)
    for step in (2, 3):
        shutil.rmtree(run.path / f"checkpoints/step-00000{step}")
    script(lambda *_: "0")
    for steps in (3, 4):
        best = train(steps=steps, resume=True, **options).summary["best"]
        assert (best["step"], best["score"], best.get("after")) == (2, 1, None)


def test_a_loss_on_another_set_leads_the_verdict_and_the_card(train, script):
    script(lambda step, number, _: "7" if (number < 100) == bool(step) else "0")
    run = train(eval_sets={"sums": {"data": rows(range(100, 130))}}, steps=1)
    lead = "The model improved, but got worse on sums: held-out accuracy moved by +100.0"
    assert run.summary["verdict"].startswith(lead)
    assert "On sums, accuracy moved by -100.0" in run.summary["verdict"]
    assert "got worse on sums" in (run.export("card", format="adapter") / "README.md").read_text()


@pytest.fixture(scope="module")
def with_tools(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    tiny.model(max_position_embeddings=4096).save_pretrained(folder)
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return {"model": str(folder), "tools": ["calculator"], "eval_data": rows(range(3))}


def by_step(completions, trainer_state, **_):
    return [5.0 * min(trainer_state.global_step, 1)] * len(completions)


def test_with_tools_a_reward_that_reads_the_step_is_no_gain(train, with_tools):
    options = with_tools | {"rewards": [by_step]}
    assert train(steps=1, **options).summary["change"]["mean"] == 0
    assert train(steps=2, resume=True, **options).summary["change"]["mean"] == 0


@pytest.mark.parametrize("steps_done", [0, 1])
def test_with_tools_a_mended_reward_is_no_gain(train, with_tools, steps_done):
    def reward(value):
        def mine(completions, trainer_state, **_):
            is_training = len(completions) == 8
            if not value and is_training and trainer_state.global_step == steps_done:
                raise ZeroDivisionError
            return [value] * len(completions)

        return with_tools | {"rewards": [mine], "steps": 2}

    with pytest.raises(groupwise.UsageError, match="ZeroDivisionError"):
        train(**reward(0.0))
    summary = train(resume=True, **reward(5.0)).summary
    if steps_done:
        assert summary["verdict"].startswith("Whether the model improved is not known")
    else:
        assert (summary["before"]["score"], summary["change"]["mean"]) == (5, 0)


def test_a_repeated_problem_counts_once(train, script, model_folder):
    script(learns)
    summary = train(eval_data=rows([8] * 8), steps=1).summary
    assert summary["after"]["n"] == 1
    assert "two or more distinct held-out problems" in summary["verdict"]
    found = groupwise.evaluate(model_folder, rows([8] * 8 + [9]))
    assert (found["n"], found["left_out"]) == (2, {"repeat": 7})


def test_problems_that_a_reward_abstains_on_are_counted(train, script, capsys):
    def abstains(completions, hard):
        return [None if h else float(c == "7") for c, h in zip(completions, hard, strict=True)]

    script(learns)
    held = rows(range(8), hard=False) + rows(range(8, 16), hard=True)
    run = train(data=rows([20, 21], hard=False), eval_data=held, rewards=[abstains], steps=1)
    assert "8 problems were not graded, so this rests on the 8" in run.summary["verdict"]
    assert "on 8 problems; 0.0% cut off, 1 tokens on average; 8 more" in capsys.readouterr().out
    assert run.summary["change"]["interval"][1] == 1


def test_golds_that_no_reply_can_match_do_not_count_against_the_model(train, script, model_folder):
    script(lambda *_: "7")
    held = [*rows(range(10, 14)), {"prompt": "Say 14", "answer": "<think>"}]
    run = train(data=[*rows([1]), held[-1] | {"prompt": "Say 2"}], eval_data=held, steps=1)
    assert (run.summary["after"]["n"], run.summary["after"]["score"]) == (4, 1)
    assert prompts(run, "samples") == {"Say 1"}
    assert groupwise.evaluate(model_folder, held)["accuracy"] == 1


@pytest.mark.parametrize("reward", ["accuracy", "exact_match", "json_match"])
def test_an_empty_list_is_a_gold(script, model_folder, reward):
    held = [{"prompt": f"Primes {n}", "answer": [7] if n < 5 else []} for n in range(10)]
    script(lambda *_: "[7]")
    assert groupwise.evaluate(model_folder, held, rewards=reward)["accuracy"] == 0.5
    script(lambda _, number, problem: json.dumps(problem.columns["answer"]))
    assert groupwise.evaluate(model_folder, held, rewards=reward)["accuracy"] == 1


@pytest.mark.parametrize("column", ["prompt", "system"])
def test_a_report_does_not_pair_runs_on_different_problems(train, script, cli, column):
    script(lambda *_: "7")
    for name, start in (("a", 10), ("b", 20)):
        held = [rows([0])[0] | {column: f"Say {n}"} for n in range(start, start + 4)]
        train(eval_data=held, steps=1, output=name)
    assert cli("report", "a", "b").status == 0
    assert "not measured in the same way" in Path("comparison.html").read_text()


@pytest.mark.parametrize("others", [[], ["rewards=accuracy,r.py:solved"]])
def test_check_does_not_blame_a_reward_that_the_model_has_yet_to_earn(
    cli, model_folder, jsonl, others
):
    Path("r.py").write_text(
        "def solved(completions):\n    return [c == 'never' for c in completions]"
    )
    words = ["--model", model_folder, "--data", jsonl("t.jsonl", rows(range(4), answer="98765"))]
    printed = cli("check", *words, "max_completion_length=8", "rewards=r.py:solved", *others).out
    assert "The model has not succeeded yet" in printed
    assert "remove" not in printed
