"""A run with next to no options chooses its own, says why, and keeps them."""

import json
import re
from pathlib import Path

import pytest
import torch

import groupwise
from groupwise import Config
from groupwise.data.run_data import read_run_data
from groupwise.runs.display import Display
from groupwise.runs.rounds import as_next_round
from groupwise.training import defaults, replay, trial
from groupwise.training.engine import Engine
from groupwise.training.job import prepare_job
from groupwise.training.metrics import Timer
from groupwise.types import no_progress
from tests.helpers import tiny
from tests.helpers.task import assert_same_run

SMALL = {"group_size": 2, "eval_max_completion_length": 6, "holdout": 0.25}


def labelled(answer=lambda n: "yes" if n % 2 else "no", **more):
    return [{"prompt": f"Say {n}", "answer": answer(n), **more} for n in range(40)]


def job_for(**options):
    config = Config(**options)
    return prepare_job(config, read_run_data(config), None, Display())


@pytest.fixture(autouse=True)
def _keep_it_short(monkeypatch):
    monkeypatch.setattr(trial, "LIMITS", (8,))
    monkeypatch.setattr(replay, "REPLY_TOKENS", 4)
    for name in ("FEWEST_STEPS", "FEWEST_AFTER_WARM_UP", "MOST_STEPS"):
        monkeypatch.setattr(defaults, name, 2)


def test_one_file_is_enough_and_the_choices_are_kept(cli, jsonl, model_folder, monkeypatch):
    Path("recipe.yaml").write_text(json.dumps(SMALL))
    words = ("recipe.yaml", "--model", model_folder, "--data", jsonl("rows.jsonl", labelled()))
    checked = cli("check", *words).out
    assert "sft_steps=2: 0% of the first replies scored as well as the golds" in checked
    assert re.search(r"Problem 1 \(\S+rows.jsonl, line \d+\)\n", checked)
    assert "at 8 tokens" in checked
    assert "What the warm-up learns" in checked
    assert "A demonstration's prompt" not in checked  # It is the first prompt over again.

    out = cli("train", *words, "--output", "run").out
    run = groupwise.Run("run")
    assert [bool(step.get("sft")) for step in run.metrics] == [True, True, False, False]
    assert run.record["chosen"].keys() == {
        *("sft_steps", "steps", "max_completion_length", "learning_rate", "schedule")
    }
    for name, reason in run.record["chosen"].items():
        assert f"{name}={getattr(run.config, name)}: {reason}" in out

    # The first sample leaves no trace in training, and a resume does not choose again.
    assert_same_run(run, groupwise.train("run/config.yaml", output="again"))
    given = {"model": model_folder, "data": "rows.jsonl", "output": "broken"}
    groupwise.train("recipe.yaml", **given, callbacks=[lambda _: True])
    monkeypatch.setattr(defaults, "MOST_STEPS", 3)
    monkeypatch.setattr(defaults, "RATE", 1.0)
    resumed = groupwise.train("recipe.yaml", **given, resume=True)
    assert resumed.record["chosen"] == run.record["chosen"]
    weights = "adapter/adapter_model.safetensors"
    assert (resumed.path / weights).read_bytes() == (run.path / weights).read_bytes()


def test_the_length_has_room_for_every_gold_and_a_later_round_chooses_afresh(model_folder):
    thought = {"role": "assistant", "reasoning_content": "x" * 50, "content": "ok"}
    shown = [{"messages": [{"role": "user", "content": "Hi"}, thought]}]
    options = {"model": model_folder, "steps": 1, "sft_data": shown, **SMALL}
    assert job_for(data=labelled(), **options).config.max_completion_length > 50
    assert job_for(data=labelled(lambda _: "y" * 200), **options).config.max_completion_length > 200

    first = groupwise.train(model=model_folder, data=labelled(), steps=1, sft_steps=1, **SMALL)
    assert first.config.max_completion_length == 8
    assert as_next_round(Config(model=str(first.path), data=labelled()), is_trusted=False).leaves(
        "max_completion_length"
    )


def never(completions, **_):
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    ("rows", "options", "warms_up"),
    [
        (labelled(lambda n: n % 3 + 70), {}, True),
        ([{"prompt": "I think so", "answer": "yes"}, *labelled()], {"holdout": 0}, True),
        (labelled(lambda n: {"n": n}), {"rewards": ["json_match"]}, True),
        (labelled(lambda n: f"{n} + 1000. #### {n + 1000}"), {"stop": [*"aeiou123"]}, True),
        # Replies that were cut off might have been right.
        (labelled(lambda n: f"{n} + 1000. #### {n + 1000}"), {"max_completion_length": 1}, False),
        (labelled(), {"rewards": ["accuracy", "format"]}, False),
        (labelled(), {"learning_rate": 1e-6}, False),
        (labelled(lambda n: None if n % 5 < 3 else "yes"), {}, False),
        (labelled(lambda n: n + 1000), {}, False),  # It would learn to skip its working.
        (labelled(), {"system_prompt": "Think step by step."}, False),
        (labelled(completion="maybe"), {}, False),  # Nothing says that this reply is good.
        (labelled(), {"rewards": [never], "metric": "reward"}, False),
    ],
)
def test_which_golds_serve_as_demonstrations(model_folder, rows, options, warms_up):
    assert bool(job_for(model=model_folder, data=rows, **SMALL | options).warm_up) == warms_up


def test_replay_adds_the_cross_entropy_of_the_models_own_greedy_replies():
    options = {"sft_steps": 1, "sft_batch_size": 2, "sft_replay": 1, "steps": 0, "tuning": "full"}
    options |= {"system_prompt": "The job.", "max_grad_norm": 0, "tokenizer": tiny.tokenizer()}
    job, plain = job_for(model=tiny.model(), data=labelled(), **options), tiny.model()
    engine = Engine(job.parts)
    batch = job.warm_up.next_batch(engine.state, Timer())
    metrics = engine.update(batch, 0.0, no_progress)

    def logprobs(target):
        logits = plain(torch.tensor([target.tokens])).logits[0, len(target.prompt_ids) - 1 : -1]
        return logits.log_softmax(-1)

    def cross_entropy(targets):
        return -torch.cat([logprobs(t)[range(len(t.ids)), t.ids] for t in targets]).mean()

    assert len(batch.replayed) == 2
    for target in batch.replayed:
        assert "The job." not in tiny.tokenizer().decode(target.prompt_ids)
        assert logprobs(target).argmax(-1).tolist() == list(target.ids)
    (cross_entropy(batch.targets) + 2 * cross_entropy(batch.replayed)).backward()
    norm = torch.cat([weight.grad.flatten() for weight in plain.parameters()]).norm()
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics["loss"] == pytest.approx(cross_entropy(batch.targets).item(), rel=1e-4)
