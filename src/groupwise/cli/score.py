"""`groupwise score`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from groupwise.algorithm.advantages import mean
from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser
from groupwise.config import Config, DataSpec
from groupwise.data.choices import with_numbers_resolved
from groupwise.data.columns import find_column, remap
from groupwise.data.files import read_file
from groupwise.data.images.payloads import Origin
from groupwise.data.messages import to_messages
from groupwise.data.problems import ProblemReader
from groupwise.errors import UsageError, printable
from groupwise.rewards.protocol import Context
from groupwise.runs.display import Display
from groupwise.runs.folder import to_json
from groupwise.runs.settings import GRADING, READING
from groupwise.runs.wording import describe_score
from groupwise.tasks.registry import load_grader
from groupwise.types import Completion, Group, Problem


def score(argv: Sequence[str]) -> None:
    parser = Parser(
        "score",
        "FILE [--rewards ...] [--json]",
        f"{SUMMARIES['score']} Each row has a `completion`, and usually an `answer`.",
    )
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each row.")
    parser.add_options((*GRADING, *READING))
    flags, options, words = parser.read(argv)
    if not words:
        parser.error("score needs a file")
    parser.refuse_extra(words[1:])
    config = Config(**options)
    rows = with_numbers_resolved(
        remap(row, config.columns) for row in read_file(Path(words[0]), config)
    )
    reader = ProblemReader(DataSpec(columns=config.columns), Origin.beside(Path(words[0])))
    with Display(stderr=True):
        groups = [_group_of_row(reader.problem(r, at, needs_prompt=False), at) for at, r in rows]
    if not groups:
        raise UsageError(f"{words[0]} has no rows. Add some, each with a completion.")
    with redirect_stdout(sys.stderr), Display(stderr=True):  # A reward may print.
        grader = load_grader(config)
        built = grader.build_prompts([group.problem for group in groups])
        groups = [replace(group, problem=p) for group, p in zip(groups, built, strict=True)]
        scores = [group[0] for group in grader.score(groups, Context())]

    for number, result in enumerate(scores, 1):
        if flags.json:
            more = {"components": result.components, "failure": result.failure}
            totals = {"reward": result.reward, "rewards": result.rewards}
            print(to_json(totals | {key: value for key, value in more.items() if value}))
        else:
            parts = ", ".join(
                f"{name} {describe_score(value)}"
                for name, value in {**result.rewards, **result.components}.items()
            )
            total = describe_score(result.reward)
            print(printable(f"Row {number}: {total} ({parts}); read {result.answer!r}"))
    if not flags.json:
        average = mean(result.reward for result in scores)
        print(f"Mean of {len(scores)} rows: {describe_score(average)}")


def _group_of_row(problem: Problem, where: str) -> Group:
    """Return a group of one: the text in the row's `completion` column."""
    _, text = find_column(problem.columns, ("completion",))
    if isinstance(text, list):
        text = to_messages(text, where)[-1]["content"]
    if not isinstance(text, str):
        raise UsageError(f'{where} has no completion. Put the text to score under "completion".')
    cut_off = problem.columns.get("finish_reason") == "length"
    completion = Completion.from_text(text, "length" if cut_off else "stop")
    return Group(problem, (), (completion,), str(problem.columns.get("prefill") or ""))
