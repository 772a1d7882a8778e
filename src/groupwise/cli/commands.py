"""The commands. None imports a tensor framework until it loads a model."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.cli import SUMMARIES
from groupwise.cli.data import READING, data
from groupwise.cli.evaluate import describe_test, evaluate
from groupwise.cli.export import export, merge
from groupwise.cli.models import GRADING, SAMPLING, SAMPLING_HELP, run_of, sampling_config
from groupwise.cli.options import Parser
from groupwise.compat import choosing
from groupwise.compat.dialect import Plan, respelled
from groupwise.config import (
    Config,
)
from groupwise.config.recipe import shipped_recipes
from groupwise.data.columns import find_column, remap
from groupwise.data.files import read_file
from groupwise.data.problems import to_messages, to_problem
from groupwise.errors import UsageError, printable
from groupwise.eval.evaluate import answer_budget
from groupwise.rewards.loading import task_instruction
from groupwise.rewards.rubric import Rubric
from groupwise.rollout.collector import Collector
from groupwise.runs.display import Display
from groupwise.runs.folder import Run, to_json
from groupwise.runs.report import is_report, write_report
from groupwise.runs.summary import describe_score
from groupwise.system.placement import Placement
from groupwise.training import loop
from groupwise.training.check import dry_run
from groupwise.types import Completion, Group


def train(argv: Sequence[str]) -> None:
    plan = _read_plan("train", argv)
    with respelled(plan.spellings):
        if plan.trains:
            loop.train(plan.config)
        place = Placement.from_environment()
        if plan.test and not (place and place.rank):
            print(f"Test    {describe_test(plan.test())}")


def check(argv: Sequence[str]) -> None:
    plan = _read_plan("check", argv)
    if not plan.listing:
        with respelled(plan.spellings):
            dry_run(plan.config)


def _read_plan(command: str, argv: Sequence[str]) -> Plan:
    parser = Parser(
        command,
        "[RECIPE.yaml] [flags] [key=value ...]",
        f"{SUMMARIES[command]} Flags override the recipe, which is a YAML file or one of: "
        f"{', '.join(shipped_recipes())}.",
    )
    parser.add_options(Config.model_fields)
    parser.foreign = choosing.NAMES
    argv, flags = choosing.foreign_flags(argv)
    _, options, words = parser.read(argv)
    words, keys = choosing.foreign_keys(words)
    recipe = words.pop(0) if words and ("=" not in words[0] or Path(words[0]).exists()) else None
    parser.refuse_extra(words)
    if options.get("wandb_project"):  # On a command line, naming a project is asking for it.
        options.setdefault("trackers", "wandb")
    plan = choosing.plan_of(recipe, [*flags, *keys], options)
    for line in [*plan.listing, *(f"Flags   {note}" for note in plan.notes)]:
        print(printable(line))
    return plan


def report(argv: Sequence[str]) -> None:
    parser = Parser("report", "RUN [RUN ...] [--output FILE]", SUMMARIES["report"])
    parser.add_argument(
        "--output", metavar="FILE", help="Default: a single run's report.html, or comparison.html."
    )
    own, _, words = parser.read(argv)
    if not words:
        parser.error("report needs the folder of a run")
    runs = [Run(Path(word).expanduser()) for word in words]
    default = "comparison.html" if runs[1:] else runs[0].path / "report.html"
    path = Path(own.output or default).expanduser()
    if path.exists() and path != runs[0].path / "report.html" and not is_report(path):
        raise UsageError(f"{path} exists, and is not a Groupwise report. Give another --output.")
    try:
        write_report(runs, path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
    print(printable(str(path)))


def generate(argv: Sequence[str]) -> None:
    parser = Parser("generate", '--model MODEL|RUN [flags] "prompt"', SUMMARIES["generate"])
    parser.add_options(SAMPLING, **SAMPLING_HELP, temperature="Default: 0, which is greedy.")
    parser.add_argument(
        "--task", help="Which of a run's tasks gives the system prompt. Default: its first."
    )
    own, options, words = parser.read(argv)
    if len(words) != 1:
        parser.error(f"generate takes one prompt, in quotes, but got {len(words)}")
    problem = to_problem(words[0], "The command")
    config = sampling_config(options, greedy=True)
    instruction = task_instruction(run_of(options.get("model")), own.task)
    config = config.replace(system_prompt=config.system_prompt or instruction)
    with Display(stderr=True) as display:
        display.phase("Loading the model")
        collector = Collector(config, training=False)
        (group,) = collector.sample(
            collector.prompts([problem]),
            count=1,
            temperature=config.temperature,
            max_tokens=answer_budget(config),
            progress=display.phase("Writing"),
        )
    (completion,) = group.completions
    print(printable(group.prefill + completion.text))
    if completion.truncated:
        print(
            f"Cut off at {len(completion.ids)} tokens: see --max-completion-length.",
            file=sys.stderr,
        )


def score(argv: Sequence[str]) -> None:
    parser = Parser(
        "score",
        "FILE [--rewards ...] [--json]",
        f"{SUMMARIES['score']} Each row has a `completion`, and usually an `answer`.",
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each row.")
    parser.add_options((*GRADING, *READING))
    own, options, words = parser.read(argv)
    if not words:
        parser.error("score needs a file")
    parser.refuse_extra(words[1:])
    config = Config(**options)
    rows = (remap(row, config.columns) for row in read_file(Path(words[0]), config))
    groups = [_written_group(row, where) for where, row in rows]
    if not groups:
        raise UsageError(f"{words[0]} has no rows. Add some, each with a completion.")
    with redirect_stdout(sys.stderr), Display(stderr=True):  # A reward may print.
        rubric = Rubric(config)
        posed = rubric.pose([group.problem for group in groups])
        groups = [replace(group, problem=p) for group, p in zip(groups, posed, strict=True)]
        scores = [group[0] for group in rubric.score(groups)]

    for number, each in enumerate(scores, 1):
        if own.json:
            more = {"components": each.components, "failure": each.failure}
            said = {"reward": each.reward, "rewards": each.rewards}
            print(to_json(said | {key: value for key, value in more.items() if value}))
        else:
            parts = ", ".join(
                f"{name} {describe_score(value)}"
                for name, value in {**each.rewards, **each.components}.items()
            )
            total = describe_score(each.reward)
            print(printable(f"Row {number}: {total} ({parts}); read {each.answer!r}"))
    if not own.json:
        print(f"Mean of {len(scores)} rows: {describe_score(mean(each.reward for each in scores))}")


def _written_group(row: Any, where: str) -> Group:
    """A row that holds a completion, as if that had just been sampled."""
    problem = to_problem(row, where, needs_prompt=False)
    _, text = find_column(problem.columns, ("completion",))
    if isinstance(text, list):
        text = to_messages(text, where)[-1]["content"]
    if not isinstance(text, str):
        raise UsageError(f'{where} has no completion. Put the text to score under "completion".')
    cut_off = problem.columns.get("finish_reason") == "length"
    completion = Completion((), (), (), "length" if cut_off else "stop", 0, text)
    return Group(problem, (), (completion,), str(problem.columns.get("prefill") or ""))


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "train": train,
    "check": check,
    "eval": evaluate,
    "generate": generate,
    "score": score,
    "report": report,
    "export": export,
    "merge": merge,
    "data": data,
}
