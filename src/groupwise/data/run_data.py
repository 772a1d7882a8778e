"""All the rows that a run reads."""

from collections.abc import Sequence
from dataclasses import dataclass

from groupwise.config import Config
from groupwise.data.demonstrations import warm_up_problems
from groupwise.data.splits import held_out_problems, held_out_sets, training_problems
from groupwise.types import Problem, Progress, no_progress


@dataclass(frozen=True)
class RunData:
    train: Sequence[Problem]
    held_out: dict[str | None, list[Problem]]
    """`eval_data` under no name, if there is any, and then each of `eval_sets`."""
    demonstrations: Sequence[Problem] | None
    """The rows of `sft_data`."""


def read_run_data(config: Config, progress: Progress = no_progress) -> RunData:
    shown = warm_up_problems(config)
    if shown and config.data is None and not config.steps:
        main = [] if config.eval_data is None else held_out_problems(config.eval_data, config)
        return RunData(shown, held_out_sets(config, main), shown)
    train, main = training_problems(config, progress)
    return RunData(train, held_out_sets(config, main), shown)
