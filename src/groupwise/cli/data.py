"""`groupwise data`: work on data without a model."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from groupwise.cli.parser import Parser, absolute_path
from groupwise.config import Config
from groupwise.data import selection
from groupwise.data.columns import numbered
from groupwise.data.conversion import write_problems
from groupwise.data.problems import ProblemReader
from groupwise.data.sources import open_source
from groupwise.data.splits import train_split
from groupwise.data.writers import check_target
from groupwise.errors import UsageError, printable, suggestion
from groupwise.runs.display import Display
from groupwise.runs.folder import to_json
from groupwise.runs.settings import READING
from groupwise.system.images import is_embedded
from groupwise.tasks.grader import build_prompts
from groupwise.tasks.math import TASKS
from groupwise.tasks.math.rows import FAULTS, prepare, repeat_key
from groupwise.tasks.registry import find_task
from groupwise.tasks.task import Task
from groupwise.types import Problem

ROWS_ON_A_TERMINAL = 20


def data(argv: Sequence[str]) -> None:
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help"):
        lines = (f"  {name:<9} {action.__doc__}" for name, action in ACTIONS.items())
        print("usage: groupwise data ACTION DATA [flags]\n\n" + "\n".join(lines))
    elif name in ACTIONS:
        with Display(stderr=True):
            ACTIONS[name](arguments)
    else:
        raise UsageError(
            f"data takes one of the words {', '.join(ACTIONS)}, and then a file, a folder or a "
            f"Hub name.{suggestion(name, ACTIONS)}"
        )


def _show(argv: Sequence[str]) -> None:
    """Show rows as training will read them."""
    parser = _parser("show", "DATA [flags]")
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each row.")
    parser.add_argument("--tasks", metavar="A,B", help="Show the prompts that these tasks write.")
    flags, _, problems = _read(parser, argv)
    if flags.tasks:
        tasks = {task.name: task for task in _tasks(flags.tasks)}
        problems = list(build_prompts(problems, tasks, None, drop=True))
    is_read_by_eye = sys.stdout.isatty() and not flags.json
    shown = problems[:ROWS_ON_A_TERMINAL] if is_read_by_eye else problems
    for number, problem in enumerate(shown, 1):
        if flags.json:
            system = {"system": problem.system} if problem.system else {}
            images = {"images": _origins(problem)} if problem.images else {}
            print(to_json({"prompt": problem.prompt, "answer": problem.answer, **system, **images}))
        else:
            print(printable(f"Row {number}\n{_describe(problem)}\n"))
    if not flags.json:
        answered = sum(problem.answer is not None for problem in problems)
        print(f"Rows: {len(problems):,}. With an answer: {answered:,}.")
    if len(shown) < len(problems):
        print(f"Those are the first {len(shown)}. A pipe, a file or --json gets them all.")


def _prepare(argv: Sequence[str]) -> None:
    """Make the tasks' rows from problems and their solutions."""
    parser = _parser("prepare", "DATA --output FILE [--tasks A,B]", output="FILE")
    parser.add_argument("--tasks", default=",".join(TASKS), metavar="A,B", help="Default: all six.")
    flags, config, problems = _read(parser, argv, "seed")
    rows = []
    for task in _tasks(flags.tasks):
        rows_by_problem = [list(prepare(problem, task, config.seed)) for problem in problems]
        rows += [row for problem_rows in rows_by_problem for row in problem_rows]
        unsuited = f"; {rows_by_problem.count([]):,} problems do not suit it" * (
            [] in rows_by_problem
        )
        print(printable(f"{task.name}: {sum(map(len, rows_by_problem)):,} rows{unsuited}"))
    _write(flags.output, ProblemReader().problems(numbered("The tasks' rows", rows)))


def _filter(argv: Sequence[str]) -> None:
    """Leave out problems that a rule cannot grade, or that teach nothing."""
    kinds = [*FAULTS, "repeats"]
    parser = _parser("filter", "DATA --output FILE [flags]", output="FILE")
    parser.add_argument(
        "--drop", metavar="A,B", help=f"Default: {','.join(kinds)}, or none with --pass-rate."
    )
    parser.add_argument(
        "--pass-rate",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="Of an evaluation's attempts, keep one for each problem that was solved this often.",
    )
    flags, _, problems = _read(parser, argv)
    if flags.pass_rate:
        low, high = flags.pass_rate
        if not 0 <= low <= high <= 1:
            parser.error("--pass-rate takes two shares from 0 to 1, the lower first, as in 0 0.5")
        count, problems = len(problems), selection.in_band(problems, low, high)
        print(f"pass_rate elsewhere, or missing: {count - len(problems):,} left out")
        count, problems = len(problems), selection.distinct(problems, selection.attempted)
        print(f"further attempts at a problem: {count - len(problems):,} left out")
    default = [] if flags.pass_rate else kinds
    for kind in default if flags.drop is None else flags.drop.replace(",", " ").split():
        if kind not in kinds:
            parser.error(f"--drop takes {', '.join(kinds)}, but not {kind!r}")
        count = len(problems)
        if kind == "repeats":
            problems = selection.distinct(problems, repeat_key)
        else:
            problems = [problem for problem in problems if not FAULTS[kind](problem)]
        print(f"{kind}: {count - len(problems):,} left out")
    _write(flags.output, problems)


