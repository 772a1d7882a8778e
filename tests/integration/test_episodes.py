"""Tools and environments, through whole runs."""

import asyncio
import json
import os
import re
import shlex
import signal
import sqlite3
import sys
import threading
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import groupwise
from groupwise import UsageError
from groupwise.runs.folder import read_log
from tests import ROOT
from tests.helpers import tiny
from tests.helpers.episodes import TEMPLATE, Talker, add, call, results, script
from tests.helpers.reports import group_texts
from tests.helpers.scoring import totals
from tests.helpers.task import assert_same_run

SERVER = """
import os
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def double(n: int) -> int:
    "Twice a number."
    return 2 * n if n >= 0 else os._exit(1)

server.run()
"""
SHED = """
def loans() -> list[dict]:
    "List what has happened to the rake."
    return [{"type": "lent", "days": 4}]

def days(completions):
    return [sum(loan["days"] for loan in turns[1]["content"]) for turns in completions]
"""


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    tiny.model(max_position_embeddings=4096).save_pretrained(folder)
    tiny.tokenizer(TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def play(train, roomy, monkeypatch):
    """One step in which each of a group's episodes says its own turns. Returns its samples."""

    def run(*episodes, **options):
        script(monkeypatch, lambda text, i: episodes[i % len(episodes)][text.count("\na:") - 1])
        usual = {"model": roomy, "steps": 1, "eval_data": None, "rewards": ["accuracy"]}
        usual |= {"group_size": max(2, len(episodes)), "prompts_per_step": 1}
        usual |= {"max_completion_length": 400, "eval_max_completion_length": 400}
        return list(read_log(train(**usual | options), "samples"))

    return run


@pytest.fixture
def talk(train, roomy):
    """A random model, whose turns end at a letter."""
    usual = {
        "model": roomy,
        "environment": Talker,
        "data": None,
        "eval_data": None,
        "rewards": None,
    }
    usual |= {"stop": list("abcdefghijklmnopqrstuvwxyz"), "max_turns": 3, "eval_size": 10}
    usual |= {"max_completion_length": 70, "eval_max_completion_length": 70}
    return lambda **options: train(**usual | options)


def replies(sample):
    return [each["content"] for each in sample["messages"] if each["role"] != "assistant"]


def test_every_ending_has_a_name_and_only_the_last_turn_is_graded(play):
    seven = call("add", a=3, b=4)
    samples = play(
        [seven, "It is 7"],
        [seven, "Well"],
        [seven] * 3,
        ["<tool_call>{7"],
        [seven, "7" * 400],
        [call("add", a="a" * 170, b="b" * 100)],
        tools=[add],
        max_turns=3,
    )
    endings = ["answer", "answer", "max_turns", "malformed_call", "length", "length"]
    assert [each["ending"] for each in samples] == endings
    assert [each["reward"] for each in samples[:3]] == [1, 0, 0]
    assert [each["finish_reason"] for each in samples[-2:]] == ["length"] * 2
    assert (samples[0]["turns"], samples[0]["tokens"]) == (2, len(seven) + len("It is 7") + 2)
    assert "assistant calls add(a=3, b=4)" in group_texts()


def test_a_tools_error_goes_to_the_model_and_calls_keep_their_order(play):
    never = threading.Event()

    async def slow() -> str:
        """Slow."""
        await asyncio.sleep(0.01)
        return "x" * 500

    def hangs() -> str:
        """Hangs."""
        never.wait(30)

    def alarmed() -> str:
        """Uses a signal, as TRL's examples do."""
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return "fine"

    turn = "".join(map(call, ("slow", "hangs", "alarmed", "nope", "add")))
    options = {"tool_timeout": 0.3, "max_tool_output": 90, "max_completion_length": 900}
    sample, _ = play([turn, "7"], tools=[slow, hangs, alarmed, add], **options)
    never.set()
    wanted = [
        "[410 characters left out]",
        "over 0.3 seconds",
        "main thread",
        "no tool nope",
        "missing 2",
    ]
    assert all(part in said for part, said in zip(wanted, replies(sample), strict=True))
    assert sample["reward"] == 1


def test_a_tool_that_never_works_is_named_with_a_remedy(play, caplog):
    connection = sqlite3.connect(":memory:")

    def query() -> str:
        """Needs the thread that opened the database."""
        return str(connection.execute("select 7").fetchone())

    play([call("query") * 4 + call("add", a=1, b=1), "7"], tools=[query, add])
    (warning,) = (message for message in caplog.messages if "has failed in all" in message)
    assert all(part in warning for part in ("query", "same thread", "tool_timeout=null"))


@pytest.mark.slow
def test_the_built_in_tools_run_in_the_sandbox(play):
    turns = [
        call("calculator", expression="1,234 * 2^3"),
        call("calculator", expression="1/0"),
        call("python", code=f"print(6 * 7); open({__file__!r})"),
        call("python", code="print(6 * 7)"),
    ]
    sample, _ = play(["".join(turns), "7"], tools="calculator,python", max_completion_length=900)
    said = replies(sample)
    assert (said[0], said[3]) == ("9872", "42")
    assert ("ZeroDivisionError" in said[1], "Error" in said[2]) == (True, True)


def test_an_environment_ends_its_episode_and_keeps_its_thread(play):
    class Game:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def reset(self, answer, seed):
            self.episode_done, self.wanted, self.score = False, answer, 0

        def submit(self, n: int) -> str:
            """Submit.

            Args:
                n: It.
            """
            self.score = self.database.execute("SELECT ? = ?", (n, self.wanted)).fetchone()[0]
            self.episode_done = True
            return "Thanks"

        def get_reward(self):
            return self.score

    samples = play(
        [call("submit", n=7)], [call("submit", n=8)], environment_factory=Game, rewards=None
    )
    assert [(each["ending"], each["reward"]) for each in samples] == [
        ("environment", 1),
        ("environment", 0),
    ]


@pytest.mark.parametrize("options", [{}, {"backend": "mlx"}, {"fast_path": False}])
@pytest.mark.slow
def test_a_model_learns_from_an_environment_that_speaks(talk, options):
    run = talk(steps=12, learning_rate=3e-2, eval_size=2, **options)
    samples = list(read_log(run, "samples"))
    assert len({(each["step"], each["group"], each["prompt"]) for each in samples}) == 12 * 2
    assert len({each["prompt"] for each in samples}) > 20
    rewards = [step["reward"] for step in run.metrics]
    assert sum(rewards[-4:]) > 1.5 * sum(rewards[:4])


@pytest.mark.slow
def test_a_kill_within_an_episode_resumes_exactly(talk, monkeypatch):
    options, turns = {"updates_per_batch": 2, "beta": 0.1, "save_every": 1}, iter(range(999))

    def interrupting(self, message, reply=Talker.user_turn):
        if next(turns) == 50:
            os.kill(os.getpid(), signal.SIGTERM)
        return reply(self, message)

    monkeypatch.setattr(Talker, "user_turn", interrupting)
    with pytest.raises(KeyboardInterrupt):
        talk(**options)
    assert_same_run(talk(**options, resume=True), talk(**options, output="unbroken"))


def test_episodes_that_get_different_prompts_still_train(talk, capsys):
    class Unruly(Talker):
        def reset(self, **row):
            return super().reset() + os.urandom(4).hex()

    assert talk(environment=Unruly, steps=1, beta=0.1).metrics[0]["grad_norm"] > 0
    assert "different prompts" in capsys.readouterr().out


def test_a_broken_environment_is_no_wrong_answer_and_stops_the_run(talk):
    resets = iter(range(999))

    class Failing(Talker):
        def reset(self, **row):
            if (count := next(resets)) == 12 or count >= 26:
                raise OSError("down")
            return super().reset()

    with pytest.raises(UsageError, match=r"3 batches in a row.*reset failed with OSError: down"):
        talk(environment=Failing, steps=20, beta=0.1)
    assert [step["grader_failures"] for step in groupwise.Run("run").metrics] == [1, 0, 8, 8]
    assert Path("run/checkpoints/step-000004").exists()


@pytest.mark.slow
def test_a_real_mcp_server_serves_and_its_death_loses_nothing(play):
    Path("server.py").write_text(SERVER)
    options = {"mcp_server": f"{sys.executable} server.py"}
    good, bad = play([call("double", n=21), "7"], [call("double", n="x"), "7"], **options)
    assert (replies(good), "error" in replies(bad)[0]) == (["42"], True)
    with pytest.raises(UsageError, match="MCP server has gone"):
        play([call("double", n=-1)], ["7"], **options, steps=9, resume=True)
    assert Path("run/checkpoints/step-000003").exists()


@pytest.mark.slow
def test_the_result_is_used_with_its_tools_and_exported_with_its_template(play, cli, jsonl):
    tools, turns = f"{ROOT}/tests/helpers/episodes.py:add", [call("add", a=3, b=4), "7"]
    rows = jsonl("rows.jsonl", [{"prompt": f"{n}?", "answer": 7} for n in range(3)])
    play(turns, tools=tools, data=rows)
    said = cli("generate", "--model", "run", "3 + 4?")
    assert (said.out, "add: 7" in said.err) == ("7\n", True)
    assert groupwise.evaluate("run", rows, output="tried")["accuracy"] == 1
    assert "add: 7" in cli("check", "run/config.yaml", "output=other").out

    warm = ("sft_data=tried", "steps=0", "sft_steps=1", "output=warm")
    assert f"{turns[0]}</s>7</s>" in cli("check", "run/config.yaml", *warm).out
    for checkpoint in ("final", "latest"):
        folder = groupwise.Run("run").export(checkpoint, checkpoint=checkpoint, format="adapter")
        messages = [{"role": "user", "content": "?"}, {"role": "tool", "content": "7"}]
        text = AutoTokenizer.from_pretrained(folder).apply_chat_template(
            messages, tools=[add], tokenize=False
        )
        assert ('"name": "add"' in text, results(text)) == (True, ["7"])


def test_a_list_stays_a_list_in_samples_and_attempts_and_is_learned_as_text(play, cli, jsonl):
    Path("shed.py").write_text(SHED)
    turns, records = [call("loans"), "7"], [{"type": "lent", "days": 4}]
    rows = jsonl("rows.jsonl", [{"prompt": f"{n}?", "answer": 7} for n in range(3)])
    options = {"tools": "shed.py:loans", "rewards": ["accuracy", "shed.py:days"], "data": rows}
    sample, _ = play(turns, **options)
    held_out = jsonl("held.jsonl", [{"prompt": "Lent?", "answer": 7}])
    assert groupwise.evaluate("run", held_out, output="tried")["reward"] == sample["reward"] == 5
    attempt = json.loads(Path("tried/attempts.jsonl").read_text())
    for message in (sample["messages"][1], attempt["messages"][1]):
        assert (message["content"], message["result"]) == (str(records), records)
    assert f"loans: {records}" in group_texts()
    warm = ("sft_data=tried", "steps=0", "sft_steps=1", "output=warm")
    assert f"{turns[0]}</s>7</s>" in cli("check", "run/config.yaml", *warm).out


@pytest.mark.slow
def test_the_agent_recipe_runs_and_names_the_tools_that_go_unused(roomy, capsys, cli):
    small = {"sft_steps": 1, "steps": 6, "prompts_per_step": 2, "group_size": 2, "eval_size": 2}
    run = groupwise.train(
        "agent", model=roomy, max_completion_length=4, eval_max_completion_length=4, **small
    )
    assert "tools_never_called" in [each["name"] for each in run.summary["diagnoses"]]
    assert run.evaluations[0]["leaked"] == 0
    out = capsys.readouterr().out
    assert "the environment draws the problems to train on, 2 to" in out
    _, _, *command = shlex.split(out.splitlines()[-1])
    said = cli(*command, "max_completion_length=4")
    assert re.search(r"environment's text: What is the \w+ of \w+'s \w+\?\n", said.err)


@pytest.mark.slow
def test_reasoning_gym_avoids_its_three_traps():
    from groupwise.data.splits import training_problems

    config = groupwise.Config(data="reasoning-gym:chain_sum,min_digits=3,size=300")
    train, held_out = training_problems(config)
    assert len(train) > 290
    assert not {each.prompt for each in train} & {each.prompt for each in held_out}
    gold = held_out[0].answer
    assert totals(config.rewards, f"<answer>{gold}</answer>", f"{gold}1", row=held_out[0]) == [1, 0]

    spiral = training_problems(config.replace(data="reasoning-gym:spiral_matrix,size=1"))[1][0]
    writes = f"<answer>open({str(Path('escaped').absolute())!r}, 'w')</answer>"
    texts = (
        writes,
        "<answer>__import__('os')._exit(0)</answer>",
        f"<answer>{spiral.answer}</answer>",
    )
    assert totals(config.rewards, *texts, row=spiral) == [0, 0, 1]
    assert not Path("escaped").exists()
    assert json.loads(spiral.columns["reasoning_gym"])["task"] == "spiral_matrix"


def test_held_out_rows_with_one_prompt_are_different_problems(talk):
    run = talk(data=["Go. "], eval_data=["Play. "] * 6, steps=1)
    before, after = (
        [each["prompt"] for each in read_log(run, "eval_samples") if each["step"] == step]
        for step in (0, 1)
    )
    assert (len(set(before)), before) == (6, after)


def test_a_broken_calls_arguments_are_no_answer(play):
    broken = call("add", a=3, b=7).replace("}}", "}")
    assert [each["reward"] for each in play([broken], [f"7 {broken}"], tools=[add])] == [0, 1]


def test_an_evaluation_that_a_dead_server_spoils_is_repeated(talk):
    def last_words(completions):
        return [len(each[-1]["content"]) for each in completions]

    def die(_):
        patch.setattr(Talker, "reset", lambda self: 1 / 0)

    options = {"steps": 1, "rewards": [last_words]}
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(UsageError, match="held-out episodes"),
    ):
        talk(**options, callbacks=[die])
    assert talk(**options, resume=True).summary["change"]["n"] == 10


