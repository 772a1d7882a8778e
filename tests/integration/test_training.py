"""Whole runs through the Python API."""

import json
import shutil
import statistics
from collections import Counter
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import groupwise
from groupwise import UsageError
from groupwise.backends.pytorch.learner import TorchLearner
from groupwise.runs.folder import read_log
from tests import ROOT
from tests.helpers import tiny
from tests.helpers.task import HELD_OUT, ROWS, assert_same_run, digits


def test_reward_rises_and_stock_peft_loads_the_result(train, model_folder):
    run = train(steps=30, group_size=16, beta=0.001)
    rewards = [step["rewards"]["digits"] for step in run.metrics]
    assert statistics.fmean(rewards[:3]) < 0.3 < 0.7 < statistics.fmean(rewards[-3:])
    assert run.summary["after"]["reward"] > run.summary["before"]["reward"] + 0.5

    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model_folder), run.adapter
    )
    last, tokenizer = list(read_log(run, "eval_samples"))[-1], tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": last["prompt"]}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    written = model.generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :]
    assert tokenizer.decode(written, skip_special_tokens=True) == last["completion"]


def test_the_run_folder(train):
    run = train(eval_every=2, eval_size=12)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 2
    assert [step["step"] for step in run.metrics] == [1, 2, 3, 4]
    assert {"reward", "kl", "flat_groups", "completion_tokens", "step_seconds"} <= run.metrics[
        0
    ].keys()
    assert [(each["step"], each["n"]) for each in run.evaluations] == [(0, 12), (2, 12), (4, 12)]
    samples = [sample for sample in read_log(run, "samples") if sample["step"] == 2]
    assert len(samples) == 8
    assert {"prompt", "completion", "extracted", "gold", "rewards"} <= samples[0].keys()
    assert statistics.fmean(s["reward"] for s in samples) == pytest.approx(run.metrics[1]["reward"])
    assert run.summary["verdict"] in Path("run/report.html").read_text()


def test_accuracy_is_the_share_of_right_answers(train):
    says_seven = tiny.scripted_model(tiny.ids_of("7" * 5) + (tiny.EOS,) * 20)
    rows = [{"prompt": f"No {n}", "answer": 7 if n < 3 else 8} for n in range(8)]
    options = {"model": says_seven, "tokenizer": tiny.tokenizer(), "prompt_format": "raw"}
    run = train(**options, eval_data=rows, steps=1, learning_rate=0)
    assert {sample["completion"] for sample in read_log(run, "eval_samples")} == {"7"}
    assert [run.summary[when]["accuracy"] for when in ("before", "after")] == [3 / 8] * 2


def test_a_resume_takes_its_state_from_the_checkpoint_and_not_from_the_logs(train):
    train(steps=2, keep_best=False)
    log = Path("run/metrics.jsonl")
    assert '"prompts": 4' in log.read_text()
    log.write_text(log.read_text().replace('"prompts": 4', '"prompts": 1'))
    runs = train(resume=True, keep_best=False), train(output="unbroken", keep_best=False)
    assert list(read_log(runs[0], "samples")) == list(read_log(runs[1], "samples"))


def test_every_name_for_a_result_gives_the_same_answer(train, cli):
    train(prompt_template="Q: {prompt}", steps=8)
    assert cli("export", "run", "--output", "exported").status == 0
    names = ("run", "run/adapter", "exported")
    answers = {cli("generate", "--model", n, "max_completion_length=8", "Hi").out for n in names}
    assert len(answers) == 1
    assert answers != {""}
    refusal = cli("generate", "--model", "run/checkpoints/step-000008", "Hi")
    assert (refusal.status, "is a checkpoint" in refusal.err) == (2, True)


def test_the_saved_recipe_repeats_the_run_from_another_folder(train, jsonl, monkeypatch):
    jsonl("data/train.jsonl", ROWS)
    jsonl("data/test.jsonl", HELD_OUT)
    first = groupwise.Run(train(data="data", eval_data=None).path.resolve())
    monkeypatch.chdir("data")
    assert_same_run(first, groupwise.train(first.path / "config.yaml", output="again"))


