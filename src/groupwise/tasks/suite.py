"""A run's tasks with all that they need: the sandbox, the judge, the auxiliary and the embedder."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from groupwise.config import AssistantOptions, Config, TaskOptions
from groupwise.errors import GraderError, UsageError
from groupwise.rewards import markup
from groupwise.rollout import InferenceClient, SamplingParams, open_client
from groupwise.system.threads import attempt_each
from groupwise.tasks.diversity import Embedder, diversity
from groupwise.tasks.judge import JUDGE_TOKENS, judge_prompt, read_mark
from groupwise.tasks.task import Case, Component, Example, Task
from groupwise.tasks.weights import LONGEST_COSTED, component_weights
from groupwise.types import Completion, Group, Problem

SERVER_OPTIONS = ("api_key_env", "server_concurrency", "server_timeout")
TASK_OPTIONS = tuple(
    name
    for name in (*TaskOptions.model_fields, *AssistantOptions.model_fields)
    if name not in SERVER_OPTIONS
)
"""Those that mean nothing without a task."""


@dataclass
class TaskResult:
    """One completion on its way to a reward."""

    task: Task
    components: Mapping[str, Component]
    problem: Problem
    case: Case
    marks: dict[str, float]
    correct: bool | None = None
    """None until it is graded."""
    answer: str | None = None
    failure: str | None = None
    """Why a grader gave no verdict. The completion then has no reward, rather than a low one."""

    @property
    def reward(self) -> float | None:
        total = sum(
            part.weight * self.marks[name] for name, part in self.components.items() if part.weight
        )
        return None if self.failure else total


class Suite:
    def __init__(self, tasks: Sequence[Task], config: Config) -> None:
        self.tasks, self._config = {task.name: task for task in tasks}, config
        judged = bool(config.judge_model or config.judge_url)
        self._components = component_weights(tasks, config.component_weights, judged=judged)
        runs_code, consults = any(t.runs_code for t in tasks), any(t.consults for t in tasks)
        embeds = any(parts["diversity"].weight for parts in self._components.values())
        _refuse_idle_options(config, bool(tasks), runs_code, consults, embeds)

        self._sandbox = None
        if runs_code:
            if sys.platform == "win32":
                raise UsageError(
                    "This task runs programs in a sandbox, which Windows lacks. Train in WSL."
                )
            from groupwise.sandbox import Limits, Sandbox  # It needs POSIX, and the rest does not.

            limits = Limits(seconds=config.program_seconds, memory=config.program_memory)
            self._sandbox = Sandbox(config.sandbox, limits)
        self._embed = Embedder(config) if embeds else None
        assistant = cache(self._assistant)  # One model may take both roles.
        self._judge = assistant(config.judge_model, config.judge_url) if judged else None
        self._auxiliary = (
            assistant(config.auxiliary_model, config.auxiliary_url) if consults else None
        )

    def mark(self, groups: Sequence[Group]) -> list[TaskResult]:
        """Each completion's marking, in order. The groups' problems must have been posed."""
        by_group = [[self._begin(group, each) for each in group.completions] for group in groups]
        results = [marking for group in by_group for marking in group]
        self._consult(results)
        self._grade([marking for marking in results if not marking.failure])
        self._ask_judge([marking for marking in results if not marking.failure])
        for group in by_group:
            if self._embed and group[1:] and group[0].components["diversity"].weight:
                embeddings = self._embed([marking.case.response for marking in group])
                marks = diversity(embeddings, [bool(marking.correct) for marking in group])
                for marking, mark in zip(group, marks, strict=True):
                    marking.marks["diversity"] = mark
        return results

    def _assistant(self, model: str | None, url: str | None) -> InferenceClient:
        shared = (*SERVER_OPTIONS, "seed", "device", "dtype")
        return open_client(
            Config(model=model, **{n: getattr(self._config, n) for n in shared}), url
        )

    def _begin(self, group: Group, completion: Completion) -> TaskResult:
        problem, config = group.problem, self._config
        task, example = self.tasks[problem.task or ""], Example.of(problem)
        reply = group.prefill + completion.text
        response = markup.response_of(reply, config.reasoning_tag)
        for copied in (problem.messages[-1]["content"], example.problem):
            # In a program it is a comment, and a very short problem may be part of its answer.
            if not task.runs_code and len(markup.words(copied)) > 5:
                response = response.replace(copied, "")
        run = self._sandbox.run if self._sandbox and task.runs_code else None
        components = self._components[task.name]
        marks = {
            name: 0.0 for name, part in components.items() if part.weight or name != "diversity"
        }
        marks["format"] = float(markup.is_well_formed(reply))
        marks["length"] = -min(1.0, len(reply) / LONGEST_COSTED)
        return TaskResult(
            task,
            components,
            problem,
            Case(example, response, completion.truncated, config, run),
            marks,
        )

    def _consult(self, results: Sequence[TaskResult]) -> None:
        asking = [
            (m, question)
            for m in results
            if m.task.consults and (question := m.task.consult(m.case))
        ]
        problems = [Problem(question) for _, question in asking]
        replies = _replies(self._auxiliary, problems, self._config.auxiliary_max_length)
        for (marking, _), reply in zip(asking, replies, strict=True):
            if isinstance(reply, GraderError):
                marking.failure = str(reply)
            else:
                marking.case.auxiliary = reply

    def _grade(self, results: Sequence[TaskResult]) -> None:
        grades = attempt_each(lambda m: m.task.grade(m.case), results, os.cpu_count() or 1)
        for marking, grade in zip(results, grades, strict=True):
            if isinstance(grade, GraderError):
                marking.failure = str(grade)
                continue
            for name, mark in grade.marks.items():
                part = marking.task.components.get(name)
                if part is None or not part.low <= mark <= part.high:
                    raise UsageError(
                        f"The task {marking.task.name} marked {name!r} as {mark}. Declare it in "
                        "its components, with a low and a high that hold its marks."
                    )
                marking.marks[name] = float(mark)
            marking.correct, marking.answer = bool(grade.correct), grade.answer

    def _ask_judge(self, results: Sequence[TaskResult]) -> None:
        asking = [
            (
                marking,
                name,
                judge_prompt(
                    part.question, marking.problem.messages[-1]["content"], marking.case.response
                ),
            )
            for marking in results
            for name, part in marking.components.items()
            if self._judge and part.question and part.weight and marking.case.response
        ]
        replies = _replies(self._judge, [problem for *_, problem in asking], JUDGE_TOKENS)
        for (marking, name, _), reply in zip(asking, replies, strict=True):
            part = marking.components[name]
            try:
                if isinstance(reply, GraderError):
                    raise reply
                marking.marks[name] = part.low + read_mark(reply) * (part.high - part.low)
            except GraderError as error:
                marking.failure = str(error)


def _replies(
    model: InferenceClient | None, problems: Sequence[Problem], max_tokens: int
) -> list[str | GraderError]:
    groups = model.answer(problems, SamplingParams(max_tokens)) if model and problems else []
    return [g if isinstance(g, GraderError) else g.completions[0].text for g in groups]


def _refuse_idle_options(
    config: Config, any_task: bool, runs_code: bool, consults: bool, embeds: bool
) -> None:
    if consults and not (config.auxiliary_model or config.auxiliary_url):
        raise UsageError(
            "A task here needs a model to consult. Give auxiliary_model or auxiliary_url."
        )
    needs = [
        (("judge_model", "judge_url"), any_task, "a task among the rewards"),
        (("sandbox", "program_seconds", "program_memory"), runs_code, "a task that runs programs"),
        (
            ("auxiliary_model", "auxiliary_url", "auxiliary_max_length"),
            consults,
            "the architect task",
        ),
        (("embedding_model",), embeds, "a weight for diversity in component_weights"),
    ]
    for names, met, need in needs:
        for name in () if met else config.differing(*names):
            raise UsageError(f"{name} would do nothing without {need}. Leave it unset.")
