"""`groupwise samples`, on logs that are written by hand and on those of earlier releases."""

import json
import statistics
import subprocess
import sys

import pytest

from groupwise.runs.evaluation import GraderFingerprint
from groupwise.runs.folder import RunFolder
from groupwise.runs.samples import logged_columns
from groupwise.types import Problem
from tests import ROOT
from tests.helpers.logs import Logs, sample

RELEASED = ROOT / "tests/data/released"


@pytest.fixture
def logs():
    logs = Logs()
    logs.evaluation(0, {"P": ("p0", 1), "Q": ("q0", 0), "R": ("r0", 0), "S": ("s0", 1)})
    cut_off = {"finish_reason": "length"}
    logs.step(1, {"Apples": [("a", 0), ("bb", 1)], "Pears": [("c", 0.5), ("dddd", 0, cut_off)]})
    logs.evaluation(1, {"P": ("p1", 1), "Q": ("q1", 0), "R": ("r1", 1), "S": ("s1", 1)})
    ungraded = {"reward": None, "correct": None}
    logs.step(2, {"Plums": [("e", 0, ungraded), ("f STRASSE", 2)]})
    logs.evaluation(2, {"P": ("p2", 0), "Q": ("q2", 1), "R": ("r2", 0), "S": ("s2", 1)})
    return logs


@pytest.fixture
def rows(cli):
    def read(*flags, run="run"):
        status, out, error = cli("samples", run, "--json", *flags)
        assert status == 0, error
        return list(map(json.loads, out.splitlines()))

    return read


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "a b c d e f"),
        ("--step 1", "a b c d"),
        ("--step last", "e f"),
        ("--step 2-9", "e f"),
        ("--step 1 --group 1", "c d"),
        ("--min-reward 0.5 --max-reward 1", "b c"),
        ("--min-reward -1", "a b c d f"),
        ("--right", "b f"),
        ("--wrong", "a c d"),
        ("--cut-off", "d"),
        ("--text pEAR", "c d"),
        ("--text straße", "f"),
        ("--sort reward", "a d c b f e"),
        ("--sort reward --reverse", "f b c a d e"),
        ("--sort tokens --reverse --limit 2", "f d"),
        ("--groups --right", "b a f e"),
        ("--groups --step 1 --sort reward --limit 1", "c d"),
        ("--text nowhere", ""),
    ],
)
def test_filters_and_orders(logs, rows, flags, expected):
    assert [row["completion"][0] for row in rows(*flags.split())] == expected.split()


def test_gains_and_losses(logs, rows):
    def pairs(*flags):
        return [(row["before"]["completion"], row["completion"]) for row in rows(*flags)]

    assert pairs("--lost") == [("p0", "p2")]
    assert pairs("--gained") == [("q0", "q2")]
    assert pairs("--gained", "--step", 1) == [("r0", "r1")]
    assert pairs("--held-out", "--wrong") == [("p0", "p2"), ("r0", "r2")]

    other = Logs("other")  # Its problems are in another order.
    other.evaluation(0, {"S": ("s", 0), "R": ("r", 1), "Q": ("q", 1), "P": ("p", 0)})
    assert pairs("--against", "other", "--lost") == [("r", "r2")]

    # Graded again, with a problem that the verdict may not count.
    again = {"P": ("p2", 0), "Q": ("q2", 1), "R": ("r2", 0), "S": ("s2 again", 0)}
    logs.evaluation(2, again, left_out={"P": "trained"})
    assert pairs("--lost") == [("s0", "s2 again")]


def test_a_step_that_is_being_written_is_left_out(logs, rows):
    logs.append("samples", [sample(3, 0, "Figs", "g", 1)])
    logs.append("eval_samples", [sample(3, 0, "P", "p3", 1)])
    with (logs.path / "samples.jsonl").open("a") as file:
        file.write('{"step": 3, "gro')
    assert {row["step"] for row in rows()} == {1, 2}
    assert {row["step"] for row in rows("--held-out")} == {2}


