import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from groupwise import Run
from groupwise.runs import display
from groupwise.runs.folder import read_log
from groupwise.training import train as training


@pytest.fixture
def parse(cli, monkeypatch):
    """The config that a `train` command line resolves to."""

    def run(*argv):
        seen = []
        monkeypatch.setattr(training, "read_run_data", lambda c, _: (seen.append(c), sys.exit()))
        with pytest.raises(SystemExit):
            cli("train", *argv)
        return seen[0]

    return run


def test_the_command_line_overrides_the_recipe_and_the_last_word_wins(parse):
    Path("recipe.yaml").write_text("steps: 5\nlearning-rate: 1e-5\nbeta: 0.5\nseed: 1")
    config = parse(
        "recipe.yaml", "--steps", 7, "--group_size=3", "beta=0.1", "--beta", 0.2, "seed=4"
    )
    assert (config.steps, config.group_size, config.beta, config.seed) == (7, 3, 0.2, 4)
    assert (config.learning_rate, config.temperature) == (1e-5, 1.0)


@pytest.mark.parametrize(
    ("argv", "name", "expected"),
    [
        (["--rewards", "accuracy, a/b.py:f"], "rewards", ["accuracy", "a/b.py:f"]),
        (["rewards=[format,finished]", "reward_weights=1,-0.5"], "reward_weights", [1, -0.5]),
        (["--system_prompt", "steps=3"], "system_prompt", "steps=3"),
        (["system_prompt=no: {x}, 007"], "system_prompt", "no: {x}, 007"),
        (["--stop", "a,b", "--stop", "c"], "stop", ["a,b", "c"]),
        (["--memory-limit", "2.5GB"], "memory_limit", 2_500_000_000),
        (["--no-fast-path"], "fast_path", False),
        (["fast_path=false"], "fast_path", False),
        (["--resume", "output=x"], "resume", True),
        (["eval_size=null"], "eval_size", None),
        (
            ["chat_template_kwargs={enable_thinking: false}"],
            "chat_template_kwargs",
            {"enable_thinking": False},
        ),
    ],
)
def test_values(parse, argv, name, expected):
    assert getattr(parse(*argv), name) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--learning-rat", "1"], "Did you mean '--learning-rate'"),
        (["train", "lerning_rate=1"], "Did you mean 'learning_rate'"),
        (["train", "typo.yaml"], "Did you mean 'steps'"),
        (["train", "twice.yaml"], "line 2 is not valid YAML: steps is set twice"),
        (["train", "none.yaml"], "There is no recipe none.yaml"),
        (["train", "--steps", "many"], "steps cannot be 'many'"),
        (["train", "--beta", "nan"], "beta cannot be"),
        (["train", "--memory-limit", "8"], "with its unit"),
        (["train", "--reward-weights", "1,2"], "2 values for 1 rewards"),
        (["train", "--chat-template", "chat.jinja"], "not a file's name"),
        (["train", "--resume"], "resume needs output"),
        (["train"], "nothing to train on"),
        (["train", "--data", "generated:word-problems"], "There is no model"),
        (["train", "quickstart", "--model", "no/such-model"], "no/such-model"),
        (["eval", "--model", "x", "--steps", "3"], "no option --steps"),
        (["eval", "--model", "x"], "Give --data"),
        (["generate", "--model", "x"], "one prompt"),
        (["generate", "--model", "x", "--top-k", "5", "hi"], "Give --temperature"),
        (["score", "none.jsonl"], "Cannot read none.jsonl"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(cli, argv, message):
    Path("typo.yaml").write_text("stepz: 3")
    Path("twice.yaml").write_text("steps: 3\nsteps: 4")
    status, _, error = cli(*argv)
    assert status == 2
    assert message in error
    assert not Path("runs").exists()


@pytest.mark.parametrize("argv", [["--help"], ["train", "--help"], ["eval", "--help"]])
def test_help_imports_no_tensor_framework(argv):
    command = [sys.executable, "-X", "importtime", "-m", "groupwise", *argv]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: groupwise" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "groupwise.cli.main" in imported
    assert not imported & {"torch", "transformers", "sympy", "datasets", "openai"}


def test_score(cli, jsonl):
    Path("noisy.py").write_text(
        "def one(completions):\n print('hi')\n return [1] * len(completions)"
    )
    rows = [{"completion": "So 4.", "answer": 4}, {"completion": "\\boxed{\x1b[2J}", "answer": 4}]
    path = jsonl("rows.jsonl", rows)
    out = cli(
        "score", path, "--rewards", "accuracy,noisy.py:one", "--reward-weights", "2,1", "--json"
    ).out
    assert [json.loads(line) for line in out.splitlines()] == [
        {"reward": 3.0, "rewards": {"accuracy": 1.0, "one": 1.0}},
        {"reward": 1.0, "rewards": {"accuracy": 0.0, "one": 1.0}},
    ]
    out = cli("score", path).out
    assert "Mean of 2 rows: 0.5" in out
    assert "\x1b" not in out


def test_check_shows_the_first_step_and_keeps_nothing(cli, jsonl, model_folder):
    rows = jsonl("rows.jsonl", [{"prompt": f"Say {n}\x1b", "answer": 7} for n in range(6)])
    flags = ["--model", model_folder, "--data", rows, "holdout=0.4", "system_prompt=Hm"]
    flags += ["rewards=accuracy,format", "max_completion_length=4", "eval_max_completion_length=4"]
    status, out, _ = cli("check", *flags, "steps=1000", "output=run")
    assert (status, sorted(path.name for path in Path().iterdir())) == (0, ["rows.jsonl"])

    assert cli("train", *flags, "steps=1", "output=run").status == 0
    first = json.loads(Path("run/samples.jsonl").read_text().splitlines()[0])
    metrics = json.loads(Path("run/metrics.jsonl").read_text())
    for expected in [
        f"| <s>s:Hm<turn>u:{first['prompt'][:5]}\\x1b<turn>a:",
        f"Reward 0 (accuracy 0, format 0); read no answer for '7'; 4 tokens, cut off\n"
        f"  | {first['completion']}",
        f"{metrics['truncated']:.0%} cut off, 4 tokens on average; 100% of 8 groups are flat",
        "Memory  up to",
        "for 21 evaluations",
        "Warning: The reward format was always 0",
    ]:
        assert expected in out


def test_train_then_eval_and_generate(cli, jsonl, model_folder, monkeypatch):
    Path("length.py").write_text(
        "def vowels(completions): return [c.count('e') + len(set(c)) for c in completions]"
    )
    jsonl("data/train.jsonl", [{"question": "a", "answer": "#### 1"}])
    jsonl("data/test.jsonl", [{"question": q, "answer": "#### 1"} for q in ("it's b", "c", "d")])
    monkeypatch.setattr(display, "HEARTBEAT_SECONDS", 0)
    status, out, _ = cli(
        *("train", "--model", model_folder, "--data", "data", "--output", "run", "--steps", 2),
        *("--system-prompt", "Be brief", "--rewards", "length.py:vowels", "learning_rate=0.02"),
        *("max_completion_length=6", "eval_max_completion_length=9"),
    )
    assert status == 0
    assert "\x1b" not in out
    for words in (
        "fast path",
        "Sampling: ",
        "Step 2/2  reward",
        "Before  ",
        "After   ",
        "95% interval",
    ):
        assert words in out
    assert out.splitlines()[-1] == "Next    groupwise generate --model run 'it'\"'\"'s b'"

    run = Run("run")
    figures = json.loads(cli("eval", "--model", "run", "--json").out)
    assert all(figures[key] == run.summary["after"][key] for key in ("n", "accuracy", "reward"))
    several = cli(
        "eval",
        "--model",
        model_folder,
        "--data",
        "data/test.jsonl",
        "--samples",
        2,
        "--json",
        "max_completion_length=3",
    )
    assert json.loads(several.out)["samples"] == 2
    assert json.loads(several.out)["completion_length"] <= 3

    expected = display.printable(list(read_log(run, "eval_samples"))[-1]["completion"]) + "\n"
    assert cli("generate", "--model", "run", "d").out == expected
    assert cli("generate", "--model", "run", "--system-prompt", "Other", "d").out != expected
    assert (
        cli(
            "generate",
            "--model",
            model_folder,
            "system_prompt=Be brief",
            "max_completion_length=9",
            "d",
        ).out
        != expected
    )


def test_the_live_display_moves_within_a_step_and_shows_text_as_text(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(
        display, "Console", lambda **_: Console(file=screen, force_terminal=True, width=120)
    )
    with display.Display() as shown:
        shown.begin(0, 10)
        advance = shown.phase("Sampling")
        for tokens in (100, 1200):
            advance(tokens, tokens / 2000)
            shown.say("[red]\x1b]0;title\x07")
    assert "Sampling: 60%, 1,200 tokens" in screen.getvalue()
    assert "[red]\\x1b]0;title\\x07" in screen.getvalue()
