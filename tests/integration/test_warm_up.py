"""The supervised warm-up and the teacher, through whole runs."""

import json
import math
import statistics
from pathlib import Path

import pytest
import torch

import groupwise
from groupwise import Config, UsageError
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.supervision import Supervision
from groupwise.tasks.registry import load_grader
from tests.helpers import tiny
from tests.helpers.mock_vllm import mocking
from tests.helpers.rows import to_problem, worked
from tests.helpers.scoring import score
from tests.helpers.task import HELD_OUT, ROWS, assert_same_run

WARM = {"sft_steps": 3, "sft_batch_size": 3, "sft_learning_rate": 1e-2}
TURNS = "{% for m in messages %}{{ m.role[0] }}:CONTENT</s>\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}a:OPENED{% endif %}"
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(
        ["user", "assistant"] * 2, ["q", "<think>t</think>r", "Q", "R"], strict=True
    )
]


def targets(content="{{ m.content }}", opened="", whole=True, **options):
    """Each as its prompt, and its text with what is not learned in brackets."""
    template = (TURNS + OPENING).replace("CONTENT", content).replace("OPENED", opened)
    config = Config(tokenizer=tiny.tokenizer(template), **options)
    renderer = Renderer(config)
    supervision = Supervision(config, renderer, frozenset({tiny.EOS}))
    problem, spell = to_problem({"messages": CHAT}, "row"), renderer.tokenizer.decode
    return [
        (
            spell(each.prompt_ids),
            "".join(
                spell([i]) if m else f"[{spell([i])}]"
                for i, m in zip(each.ids, each.mask, strict=True)
            ).replace("][", ""),
        )
        for each in supervision.targets(problem, CHAT[-1:], whole=whole)
    ]


def test_only_assistant_turns_and_their_stop_tokens_are_learned():
    assert targets() == [("u:q</s>\na:", "<think>t</think>r</s>[\nu:Q</s>\na:]R</s>")]
    assert targets(whole=False) == [("u:q</s>\na:<think>t</think>r</s>\nu:Q</s>\na:", "R</s>")]
    assert targets(whole=False, prompt_format="plain")[0][1] == " R</s>"


def test_a_template_that_drops_reasoning_forks_and_one_that_opens_it_is_followed():
    assert targets("{{ m.content.split('</think>')[-1] }}", "<think>") == [
        ("u:q</s>\na:<think>", "t</think>r</s>"),
        ("u:q</s>\na:r</s>\nu:Q</s>\na:<think>", "</think>\n\nR</s>"),
    ]


@pytest.mark.parametrize(
    ("rewards", "row", "shown"),
    [
        ("accuracy", {"answer": "2*3 = <<2*3=6>>6\n#### 6"}, "2*3 = 6\n#### 6"),
        ("accuracy,format", {"answer": "Six.\n#### 6"}, "<think>Six.</think>\n<answer>6</answer>"),
        ("exact_match", {"answer": 6, "solution": "So six."}, "6"),
        ("json_match", {"answer": {"a": None}}, '{"a": null}'),
        ("accuracy", {"answer": 1, "choices": ["x", "y"]}, "B"),
        ("accuracy", {"answer": 6, "completion": "It is 6."}, "It is 6."),
        (
            "accuracy",
            {"answer": 6, "completion": "5", "correct": 0.0, "finish_reason": "stop"},
            None,
        ),
    ],
)
def test_what_a_row_demonstrates(rewards, row, shown):
    turns = load_grader(Config(rewards=rewards)).demonstrate(to_problem({"prompt": "?", **row}, ""))
    assert (turns and turns[0]["content"]) == shown


@pytest.mark.parametrize("task", ["solution", "programming", "finalization"])
def test_a_tasks_demonstration_satisfies_its_own_grader(task):
    row = {"question": "?", "answer": "A: <<4*3=12>>12.\nB: <<12-5=7>>7.\n#### 7"}
    row |= {"solution": row["answer"], "partial_solution": "A: 12."}
    grader = load_grader(Config(rewards=task))
    (problem,) = grader.build_prompts([to_problem(row, "")])
    (found,) = score(task, grader.demonstrate(problem)[0]["content"], row=problem)
    assert (found.correct, found.well_formed) == (1, True)


