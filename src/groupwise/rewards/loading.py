"""From an entry of `rewards` to what it names: a built-in, a task, a function or a model."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.backends import load_classifier
from groupwise.backends.protocols import Classifier
from groupwise.config import Config
from groupwise.errors import UsageError, first_line, suggestion
from groupwise.rewards import maxtext, r1
from groupwise.rewards.builtin import BUILT_IN, Attempt
from groupwise.rewards.custom import Context, load_function, start_reward
from groupwise.rewards.values import RewardValue, check_values
from groupwise.runs.folder import Run, read_log
from groupwise.tasks.math import TASKS
from groupwise.tasks.task import Task

RULES = BUILT_IN | r1.REWARDS | maxtext.REWARDS
FORMAT_REWARDS = frozenset({"format", "tag_count", *r1.REWARDS, *maxtext.REWARDS})
"""Those that want the reasoning and answer tags."""

Judge = Callable[[Sequence[Attempt], Context], Callable[[], Sequence[RewardValue]]]
"""Starts on some attempts, and returns what waits for their verdicts."""


def resolve(reward: str | Callable[..., Any], options: Config) -> tuple[str, Judge | Task]:
    if task := find_task(reward):
        return task.name, task
    if callable(reward):
        name = getattr(getattr(reward, "func", reward), "__name__", type(reward).__name__)
        return name, partial(start_reward, name, reward, options.reward_timeout)
    if reward in RULES:
        return reward, lambda attempts, _: lambda: list(map(RULES[reward], attempts))
    source, member = _parts(reward)
    if _is_model(source):
        classifier = load_classifier(os.path.expanduser(source), member or None, options)
        return Path(source).name, lambda attempts, _: partial(_classify, classifier, attempts)
    if not member:
        known, hint = [*BUILT_IN, *TASKS], suggestion(reward, [*RULES, *TASKS])
        raise UsageError(
            f"There is no reward {reward!r}.{hint} Choose from "
            f"{', '.join(known)}, name your own as path/to/file.py:function, or name a reward "
            "model as OWNER/NAME."
        )
    return member, partial(start_reward, member, load_function(reward), options.reward_timeout)


def find_task(reward: str | Callable[..., Any]) -> Task | None:
    """The task that the entry names, if it names one."""
    found: Any = reward
    if isinstance(reward, str):
        source, member = _parts(reward)
        found = load_function(reward) if member and not _is_model(source) else TASKS.get(reward)
    if not (isinstance(found, type) and issubclass(found, Task)):
        return None
    if missing := [key for key in ("name", "instruction", "components") if not hasattr(found, key)]:
        raise UsageError(f"The task {found.__name__} lacks {' and '.join(missing)}. Define that.")
    try:
        return found()
    except TypeError as error:
        raise UsageError(f"Cannot make the task {found.__name__}: {first_line(error)}.") from error


def task_instructions(run: Run | None) -> dict[str, str]:
    """The system prompts of a run's tasks. Only a run that had tasks needs its rewards loaded."""
    had_tasks = run is not None and "tasks" in next(read_log(run, "metrics"), {})
    found = map(find_task, run.config.rewards if run and had_tasks else ())
    return {task.name: task.instruction for task in found if task}


def task_instruction(run: Run | None, name: str | None) -> str | None:
    """The system prompt of the task that --task names, or of the run's first."""
    tasks = task_instructions(run)
    if name is not None and name not in tasks:
        raise UsageError(
            f"--task is {name!r}, but the run's tasks are: {', '.join(tasks) or 'none'}."
        )
    return tasks[name] if name else next(iter(tasks.values()), None)


def _parts(reward: str) -> tuple[str, str]:
    source, colon, member = reward.rpartition(":")
    return (source, member) if colon else (reward, "")


def _is_model(source: str) -> bool:
    path = Path(source).expanduser()
    is_code = path.suffix == ".py" or path.is_file()
    return (path / "config.json").is_file() or ("/" in source and not is_code)


def _classify(classifier: Classifier, attempts: Sequence[Attempt]) -> list[RewardValue]:
    conversations = [
        [*attempt.group.problem.messages, {"role": "assistant", "content": attempt.reply}]
        for attempt in attempts
    ]
    texts = [attempt.completion.text for attempt in attempts]
    return check_values(classifier(conversations), texts, "A reward model returned")
