"""The verdict on tasks that are not maths. Held-out replies are scripted, so the truth is known."""

import json
from pathlib import Path

import pytest

import groupwise
from groupwise.rollout.collector import Collector
from groupwise.runs.folder import held_out_samples
from tests.helpers.judges import by_digits, shown
from tests.helpers.reports import page_data
from tests.helpers.task import digits

ORDERS = [{"prompt": f"Order {n}", "answer": json.dumps({"n": n})} for n in range(100)]
OTHER_ORDERS = [{"prompt": f"Order {n}", "answer": json.dumps({"n": n})} for n in range(100, 104)]
LABELS = ["billing", "shipping", "login", "not spam"]
TICKETS = [{"prompt": f"Ticket {n}", "answer": LABELS[n % 4], "odd": n % 2} for n in range(40)]
OTHER_TICKETS = [{"prompt": f"Ticket {40 + n}", "answer": label} for n, label in enumerate(LABELS)]


def from_73_to_99(step, number, _):
    right = {0: 73, 1: 10, 2: 99, 3: 80}.get(step, 99)
    return f"n={number}" if number < right else "no"


def has_number(prompts, completions):
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    return [float(text.startswith("n=")) for text in texts]


class Ungraded(groupwise.Task):
    name, instruction = "ungraded", "Go."
    components = {"number": groupwise.Component(1.0, merit=True)}  # noqa: RUF012

    def grade(self, case):
        return groupwise.Grade({"number": case.response.startswith("n=")}, None)


def as_chat(row):
    turns = zip(("user", "assistant"), row.values(), strict=True)
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


@pytest.mark.parametrize(
    ("rows", "reward"),
    [(ORDERS, has_number), (list(map(as_chat, ORDERS)), has_number), (ORDERS, Ungraded)],
)
def test_all_follows_the_users_reward_where_nothing_else_decides(
    train, script, capsys, rows, reward
):
    script(from_73_to_99)
    run = train(
        data=OTHER_ORDERS, eval_data=rows, rewards=[reward], eval_every=1, steps=9, patience=2
    )
    summary, printed = run.summary, capsys.readouterr().out
    assert summary["metric"] == "reward"
    first = run.evaluation_records[0]
    judges = [number for number, key in enumerate(first.problems) if key not in first.choosing_ids]
    before, after = (sum(number < right for number in judges) / 50 for right in (73, 99))
    assert (summary["before"]["score"], summary["after"]["score"]) == (before, after)
    gain = f"{after - before:+.3f} (95% interval"
    assert summary["verdict"].startswith(f"The model improved: held-out reward moved by {gain}")
    assert (summary["best"]["step"], summary["best"]["after"]["score"]) == (2, after)
    assert summary["steps"] == 4
    assert "Metric  reward: " in printed
    assert not any(words in printed for words in ("within 10%", "well formed", "% right", "remove"))
    card = run.export("card", format="adapter") / "README.md"
    assert f"reward {after:.3f}" in card.read_text()
    assert gain in card.read_text()


def test_a_named_metric_decides_and_each_reward_is_shown(train, script, capsys, cli):
    def brief(completions):
        return [10.0 * (text == "no") for text in completions]

    script(from_73_to_99)
    prompts = [row["prompt"] for row in ORDERS]
    run = train(data=["a", "b"], eval_data=prompts, rewards=[has_number, brief], metric="brief")
    assert run.summary["verdict"].startswith("The model got worse: held-out brief moved by -2.600")
    printed, page = capsys.readouterr().out, (run.path / "report.html").read_text()
    assert "has_number: 0.73 to 0.99, +0.260" in printed
    order = [
        "Held-out brief, with",
        "Held-out reward has_number",
        "still wrong</h2",
        "Training</h2",
    ]
    assert sorted(order, key=page.index) == order
    assert page_data()["views"][0]["headline"].endswith("It gained 0 and lost 26.")
    found = groupwise.evaluate(run)
    assert found["reward_means"] == {"has_number": 0.73, "brief": 2.7}
    assert (found["metric"], found["score"]) == ("brief", 2.7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "digit"}, "Did you mean 'digits'"),
        ({"metric": "digits", "reward_weights": [1, -1]}, "weight is below 0"),
        ({"metric": "accuracy", "rewards": [digits], "eval_data": ["a", "b"]}, "metric=reward"),
        ({"eval_sets": {"a": {"data": ["x"], "steps": 2}}}, "cannot have 'steps'"),
        ({"eval_sets": {"a": {"prompt_template": "{prompt}"}}}, "has no data"),
    ],
)
def test_a_metric_or_set_that_cannot_work_is_refused(train, options, message):
    with pytest.raises(groupwise.UsageError, match=message):
        train(**options)