def test_text_stays_text(cli, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdef")
    reply = "\x1b[2J[bold]7\rsk-0123456789abcdef\nStep 9, group 9"
    Logs().step(1, {"Say\x07 it": [("6", 0), (reply, 1, {"tokens": 5})]})
    assert cli("samples", "run", "--groups").out == (
        "Step 1, group 0, mean reward 0.5\n"
        "  | Say\\x07 it\n"
        "  Right. Reward 1 (accuracy 1); read no answer for '7'; 5 tokens; advantage +0.50\n"
        "  | \\x1b[2J[bold]7\\r[key]\n"
        "  | Step 9, group 9\n"
        "  Wrong. Reward 0 (accuracy 0); read no answer for '7'; 1 tokens; advantage -0.50\n"
        "  | 6\n\n"
    )
    assert "0123" not in cli("samples", "run", "--json").out


def test_a_terminal_gets_twenty(cli, monkeypatch):
    Logs().step(1, {"P": [("a", 0)] * 30})
    assert cli("samples", "run").out.count("Step 1") == 30
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _, out, error = cli("samples", "run")
    assert (out.count("Step 1"), error) == (20, "These are 20 of 30. --limit 0 shows all.\n")
    assert cli("samples", "run", "--limit", 0).out.count("Step 1") == 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--step 7", "from steps 1 to 2"),
        ("--step first", "a range such as 10-20"),
        ("--right --wrong", "not both"),
        ("--lost --step 0", "the first evaluation"),
        ("--held-out --step 0-2", "one evaluation's step: 0, 1, 2"),
        ("--held-out --sort advantage", "no advantage"),
        ("--set maths", "no further held-out set 'maths'"),
        ("--against nothing", "is not a Groupwise run"),
        ("--lost --against other", "not graded in the same way"),
        ("--limit -1", "cannot be negative"),
        ("other", "unexpected argument"),
    ],
)
def test_refusals(logs, cli, flags, message):
    replies = dict.fromkeys("PQRS", ("x", 1))
    Logs("other").evaluation(0, replies, grader=GraderFingerprint("another", "another"))
    status, out, error = cli("samples", "run", *flags.split())
    assert (status, out) == (2, "")
    assert message in error


@pytest.mark.parametrize("release", ["0ff92d7", "56301a2"])
def test_earlier_releases_agree_with_their_own_metrics(rows, release):
    run = RunFolder(RELEASED / release / "pass-rate")
    samples = rows(run=run.path)
    for step in run.metrics:
        marks = [row["correct"] for row in samples if row["step"] == step["step"]]
        assert statistics.fmean(marks) == step["accuracy"]
    marks = [row["correct"] for row in rows("--held-out", run=run.path)]
    assert marks == run.evaluations[-1]["correct"]


def test_an_episode_is_shown_and_searched_as_a_transcript(cli):
    call = {"function": {"name": "add", "arguments": {"a": 3}}}
    messages = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    Logs().step(1, {"P": [("7", 1, {"messages": messages, "ending": "answer"}), ("8", 0)]})
    out = cli("samples", "run", "--text", "add(").out
    assert out.endswith("  | assistant calls add(a=3)\n  | (ending: answer)\n\n")


def test_the_columns_that_are_logged(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdef")
    row = {"question": "Why?", "level": 2, "tags": ["a"], "password": "x", "blank": None}
    row["notes"] = "n" * 190 + "sk-0123456789abcdef" + "n" * 100
    expected = {"level": 2, "tags": "['a']", "blank": None, "notes": "n" * 190 + "[key]nnnnn…"}
    assert logged_columns(Problem("Why?", columns=row)) == expected


@pytest.mark.slow
def test_a_closed_pipe_ends_it_quietly():
    Logs().step(1, {"P": [("a" * 100, 0)] * 5000})
    command = f"{sys.executable} -m groupwise samples run | head -1"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("Step 1, group 0\n", "")
