"""Whole commands on rows with images, with a tiny model."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

import groupwise
from groupwise import Config, Run, UsageError
from groupwise.data.run_data import warm_up_problems
from groupwise.data.splits import held_out_problems, training_problems
from groupwise.rollout.rendering import Renderer
from groupwise.runs.folder import read_log
from groupwise.serve.calls import Call
from groupwise.serve.service import Service
from groupwise.system.images import data_url
from tests.helpers import vision
from tests.helpers.pictures import COLOURS, colour_of, png, url
from tests.helpers.ports import free_port
from tests.helpers.ranks import assert_same_result, recipe, started, torchrun
from tests.helpers.reports import page_data
from tests.helpers.rows import read

IMAGE = vision.image(0)
REWARD = """
import PIL.Image

def seen(completions, scan):
    pictures = [PIL.Image.open(one) if isinstance(one, str) else one for one in scan]
    return [(p.getpixel((0, 0))[0] + sum(map(ord, c))) % 5 for c, p in zip(completions, pictures)]
"""


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    return vision.publish(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def options(vision_folder, jsonl):
    """One question on eight images, of which every second is embedded."""
    Path("set/scans").mkdir(parents=True)
    rows = []
    for number in range(8):
        vision.picture(number).save(file := Path(f"set/scans/{number}.png"))
        scan = data_url(file.read_bytes()) if number % 2 else f"scans/{number}.png"
        rows.append({"prompt": "What is it?", "scan": scan, "answer": str(number)})
    Path("reward.py").write_text(REWARD)
    return {
        "model": vision_folder,
        "data": jsonl("set/rows.jsonl", rows),
        "columns": "image=scan",
        "holdout": 0.5,
        "rewards": ["accuracy", "reward.py:seen"],
        "device": "cpu",
        "steps": 2,
        "prompts_per_step": 4,
        "group_size": 2,
        "max_completion_length": 3,
        "eval_max_completion_length": 3,
        "learning_rate": 1e-3,
    }


def test_a_run_keeps_what_later_commands_need(options, cli):
    run = groupwise.train(**options, sft_steps=1, output="run")
    trained, judged = (
        {sample["images"][0]["digest"]: sample for sample in read_log(run, log)}
        for log in ("samples", "eval_samples")
    )
    assert (len(trained), len(judged), len(trained | judged)) == (4, 4, 8)
    kept = held_out_problems("run/held_out.jsonl", Config())
    assert {problem.images[0].digest for problem in kept} == judged.keys()

    shutil.rmtree("set")
    said = cli("samples", "run").out + cli("samples", "run", "--held-out").out
    assert f"[image 1]What is it?\n  | [image 1]: {os.path.realpath('set/scans/2.png')}" in said
    assert f"[image 1]: embedded in {options['data']}, line 2" in said
    os.remove("run/report.html")
    assert cli("report", "run").status == 0
    assert page_data()["thumbnails"].keys() == trained.keys() | judged.keys()


@pytest.mark.slow
def test_check_eval_generate_score_and_a_second_round(options, cli):
    outcome = cli("check", recipe("run", **options, sft_steps=1))
    assert outcome.status == 0, outcome.err
    run = groupwise.train("run.yaml")
    replies = [row["completion"] for row in read_log(run, "eval_samples")][-4:]
    outcome = cli("eval", "--model", "run", "--against", options["model"], "--output", "a/eval")
    assert outcome.status == 0, outcome.err
    assert [row["completion"] for row in read("a/eval/attempts.jsonl")] == replies
    assert cli("score", "a/eval/attempts.jsonl", "--rewards", "reward.py:seen").status == 0

    flags = ("--model", "run", "--data", options["data"], "--output")
    assert cli("generate", *flags, "b/replies.csv").status == 0
    given, written = (
        training_problems(Config(data=data, columns="image=scan"))[0]
        for data in (options["data"], "b/replies.csv")
    )
    assert [problem.prompt for problem in written] == [problem.prompt for problem in given]
    asked = {"prompt": "What is it?", "image": vision.picture(0)}
    assert groupwise.generate("run", asked) == written[0].columns["completion"]

    assert cli("eval", *flags, "c/eval").status == 0
    later = groupwise.train(model="run", data="c/eval", steps=1, output="later")
    trained, judged = (
        {sample["images"][0]["digest"] for sample in read_log(later, log)}
        for log in ("samples", "eval_samples")
    )
    assert len(judged) == 4
    assert trained
    assert trained.isdisjoint(judged)
    vision.picture(9).save("set/scans/0.png")
    assert "differs in data" in cli("eval", *flags, "c/eval").err


def test_generate_and_chat_take_images_from_a_flag(vision_folder, cli, monkeypatch):
    seen, encode = [], Renderer.encode
    monkeypatch.setattr(Renderer, "encode", lambda *a: seen.extend(p := encode(*a)) or p)
    monkeypatch.setattr("sys.stdin", io.StringIO("Which?\nWhy?\n/reset\nWhich?\n"))
    vision.picture(1).save("a.png")
    vision.picture(2).save("b.png")
    model = ("--model", vision_folder, "--max-completion-length", 1)
    flags = (*model, "--prompt-template", "{prompt} <image> or <image>", "--image", "b.png")
    assert cli("generate", *flags, "Which?", "--image", "a.png").status == 0
    assert cli("chat", *flags, "--image", "a.png").status == 0
    generated, first, second, afresh = (prompt.input for prompt in seen)
    assert [media.image for media in generated.media] == [vision.image(2), vision.image(1)]
    assert generated == first == afresh
    assert second.media == first.media
    assert "is missing" in cli("generate", *model, "--image", "gone", "Which?").err
    assert "--image goes with" in cli("generate", *flags, "--data", "a", "--output", "b.csv").err


@pytest.mark.slow
def test_a_resume_within_a_batch_needs_none_of_the_old_paths(options):
    options |= {"steps": 4, "updates_per_batch": 2, "schedule": "constant", "warmup_steps": 0}
    expected = groupwise.train(**options, output="whole")
    groupwise.train(**options | {"steps": 3}, output="run")
    (batch,) = Path("run/checkpoints").glob("*3/batch.json")
    assert "spool" not in batch.read_text()
    shutil.move("set", "moved")
    options |= {"data": "moved/rows.jsonl", "output": "run", "resume": True}
    vision.picture(9).save("moved/scans/0.png")
    with pytest.raises(UsageError, match=r"The data has changed .* columns image, scan"):
        groupwise.train(**options)
    vision.picture(0).save("moved/scans/0.png")
    assert_same_result(groupwise.train(**options), expected, evaluations=False)


@pytest.mark.slow
def test_a_text_model_is_refused_with_the_row(options, model_folder):
    with pytest.raises(UsageError, match=r"rows\.jsonl, line \d has an image, but"):
        groupwise.train(**options | {"model": model_folder}, output="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_text_model_has_no_use_for_an_image_size(train):
    with pytest.raises(UsageError, match=r"max_image_size would do nothing, since .* only text"):
        train(max_image_size=512)


@pytest.mark.slow
def test_two_ranks_that_count_as_two_hosts_give_what_one_process_gives(options):
    port, job = free_port(), ["-m", "groupwise", "train", recipe("run", **options)]
    first, second = ([*torchrun(1, 2, host, port=port), *job] for host in (0, 1))
    with started(first, "log") as leader, started(second, "other-log") as follower:
        expected = groupwise.train(**options, output="alone")
        assert (leader.wait(240), follower.wait(240)) == (0, 0), Path("log").read_text()
    assert_same_result(Run("run"), expected)


def test_a_served_model_is_sent_images_and_its_attempts_are_data_again(serve, jsonl, cli):
    def reply(body):
        colour = colour_of(body["text"][1]["image_url"]["url"])
        return "none" if colour == "green" else colour

    Path("set").mkdir()
    Path("set/red.png").write_bytes(png("red"))
    cells = {"red": "red.png", "green": url("green"), "blue": url("blue")}
    rows = [{"problem": "Is <image>?", "image": cells[name], "answer": name} for name in COLOURS]
    flags = ("--url", serve(reply)[0], "--data", jsonl("set/rows.jsonl", rows))
    assert cli("eval", *flags, "--output", "out").status == 0
    assert json.loads(Path("out/results.json").read_text())["accuracy"] == pytest.approx(2 / 3)
    original = list(training_problems(Config(data="set/rows.jsonl"))[0])
    for again in (
        training_problems(Config(data="out"))[0],
        warm_up_problems(Config(sft_data="out")),
    ):
        assert [(p.prompt, p.images) for p in again] == [(p.prompt, p.images) for p in original]
    assert "only in a chat" in cli("eval", *flags, "--prompt-format", "raw").err


@pytest.mark.parametrize("template", ["{image}Which?", "See {scan}. Which?"])
def test_a_question_in_the_template_reaches_the_model_in_every_command(
    options, cli, monkeypatch, template
):
    rows = [{"scan": f"set/scans/{number}.png", "answer": "7"} for number in range(2)]
    options |= {"data": rows, "holdout": 0, "steps": 1, "prompts_per_step": 2}
    seen, encode = [], Renderer.encode
    monkeypatch.setattr(Renderer, "encode", lambda *a: seen.extend(p := encode(*a)) or p)
    groupwise.train(**options, prompt_template=template, output="run")
    (trained,) = {p.input for p in seen if p.input.media[0].image == vision.image(0)}

    flags = ("--model", "run", "--max-completion-length", 1)
    seen.clear()
    assert cli("generate", *flags, "--image", "set/scans/0.png").status == 0
    assert [prompt.input for prompt in seen] == [trained]

    def ask(service):
        call = Call([{"role": "user", "content": IMAGE.tag}], images=[IMAGE])
        assert service.codec.encode(call).input == trained

    monkeypatch.setattr(Service, "run", ask)
    seen.clear()
    assert cli("serve", *flags, "--port", 0).status == 0
    assert seen


@pytest.mark.parametrize("command", [("serve", "--port", 0), ("chat",)])
@pytest.mark.parametrize("template", ["{topic}: {prompt}", "About {topic}"])
def test_a_template_that_no_message_can_fill_is_refused(train, cli, monkeypatch, command, template):
    monkeypatch.setattr(Service, "run", lambda _: None)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    rows = [{"prompt": "Say", "topic": topic, "answer": 1} for topic in "ab"]
    run = train(data=rows, eval_data=None, prompt_template=template, steps=1)
    outcome = cli(*command, "--model", run.path)
    assert (outcome.status, "--prompt-template null" in outcome.err) == (2, True)
    assert cli(*command, "--model", run.path, "--prompt-template", "null").status == 0


def test_check_names_each_problems_file_and_gold(options, cli):
    options |= {"rewards": ["reward.py:seen"], "holdout": 0, "prompts_per_step": 2}
    Path("set/rows.jsonl").write_text('{"prompt": "Q", "scan": "scans/2.png", "answer": "two"}')
    said = cli("check", recipe("run", **options)).out
    assert "line 1), whose gold is 'two'\n  | [image 1]Q\n" in said
    assert f"[image 1]: {os.path.realpath('set/scans/2.png')}" in said