def write_reward(name, bonus):
    body = f"return [text.startswith('n=') + {bonus} for text in completions]"
    Path(name).write_text(f"def mine(completions):\n    {body}\n")


@pytest.mark.parametrize("replies_kept", [True, False])
def test_a_reward_that_changes_across_a_resume_is_no_gain(train, script, replies_kept):
    script(lambda step, number, _: "n=" if number % 2 else "no")
    options = {"data": OTHER_ORDERS, "eval_data": ORDERS, "rewards": "r.py:mine", "eval_every": 1}
    write_reward("r.py", "0")
    run = train(steps=2, **options)
    write_reward("r.py", "5.0")
    if not replies_kept:
        (run.path / "eval_samples.jsonl").unlink()
    summary = train(steps=3, resume=True, **options).summary
    if replies_kept:
        assert summary["verdict"].startswith(
            "No clear change: held-out reward moved by +0.000 (it is the same on all 100 problems)"
        )
        assert [each["score"] for each in run.evaluations] == [5.5] * 4
        best = summary["best"]
        assert (best["step"], best["score"] + best["after"]["score"]) == (1, pytest.approx(11))
        assert [row["reward"] for row in held_out_samples(run)[0]] == [5, 6] * 50
    else:
        assert summary["verdict"].startswith("Whether the model improved is not known")


def test_a_reward_that_grows_with_the_step_is_no_gain(train, script):
    def annealed(completions, trainer_state):
        return [trainer_state.global_step + len(text) for text in completions]

    script(lambda *_: "same")
    summary = train(data=OTHER_ORDERS, eval_data=ORDERS, rewards=[annealed]).summary
    assert summary["change"]["mean"] == 0


def test_labels_that_are_never_given_are_shown_and_named(train, script, capsys):
    script(lambda step, number, _: LABELS[number % 2] if step else "Hm")
    run = train(data=OTHER_TICKETS, eval_data=TICKETS, rewards="accuracy")
    after, printed = run.summary["after"], capsys.readouterr().out
    assert run.summary["change"]["mean"] == 0.5
    assert "format" not in run.summary["verdict"]
    assert after["by_label"]["billing"] == {"n": 10, "accuracy": 1, "given": 20}
    assert after["by_label"]["login"] == {"n": 10, "accuracy": 0, "given": 0}
    assert {"gold": "not spam", "given": "shipping", "count": 10} in after["confusions"]
    assert "never gives 2 of the 4 labels: login, not spam." in printed
    assert "billing        10      0%    100%     20" in printed
    assert "within 10%" not in printed


def test_eval_breaks_the_metric_down_by_a_column(model_folder, script, cli, jsonl):
    script(lambda _, number, problem: problem.answer if number % 2 else "Hm")
    command = ["eval", "--model", model_folder, "--data", jsonl("t.jsonl", TICKETS), "--by"]
    parts = json.loads(cli(*command, "Odd", "--json").out)["by"]["Odd"]
    assert {name: (own["n"], own["score"]) for name, own in parts.items()} == {
        "0": (20, 0),
        "1": (20, 1),
    }
    assert "Did you mean 'odd'" in cli(*command, "odds").err


def test_a_second_set_has_its_own_prompt_and_shows_forgetting(train, script, jsonl, monkeypatch):
    def reply(step, number, problem):
        is_order = problem.prompt.startswith("Order")
        return problem.answer if is_order == (step == 0) else "Hm"

    sets = {"orders": {"data": jsonl("o.jsonl", ORDERS), "rewards": "json_match", "eval_size": 30}}
    sets["orders"]["prompt_template"] = "As JSON: {prompt}"
    options = {"data": OTHER_TICKETS, "eval_data": TICKETS, "prompt_template": "Label: {prompt}"}
    script(reply)
    scripted, asked = Collector.generate, set()

    def watched(collector, problems, *rest):
        asked.add(collector._renderer.render(problems[0]).count("As JSON: Order"))
        assert ("Label:" in collector._renderer.render(problems[0])) == (len(problems) == 40)
        return scripted(collector, problems, *rest)

    monkeypatch.setattr(Collector, "generate", watched)
    run = train(eval_sets=sets, **options)
    summary = run.summary
    assert asked == {0, 1}
    assert (summary["change"]["mean"], summary["set_changes"]["orders"]["mean"]) == (1, -1)
    assert "forgetting:orders" in [each["name"] for each in summary["diagnoses"]]
    assert "The set orders: accuracy" in (run.path / "report.html").read_text()
    assert [len(held_out_samples(run, name)[0]) for name in (None, "orders")] == [40, 30]
    assert train(eval_sets=sets, resume=True, steps=5, **options).summary["steps"] == 5


