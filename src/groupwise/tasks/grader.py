"""A grader over tasks: each row goes to its task, which writes the prompt and grades."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from groupwise.config import GraderSpec
from groupwise.data.demonstrations import is_attempt, reference_turns, reply
from groupwise.data.images.markers import with_images_of
from groupwise.data.store import Store
from groupwise.errors import UsageError
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.grader import Grader
from groupwise.rewards.protocol import AwaitValues, Context, Reward
from groupwise.rewards.scores import Assessment, Score
from groupwise.tasks.math import TASKS, WITHOUT_ANSWERS, WRITING_SOLUTIONS
from groupwise.tasks.task import Example, Task, guarded
from groupwise.tasks.task_set import TaskSet
from groupwise.types import Completion, Group, Message, Problem

log = logging.getLogger(__name__)


class TaskGrader(Grader):
    def __init__(
        self,
        options: GraderSpec,
        rewards: Mapping[str, Reward],
        task_set: TaskSet,
        *,
        metric: str | None,
        has_rl_steps: bool,
    ) -> None:
        super().__init__(options, rewards, metric=metric, has_rl_steps=has_rl_steps, tasks=True)
        self._task_set = task_set

    def build_prompts(
        self, problems: Sequence[Problem], *, drop: bool = False
    ) -> Sequence[Problem]:
        return build_prompts(problems, self._task_set.tasks, self._options.system_prompt, drop=drop)

    def assess(self, groups: Sequence[Group], attempts: Sequence[Attempt]) -> list[Assessment]:
        return self._task_set.assess(groups)

    def demonstrate(self, problem: Problem) -> list[Message] | None:
        if is_attempt(problem) or "completion" in problem.columns:
            return reference_turns(problem)
        text = guarded(self._task_set.tasks[problem.task or ""].demonstrate, Example.of(problem))
        return reply(text) if text else reference_turns(problem)

    def asks_for_format(self, problems: Sequence[Problem]) -> bool:
        return self._task_set.asks_for_format or super().asks_for_format(problems)

    def _has_accuracy(self, correct: Sequence[float | None]) -> bool:
        return None not in correct

    def can_vote(self, task: str | None) -> bool:
        return task not in WITHOUT_ANSWERS

    def training_columns(
        self, group: Group, completion: Completion, score: Score
    ) -> dict[str, Any]:
        task = group.problem.task
        columns = (
            super().training_columns(group, completion, score) if task in WRITING_SOLUTIONS else {}
        )
        return columns | {"example_type": task}


def task_reward(task: Task) -> Reward:
    """Return a task's weighted marks as a reward, which abstains on other tasks' rows."""

    def start(attempts: Sequence[Attempt], _: Context) -> AwaitValues:
        return lambda assessments: [
            assessment.task_reward if attempt.group.problem.task == task.name else None
            for attempt, assessment in zip(attempts, assessments, strict=True)
        ]

    return Reward(start, is_users=type(task) not in TASKS.values())


def build_prompts(
    problems: Sequence[Problem], tasks: Mapping[str, Task], system_prompt: str | None, *, drop: bool
) -> Sequence[Problem]:
    """Return the problems with the prompts that their tasks write.

    A row that no task can take is refused or, with `drop`, left out and counted.
    """
    unfit = Counter[str]()

    def build(problem: Problem) -> Problem | None:
        example = Example.of(problem)
        name = str(
            example.columns.get("example_type", next(iter(tasks)) if len(tasks) == 1 else "")
        )
        task = tasks.get(name.strip())
        if not name:
            unfit["no example_type to choose among the tasks"] += 1
        elif task is None:
            unfit[f"the example_type {name!r}, which is not among the rewards"] += 1
        elif lack := guarded(task.lacks, example):
            unfit[f"the task {task.name} without {lack}"] += 1
        else:
            text = guarded(task.prompt, example)
            text = with_images_of(example.problem, text) if problem.images else text
            system = problem.system or system_prompt or task.instruction
            *earlier, last = problem.messages
            prompt = (
                text if isinstance(problem.prompt, str) else [*earlier, last | {"content": text}]
            )
            return replace(
                problem, prompt=prompt, system=system, task=task.name, asked=example.problem
            )
        return None

    built = Store(filter(None, map(build, problems)))
    causes = "; ".join(
        f"{count} of {len(problems)} rows have {why}" for why, count in unfit.items()
    )
    if unfit and not (drop and built):
        raise UsageError(
            f"{causes}. Make the rows with `groupwise data prepare`, or map their columns."
        )
    if unfit:
        log.warning("%s. They are left out.", causes)
    return built