def test_without_a_time_limit_all_runs_on_the_main_thread(talk):
    class Homely(Talker):
        def get_reward(self):
            return threading.current_thread() is threading.main_thread()

    assert talk(environment=Homely, steps=1, tool_timeout=5).metrics[0]["reward"] == 0
    assert (
        groupwise.evaluate("run", environment=Homely, tool_timeout=None, eval_size=2)["reward"] == 1
    )


def test_a_warm_up_on_attempts_has_their_question_and_their_reasoning(roomy, cli, monkeypatch):
    script(
        monkeypatch,
        lambda text, _: "7" if results(text) else "<think>Add</think>" + call("add", a=3, b=4),
    )
    Path("game.py").write_text(
        "class Game:\n reset = lambda self: 'Sum?'\n get_reward = lambda self: 1"
    )
    words = [
        "--model",
        roomy,
        "environment=game.py:Game",
        f"tools={ROOT}/tests/helpers/episodes.py:add",
    ]
    assert cli("eval", *words, "metric=accuracy", "eval_size=2", "--output", "tried").status == 0
    words += ["sft_data=tried", "steps=0", "eval_size=2"]
    assert "2 of the 2 rows of sft_data are also held out" in cli("check", *words).err
    Path("other.jsonl").write_text('{"prompt": "Hm"}\n')
    out = cli("check", *words, "eval_data=other.jsonl").out
    assert "u:Sum?</s>" in out
    assert "| <think>Add</think><tool_call>" in out
