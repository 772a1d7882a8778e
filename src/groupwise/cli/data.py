"""`groupwise data`: work on data without a model."""

from collections.abc import Sequence

from groupwise.cli import SUMMARIES
from groupwise.cli.options import Parser
from groupwise.config import Config
from groupwise.data.problems import train_problems
from groupwise.data.sources import open_source
from groupwise.records import Problem
from groupwise.runs.display import Display, printable
from groupwise.runs.folder import to_json

READING = ("columns", "data_encoding")
"""The options of every command that reads rows."""


def data(argv: Sequence[str]) -> None:
    parser = Parser("data", "show DATA [flags]", SUMMARIES["data"])
    parser.add_argument("--json", action="store_true", help="Print a JSON object for each row.")
    parser.add_options((*READING, "train_split"), train_split="The split to show. Default: train.")
    own, options, words = parser.read(argv)
    if words[:1] != ["show"] or len(words) < 2:
        parser.error("data takes the word show, and then a file, a folder or a Hub name")
    parser.refuse_extra(words[2:])
    config = Config(**options)
    with Display(stderr=True):
        problems = train_problems(open_source(words[1], config), config.train_split)

    for number, problem in enumerate(problems, 1):
        if own.json:
            system = {"system": problem.system} if problem.system else {}
            print(to_json({"prompt": problem.prompt, "answer": problem.answer, **system}))
        else:
            print(printable(f"Row {number}\n{_describe(problem)}\n"))
    if not own.json:
        answered = sum(problem.answer is not None for problem in problems)
        print(f"Rows: {len(problems):,}. With an answer: {answered:,}.")


def _describe(problem: Problem) -> str:
    parts = [("system", problem.system)] if problem.system else []
    if isinstance(problem.prompt, str):
        parts.append(("prompt", problem.prompt))
    else:
        parts += [(message["role"], message["content"]) for message in problem.prompt]
    parts.append(("answer", "(none)" if problem.answer is None else problem.answer))
    return "\n".join(f"  {name:<9} " + text.replace("\n", "\n" + " " * 12) for name, text in parts)