def _split(argv: Sequence[str]) -> None:
    """Hold some problems out, with all their rows."""
    parser = _parser("split", "DATA --output FOLDER [flags]", output="FOLDER")
    parser.add_argument("--valid", type=float, default=0.1, metavar="SHARE", help="Default: 0.1.")
    parser.add_argument("--test", type=float, default=0.0, metavar="SHARE", help="Default: 0.")
    flags, config, problems = _read(parser, argv, "seed")
    shares = {name: share for name in ("valid", "test") if (share := getattr(flags, name))}
    if not shares or not all(0 < share < 1 for share in shares.values()):
        parser.error("--valid and --test are shares below 1, of which one must be above 0")
    if repeats := len(problems) - len(selection.distinct(problems, repeat_key)):
        print(f"{repeats:,} rows repeat an earlier one, and stay on its side.")
    parts = selection.split(problems, shares, config.seed)
    for name in ("train", "valid", "test"):  # One left from another split could leak.
        check_target(flags.output / f"{name}.jsonl")
    for name, part in parts.items():
        _write(flags.output / f"{name}.jsonl", part)


def _merge(argv: Sequence[str]) -> None:
    """Join files, with each identical row once."""
    flags, _, problems = _read(
        _parser("merge", "DATA DATA ... --output FILE", output="FILE"), argv, several=True
    )
    kept = selection.distinct(problems, selection.whole_row)
    print(f"{len(problems) - len(kept):,} identical rows left out")
    _write(flags.output, kept)


def _convert(argv: Sequence[str]) -> None:
    """Write rows in the format that the output's suffix names."""
    flags, _, problems = _read(_parser("convert", "DATA --output FILE", output="FILE"), argv)
    _write(flags.output, problems)


def _parser(action: str, usage: str, output: str | None = None) -> Parser:
    parser = Parser(f"data {action}", usage, ACTIONS[action].__doc__ or "")
    if output:
        meaning = f"The {output.lower()} to write. No file is overwritten."
        parser.add_argument("--output", type=absolute_path, metavar=output, help=meaning)
    return parser


def _read(
    parser: Parser, argv: Sequence[str], *more: str, several: bool = False
) -> tuple[argparse.Namespace, Config, list[Problem]]:
    """Parse an action's command line, and return its flags, its config and the data's problems.

    The action also takes the options named in `more` and, with `several`, more than one source.
    """
    parser.add_options(
        (*READING, "train_split", *more),
        train_split="The split to read. Default: train.",
        seed="Decides every random choice. Default: 0.",
    )
    flags, options, words = parser.read(argv)
    if not words:
        parser.error("name a file, a folder or a Hub data set")
    if "output" in flags and flags.output is None:
        parser.error("the following arguments are required: --output")
    parser.refuse_extra([] if several else words[1:])
    config = Config(**options)
    sources = (train_split(open_source(word, config), config) for word in words)
    return flags, config, [problem for source in sources for problem in source]


def _tasks(names: str) -> list[Task]:
    tasks = {name: find_task(name) for name in map(str.strip, names.split(","))}
    for name, task in tasks.items():
        if task is None:
            raise UsageError(
                f"There is no task {name!r}.{suggestion(name, TASKS)} Choose from "
                f"{', '.join(TASKS)}, or name your own as path/to/file.py:ClassName."
            )
    return list(filter(None, tasks.values()))


def _write(path: Path, problems: Sequence[Problem]) -> None:
    if not problems:
        raise UsageError(f"No row is left, so {path} is not written. See the counts above.")
    write_problems(path, problems)
    print(printable(f"Wrote {len(problems):,} rows to {path}"))


def _describe(problem: Problem) -> str:
    parts = [("system", problem.system)] if problem.system else []
    if isinstance(problem.prompt, str):
        parts.append(("prompt", problem.prompt))
    else:
        parts += [(message["role"], message["content"]) for message in problem.prompt]
    parts += [("image", f"{tag} is {origin}") for tag, origin in _origins(problem).items()]
    parts.append(("answer", "(none)" if problem.answer is None else problem.answer))
    return "\n".join(f"  {name:<9} " + text.replace("\n", "\n" + " " * 12) for name, text in parts)


def _origins(problem: Problem) -> dict[str, str]:
    """Return the file of each of a row's images, by its tag."""
    return {i.tag: "embedded" if is_embedded(i) else i.source for i in problem.images}


ACTIONS: dict[str, Callable[[Sequence[str]], None]] = {
    "show": _show,
    "prepare": _prepare,
    "filter": _filter,
    "split": _split,
    "merge": _merge,
    "convert": _convert,
}