@pytest.mark.parametrize("backend", ["pytorch", "mlx"])
@pytest.mark.slow
def test_a_warm_up_alone_teaches_and_takes_the_credit(train, backend):
    options = WARM | {"sft_steps": 30, "steps": 0, "backend": backend, "rewards": ["accuracy"]}
    run = train(**options)
    summary = run.summary
    assert summary["before"]["score"] < 0.2 < 0.9 < summary["after_sft"]["score"]
    assert "all the supervised warm-up's doing" in summary["verdict"]
    assert "Loss of the warm-up" in (run.path / "report.html").read_text()

    summary = train(**options | {"steps": 2, "beta": 0.1}, resume=True).summary
    assert [each["step"] for each in run.evaluations] == [0, 30, 32]
    assert summary["sft_change"]["interval"][0] > 0 >= summary["rl_change"]["interval"][0]
    assert "RL added nothing clear" in summary["verdict"]
    assert run.metrics[30]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_reference_is_the_warmed_up_model(train, tuning):
    kls = [step["kl"] for step in train(**WARM, beta=0.1, tuning=tuning, eval_data=None).metrics]
    assert kls[3] == pytest.approx(0, abs=1e-6)
    assert kls[-1] > 1e-4


@pytest.mark.parametrize("last", [2, 3, 4])
@pytest.mark.slow
def test_a_run_that_dies_in_or_between_the_stages_resumes_exactly(train, last):
    options = WARM | {"beta": 0.1, "updates_per_batch": 2, "save_every": 1, "schedule": "linear"}
    options |= {"temperature": 0.7, "eval_data": HELD_OUT[:3]}

    def die(metrics):
        if metrics["step"] == last + 1:
            monkeypatch.setattr("groupwise.training.saving.Saver.write", lambda *_: None)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch, pytest.raises(KeyboardInterrupt):
        train(**options, callbacks=[die])
    assert_same_run(train(**options, resume=True), train(**options, output="unbroken"))


def test_only_an_evaluations_right_attempts_are_learned(train, model_folder, capsys):
    def even(completions):
        return [float(len(text) % 2 == 0) for text in completions]

    even.__name__ = "accuracy"
    options = {"rewards": [even], "metric": "accuracy", "max_completion_length": 30}
    groupwise.evaluate(
        model_folder, ROWS, samples=16, output="tried", stop=list("abcdef"), **options
    )
    rows = [json.loads(line) for line in Path("tried/attempts.jsonl").read_text().splitlines()]
    right = sum(row["correct"] == 1 and row["finish_reason"] == "stop" for row in rows)
    assert 0 < right < len(rows)
    run = train(sft_data="tried", sft_batch_size=4, steps=0, data=None, eval_data=None)
    assert len(run.metrics) == math.ceil(right / 4)


def test_a_held_out_problem_is_left_out_of_the_demonstrations(train, capsys):
    train(sft_data=[*HELD_OUT[:2], *ROWS], steps=1)
    printed = capsys.readouterr().out
    assert "Training rows left out: 2 whose" in printed
    assert "demonstrations of 5:" in printed


def test_a_model_that_cannot_start_is_given_a_command_that_works(train, cli, jsonl, model_folder):
    data = jsonl("rows.jsonl", [worked(n) for n in range(6)])
    words = ("--model", model_folder, "--data", data, "max_completion_length=3", "steps=6")
    assert "steps=6 sft_epochs=1" in cli("check", *words).out
    assert "#### " in cli("check", *words, "sft_epochs=1").out
    run = train(data=data, eval_data=None, rewards=["accuracy"], steps=6)
    (remedy,) = (d["remedy"] for d in run.summary["diagnoses"] if d["name"] == "cannot_start")
    assert cli(*remedy.partition(": groupwise ")[2].split()).status == 0
    assert groupwise.Run("run-warm").metrics[0]["sft"]


