"""All the rows that a run reads: to train on, to evaluate on, and to warm up on."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from groupwise.config import Config, DataSpec, defaults
from groupwise.data.columns import Row, find_column
from groupwise.data.demonstrations import BRANCH_TOOLS, OBSERVED_PROMPT, OWN_PROMPT
from groupwise.data.files import read_file
from groupwise.data.sources import FileReader, open_source
from groupwise.data.splits import held_out_problems, train_split, training_problems
from groupwise.types import Problem, Progress, no_progress


@dataclass(frozen=True)
class RunData:
    train: Sequence[Problem]
    held_out: dict[str | None, list[Problem]]
    """`eval_data` under the name None, if there is any, and then each of `eval_sets`."""
    demonstrations: Sequence[Problem] | None
    """The rows of `sft_data`."""


def read_run_data(config: Config, progress: Progress = no_progress) -> RunData:
    demonstrations = warm_up_problems(config)
    if demonstrations and config.data is None and not config.steps:  # The warm-up is all the run.
        main = [] if config.eval_data is None else held_out_problems(config.eval_data, config)
        return RunData(demonstrations, held_out_sets(config, main), demonstrations)
    train, main = training_problems(config, progress)
    return RunData(train, held_out_sets(config, main), demonstrations)


def held_out_sets(config: Config, main: list[Problem]) -> dict[str | None, list[Problem]]:
    """Return `main` under the name None, if it has rows, and then each of `eval_sets`."""
    sets: dict[str | None, list[Problem]] = {None: main} if main else {}
    for name in config.eval_sets:
        set_config = config.for_set(name)
        sets[name] = held_out_problems(set_config.eval_data, set_config)
    return sets


def warm_up_problems(config: Config) -> Sequence[Problem] | None:
    """Return the rows of `sft_data`, if it is given. An evaluation's folder gives its attempts."""
    if (source := config.sft_data) is None:
        return None
    rows_of: FileReader = read_file
    if isinstance(source, str) and (record := Path(source, "eval.json").expanduser()).is_file():
        settings = json.loads(record.read_bytes())["settings"]
        had_episodes = any(map(settings.get, ("tools", "environment", "mcp_server")))
        config = config.replace(columns={"prompt": OBSERVED_PROMPT} if had_episodes else {})
        source = str(Path(source, "attempts.jsonl"))
        rows_of = _episode_attempts if had_episodes else rows_of
        rows_of = _right_branches if settings.get("agent") else rows_of
    splits = open_source(source, config, rows_of)
    if None in splits:  # `train_split` names a split of `data`, and this source has none.
        config = config.replace(**defaults("train_split"))
    return train_split(splits, config)


def _right_branches(path: Path, options: DataSpec) -> Iterator[Row]:
    """Yield each branch of an agent's right attempts, as a conversation with its tools."""
    for where, row in read_file(path, options):
        if row["correct"] != 1 or row["ending"] != "answer":
            continue
        question = row.get(OWN_PROMPT, row[OBSERVED_PROMPT])
        question = question[-1]["content"] if isinstance(question, list) else question
        for number, tools in enumerate(row[BRANCH_TOOLS]):
            messages = [message for message in row["messages"] if message["branch"] == number]
            known_as = {OWN_PROMPT: question} if question else {}
            yield where, {"messages": messages, "tools": tools, **known_as}


def _episode_attempts(path: Path, options: DataSpec) -> Iterator[Row]:
    """Yield each attempt with its row's own question, by which a held-out problem is known."""
    for where, row in read_file(path, options):
        question = find_column(row, (OWN_PROMPT, "prompt", "question", "problem"))[1] or ""
        yield (
            where,
            row | {OWN_PROMPT: question[-1]["content"] if isinstance(question, list) else question},
        )