def test_eval_says_when_other_data_is_put_in_a_runs_template(train, cli, jsonl):
    own, other = jsonl("own.jsonl", TICKETS[:4]), jsonl("other.jsonl", ORDERS[:2])
    train(eval_data=own, rewards="accuracy", prompt_template="Label: {prompt}", steps=1)
    command = ["eval", "--model", "run", "--data"]
    assert "prompt_template, 'Label: {prompt}'" in cli(*command, other).out
    assert "prompt_template" not in cli(*command, own).out
    assert "prompt_template" not in cli(*command, other, "--prompt-template", "null").out


class Hopeless(groupwise.Task):
    name, instruction = "hopeless", "Go."
    components = {"right": groupwise.Component(1.0, merit=True)}  # noqa: RUF012

    def grade(self, case):
        return groupwise.Grade({}, False)


def test_a_users_task_counts_only_what_it_declares_and_a_dead_run_is_named(train):
    run = train(rewards=[Hopeless], steps=6)
    assert {(step["reward"], step["flat_groups"]) for step in run.metrics} == {(0, 1)}
    assert "nothing to learn from" in run.summary["verdict"]

    alive = train(rewards=[Hopeless], component_weights="length=0.1", steps=6, output="other")
    assert "never_right" in [each["name"] for each in alive.summary["diagnoses"]]


@pytest.mark.parametrize("merit", [True, False])
def test_a_task_that_needs_a_judge_is_refused_without_one(train, merit):
    class Judged(Hopeless):
        components = {  # noqa: RUF012
            "kind": groupwise.Component(1.0, merit, question="Kind?", needs_judge=True)
        }

    with pytest.raises(groupwise.UsageError, match="Only a judge can mark kind"):
        train(rewards=[Judged])


def test_a_one_word_task_is_not_told_to_write_more(train, capsys):
    run = train(
        data=OTHER_TICKETS, eval_data=TICKETS, rewards="accuracy", max_completion_length=12, steps=6
    )
    remedies = {each["name"]: each["remedy"] for each in run.summary["diagnoses"]}
    assert all("examples in the prompt" in remedies[name] for name in ("flat_groups", "cut_off"))
    assert "max_completion_length" not in capsys.readouterr().out


def test_golds_that_nothing_can_match_are_counted_and_shown(train, caplog):
    golds = ["<think>", "fine", "word " * 40]
    train(
        data=[{"prompt": f"{n}", "answer": g} for n, g in enumerate(golds)], eval_data=None, steps=1
    )
    assert "the gold answers of 1 of 3 training rows, such as '<think>'" in caplog.text
    assert "are whole replies" in caplog.text
    assert "do not fit in max_completion_length" in caplog.text


def test_json_match_needs_golds_that_are_json(train):
    with pytest.raises(groupwise.UsageError, match="needs each row's JSON answer"):
        train(rewards="json_match", data=[{"prompt": "?", "answer": "billing"}])


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.slow
def test_ranked_scores_give_a_verdict_side_by_side_in_both_orders(
    train, serve, model_folder, biased
):
    def judge(body):
        if biased and len(shown(body)) == 2:
            return "Reply 1: 9\nReply 2: 1"
        return by_digits(body)

    url, _ = serve(judge)
    run = train(rewards="judge_rank", judge_url=url, steps=12, group_size=8)

    def merit(reply):
        """Whatever the judge, a blank reply loses."""
        line = reply.strip().partition("\n")[0]
        return -1 if not line else 0 if biased else sum(map(str.isdigit, line))

    old, new = ([merit(r["completion"]) for r in rows] for rows in held_out_samples(run).values())
    wanted = sum((b > a) + (a == b) / 2 for a, b in zip(old, new, strict=True)) / len(old)
    assert (wanted > 0.7) != biased
    assert (run.summary["before"]["score"], run.summary["after"]["score"]) == (0.5, wanted)
    assert biased or run.summary["verdict"].startswith("The model improved")
    assert "side by side" in run.summary["verdict"]
    difference = groupwise.evaluate(run, against=model_folder)["difference"]
    assert difference["mean"] == pytest.approx(wanted - 0.5)
    with pytest.raises(groupwise.UsageError, match="can only compare two models"):
        groupwise.evaluate(run)