def test_the_teachers_term_equals_a_hand_calculation():
    teacher = tiny.model(initializer_range=0.4)
    trainer = tiny.trainer(
        teacher=teacher, teacher_weight=0.5, temperature=0.8, max_grad_norm=0, group_size=2
    )
    policy = tiny.backend_of(trainer).model.policy
    tiny.disturb(policy.model)
    (group,) = trainer.generate(["Hi"])
    tokens, loss, gaps = sum(len(each.ids) for each in group.completions), 0, []
    spread = statistics.stdev([0, 1]) + 1e-4
    for each, reward in zip(group.completions, (0, 1), strict=True):
        own, theirs = (
            tiny.own_logprobs(m, group.prompt_ids, each.ids, 0.8) for m in (policy.model, teacher)
        )
        loss -= (((reward - 0.5) / spread + 0.5 * (theirs - own)).detach() * own).sum() / tokens
        gaps += (own - theirs).tolist()
    expected = torch.autograd.grad(loss, list(policy.trainable.values()))

    metrics = trainer.update([group], [[0, 1]])
    assert metrics["teacher_kl"] == pytest.approx(statistics.fmean(gaps), abs=1e-4)
    for weight, gradient in zip(policy.trainable.values(), expected, strict=True):
        torch.testing.assert_close(weight.grad, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("backend", ["pytorch", "mlx"])
@pytest.mark.slow
def test_a_run_teaches_alone_on_rows_with_no_answers(train, backend):
    taught = train(**WARM | {"sft_steps": 20}, steps=0, eval_data=None, output="teacher")
    prompts = [row["prompt"] for row in ROWS]
    run = train(
        teacher=taught.path,
        rewards=[],
        data=prompts,
        steps=20,
        group_size=8,
        eval_data=None,
        backend=backend,
    )
    gaps = [step["teacher_kl"] for step in run.metrics]
    assert statistics.fmean(gaps[-3:]) < 0.8 * statistics.fmean(gaps[:3])
    assert "flat_groups" not in [each["name"] for each in run.summary["diagnoses"]]


def test_another_vocabulary_is_refused_by_name(train):
    tiny.model().save_pretrained("other")
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained("other")
    path = Path("other/tokenizer.json")
    path.write_text(path.read_text().replace('"z"', '"\u00e9"'))
    with pytest.raises(UsageError, match=r"teacher /.*/other's vocabulary differs"):
        train(teacher="other")
    for file in Path("other").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UsageError, match="other has no tokenizer"):
        train(teacher="other")


def test_a_served_teacher_that_goes_away_leaves_a_checkpoint(train, monkeypatch):
    monkeypatch.setattr("groupwise.backends.vllm.teacher.FIRST_WAIT", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with mocking() as server:
        with pytest.raises(UsageError, match="has another vocabulary"):
            train(teacher=server.url)
        server.tokenizer = tiny.tokenizer()
        with pytest.raises(UsageError, match="is not serving"):
            train(teacher=server.url, callbacks=[lambda _: setattr(server, "down", 999)])
    (step,) = groupwise.Run("run").metrics
    assert step["teacher_kl"] == pytest.approx(math.log(tiny.VOCABULARY) - step["entropy"])
    assert Path("run/checkpoints/step-000001").exists()


def test_rows_that_no_reward_can_score_are_warmed_up_on_with_or_without_rl(train):
    rows = [
        {"prompt": f"{n}?", "completion": "7", **({"answer": 7} if n < 2 else {})} for n in range(8)
    ]
    options = {
        "data": rows,
        "sft_epochs": 1,
        "sft_batch_size": 2,
        "eval_data": None,
        "rewards": ["accuracy"],
    }
    train(**options, steps=0)
    run = train(**options, steps=2, resume=True)
    assert [bool(step.get("sft")) for step in run.metrics] == [True] * 4 + [False] * 2
