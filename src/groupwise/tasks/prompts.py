"""Give each row to its task, which writes the prompt."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from groupwise.errors import UsageError
from groupwise.tasks.task import Example, Task
from groupwise.types import Problem

log = logging.getLogger(__name__)


def pose(
    problems: Sequence[Problem], tasks: Mapping[str, Task], system_prompt: str | None, *, drop: bool
) -> list[Problem]:
    """A row that no task can take is refused or, with `drop`, left out and counted."""
    posed, unfit = [], Counter[str]()
    for problem in problems:
        example = Example.of(problem)
        name = str(
            example.columns.get("example_type", next(iter(tasks)) if len(tasks) == 1 else "")
        )
        task = tasks.get(name.strip())
        if not name:
            unfit["no example_type to choose among the tasks"] += 1
        elif task is None:
            unfit[f"the example_type {name!r}, which is not among the rewards"] += 1
        elif lack := task.lacks(example):
            unfit[f"the task {task.name} without {lack}"] += 1
        else:
            text, system = task.prompt(example), problem.system or system_prompt or task.instruction
            *earlier, last = problem.messages
            prompt = (
                text if isinstance(problem.prompt, str) else [*earlier, last | {"content": text}]
            )
            posed.append(
                replace(
                    problem, prompt=prompt, system=system, task=task.name, asked=example.problem
                )
            )

    causes = "; ".join(
        f"{count} of {len(problems)} rows have {why}" for why, count in unfit.items()
    )
    if unfit and not (drop and posed):
        raise UsageError(
            f"{causes}. Make the rows with `groupwise data prepare`, or map their columns."
        )
    if unfit:
        log.warning("%s. They are left out.", causes)
    return posed