@pytest.mark.parametrize(
    ("stop_at", "options"),
    [
        (0, {}),
        (1, {}),
        (3, {"prompts_per_step": 5}),
        (5, {"lora_dropout": 0.3, "tuning": "dora"}),
        (3, {"algorithm": "dapo", "rewards": "finished", "max_completion_length": 16}),
        (4, {"algorithm": "rloo", "updates_per_batch": 3}),
        (3, {"tuning": "full", "dtype": "bfloat16"}),
    ],
    ids=["start", "early", "epoch end", "dropout", "mid-batch", "KL in the reward", "masters"],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(train, monkeypatch, stop_at, options):
    options |= {"steps": 6, "save_every": 2, "eval_every": 3, "beta": 0.1, "schedule": "cosine"}
    forward_backward = TorchLearner.forward_backward

    def interrupted(learner, groups, step, progress):
        if step == stop_at:
            raise KeyboardInterrupt
        return forward_backward(learner, groups, step, progress)

    with monkeypatch.context() as patch:
        patch.setattr(TorchLearner, "forward_backward", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(**options)
    assert_same_run(train(**options, resume=True), train(**options, output="unbroken"))


def test_a_finished_run_can_be_repeated_or_extended(train):
    summary = train().summary
    assert train(resume=True).summary == summary
    assert_same_run(train(steps=6, resume=True), train(steps=6, eval_every=4, output="unbroken"))


def test_a_failed_save_keeps_the_old_checkpoint(train, monkeypatch):
    train(steps=2, keep_checkpoints=1)

    def full_disk(_, folder):
        (folder / "learner.safetensors").write_text("half")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(TorchLearner, "save_state", full_disk)
        with pytest.raises(OSError, match="No space"):
            train(keep_checkpoints=1, resume=True)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002"]
    assert len(train(keep_checkpoints=1, resume=True).metrics) == 4
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000004"]


def test_a_run_overwrites_nothing(train):
    train()
    before = Path("run/metrics.jsonl").read_text()
    with pytest.raises(UsageError, match="already holds a run"):
        train()
    with pytest.raises(UsageError, match="seed was 0 and is now 1"):
        train(resume=True, seed=1)
    with pytest.raises(UsageError, match="is at step 4"):
        train(resume=True, steps=2)
    with FileLock("run/.lock"), pytest.raises(UsageError, match="Another process"):
        train(resume=True, steps=5)
    with pytest.raises(UsageError, match="in use by other files"):
        train(output=".")
    with pytest.raises(UsageError, match="data has changed"):
        train(resume=True, eval_data=HELD_OUT[::-1])
    shutil.rmtree("run/checkpoints")
    with pytest.raises(UsageError, match="no checkpoint left"):
        train(resume=True)
    assert Path("run/metrics.jsonl").read_text() == before


def test_a_run_from_a_later_release_is_refused(train):
    run = train(steps=1)
    Path("run/run.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="Upgrade Groupwise"):
        _ = run.metrics


def test_a_constant_reward_is_logged_as_it_is_and_called_out(train):
    run = train(rewards=[lambda completions: [0.5] * len(completions)], steps=100)
    assert [step["reward"] for step in run.metrics] == [0.5] * 100
    assert "No clear change" in run.summary["verdict"]
    assert "nothing to learn from" in run.summary["verdict"]


def test_rows_without_answers(train, caplog):
    with pytest.raises(UsageError, match="needs each row's answer, but no row has that"):
        train(data=["Hello"])
    run = train(data=["Hello", *ROWS], rewards="accuracy")
    assert "1 of 6 problems have no answer, and are left out" in caplog.text
    assert "Hello" not in {sample["prompt"] for sample in read_log(run, "samples")}

    run = train(data=["Hello"], eval_data=["Hi", "Ho"], rewards=[digits], output="open")
    assert run.summary["after"]["accuracy"] is None
    assert "held-out reward moved" in run.summary["verdict"]


def test_repeated_rows_are_reported(train, caplog):
    train(data=ROWS * 100, steps=1)
    assert "495 of 500 training problems repeat an earlier one" in caplog.text


def test_epochs_count_the_problems_that_are_kept(train):
    options = {"data": [*ROWS[:4], {"prompt": "long" * 20, "answer": 7}], "max_prompt_length": 30}
    run = train(steps=None, epochs=3, updates_per_batch=2, **options)
    prompts = Counter(sample["prompt"] for sample in read_log(run, "samples"))
    assert prompts == {row["prompt"]: 3 * 4 for row in ROWS[:4]}
    assert (run.config.steps, run.config.epochs) == (12, None)
    assert [step["reused"] for step in run.metrics] == [False, True] * 6
    assert (
        len(
            groupwise.train(
                run.config, epochs=4, resume=True, data=options["data"], eval_data=HELD_OUT
            ).metrics
        )
        == 16
    )


def test_gradient_accumulation_is_a_larger_step(train):
    accumulated = train(gradient_accumulation_steps=3, output="accumulated")
    assert_same_run(accumulated, train(prompts_per_step=6))


def peaked(completions, trainer_state):
    """Held out, it is highest at step 4. In training, it rewards digits."""
    return [each / 100 - abs(trainer_state.global_step - 4) for each in digits(completions)]


def test_the_best_is_kept_and_patience_ends_the_run(train, cli):
    options = {"rewards": [peaked], "eval_data": ["Hi", "Ho"], "eval_every": 2}
    run = train(**options, steps=20, patience=2)
    assert (run.summary["steps"], run.summary["best"]["step"]) == (8, 4)
    assert "highest at step 4, 2 evaluations before" in run.summary["stopped"]
    assert train(**options, steps=20, patience=2, resume=True).summary == run.summary

    shorter = train(**options, steps=4, output="shorter")
    weights = [(f / "adapter_model.safetensors").read_bytes() for f in (run.best, shorter.adapter)]
    assert weights[0] == weights[1]
    answers = [
        cli("generate", "--model", name, "Hi").out for name in ("run/best", "shorter", "run")
    ]
    assert answers[0] == answers[1] != answers[2]

    assert train(**options, steps=20, patience=3, resume=True).summary["steps"] == 10
    with pytest.raises(UsageError, match="kept no best"):
        _ = train(keep_best=False, output="none").best
    with pytest.raises(UsageError, match="patience watches the held-out score"):
        train(patience=1, eval_data=None, output="blind")


def test_a_run_from_the_first_release_opens_and_resumes(train, model_folder, cli):
    shutil.copytree(ROOT / "tests/data/runs/format-1", "run")
    recipe = Path("run/config.yaml")
    recipe.write_text(recipe.read_text().replace("MODEL", model_folder))
    assert cli("report", "run").status == 0
    assert groupwise.Run("run").summary["verdict"] in Path("run/report.html").read_text()

    options = {"data": ROWS, "eval_data": HELD_OUT[:2], "steps": 8}
    resumed = groupwise.train(recipe, **options, output="run", resume=True)
    unbroken = groupwise.train(recipe, **options, output="unbroken")
    texts = [[s["completion"] for s in read_log(run, "samples")] for run in (resumed, unbroken)]
    assert texts[0] == texts[1]
    assert resumed.metrics[-1]["kl"] == pytest.approx(unbroken.metrics[-1]["kl"], rel=1e-2)


def test_your_own_loop(model_folder):
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    trainer = groupwise.Trainer(
        groupwise.Config(model=model, group_size=4, max_completion_length=5)
    )
    groups = trainer.generate(["Explain tides:"])
    assert trainer.update(groups, rewards=torch.tensor([[0.1, 0.9, 0.4, 0.2]]))[
        "reward"
    ] == pytest.approx(0.4)
    assert trainer.update(trainer.generate(ROWS))["step"] == trainer.step == 2
    for rewards, message in [
        ([[1, 2]], "2 values for 4 completions"),
        ([1, 2, 3, 4], "4 entries for 1 groups"),
        (None, "No reward judged"),
    ]:
        with pytest.raises(UsageError, match=message):
            trainer.update(groups, rewards)


def test_a_named_adapter_is_saved_where_peft_looks_for_it():
    tiny.trainer(get_peft_model(tiny.model(), LoraConfig(r=3), adapter_name="mine")).save("saved")
    assert PeftModel.from_pretrained(tiny.model(), "saved").active_peft_config.r == 3


def test_float16_is_refused():
    with pytest.raises(UsageError, match="underflow in float16"):
        tiny.trainer(tiny.model().half())


def test_eval_opens_a_run_whose_reward_was_a_lambda(train, cli, jsonl):
    train(steps=1, rewards=[lambda completions: [0] * len(completions)])
    status, out, error = cli(
        "eval", "--model", "run", "--data", jsonl("rows.jsonl", ROWS), "--json"
    )
    assert (status, json.loads(out)["n"]) == (0, 5)
    assert "only accuracy is scored" in error


def test_every_public_name_imports():
    assert all(getattr(groupwise, name).__name__ == name for name in groupwise.__all__)


def test_a_stop_and_a_resume_do_not_use_up_patience(train):
    options = {"rewards": [lambda completions: [1.0] * len(completions)], "metric": "reward"}
    options |= {"steps": 12, "eval_every": 4, "patience": 2}
    assert len(train(**options, callbacks=[lambda metrics: True]).metrics) == 1
    assert len(train(**options, resume=True).metrics) == 8
