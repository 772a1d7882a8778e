"""Grade a batch with a run's tasks, and with the sandbox, the judge and the auxiliary model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from groupwise.config import Config
from groupwise.errors import GraderError, UsageError
from groupwise.rewards import markup
from groupwise.rewards.resources import Resources
from groupwise.rewards.scores import Assessment
from groupwise.rollout import InferenceClient, SamplingParams
from groupwise.system.threads import attempt_each
from groupwise.tasks.diversity import Embedder, diversity
from groupwise.tasks.judge import JUDGE_TOKENS, judge_prompt, read_mark
from groupwise.tasks.task import Case, Component, Example, Task
from groupwise.tasks.weights import LONGEST_COSTED, component_weights
from groupwise.types import Completion, Group, Problem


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
    """Why a grader gave no result. The completion then has no reward, rather than a low one."""

    def assessment(self) -> Assessment:
        parts = self.components.items()
        total = sum(part.weight * self.marks[name] for name, part in parts if part.weight)
        marks = {} if self.failure else self.marks
        is_unread = marks.get("format") == 0 and self.answer is None
        return Assessment(
            answer=self.answer,
            correct=None if self.correct is None else float(self.correct),
            well_formed=bool(marks.get("format")),
            format_error=is_unread and self.correct is False and self.problem.answer is not None,
            components=marks,
            task_reward=None if self.failure else total,
            failure=self.failure,
            timed_out=self.case.timed_out,
        )


class Suite:
    def __init__(self, tasks: Sequence[Task], resources: Resources) -> None:
        config = resources.config
        self.tasks, self._config = {task.name: task for task in tasks}, config
        judged = bool(config.judge_model or config.judge_url)
        self._components = component_weights(tasks, config.component_weights, judged=judged)
        runs_code, consults = any(t.runs_code for t in tasks), any(t.consults for t in tasks)
        embeds = any(parts["diversity"].weight for parts in self._components.values())
        _refuse_idle_options(config, bool(tasks), runs_code, consults, embeds)

        self._sandbox = resources.sandbox if runs_code else None
        self._embed = Embedder(config) if embeds else None
        self._judge = resources.judge if judged else None
        self._auxiliary = resources.auxiliary if consults else None

    def assess(self, groups: Sequence[Group]) -> list[Assessment]:
        """For each completion in order. The groups' prompts must have been built by the tasks."""
        by_group = [[self._begin(group, each) for each in group.completions] for group in groups]
        results = [result for group in by_group for result in group]
        self._consult(results)
        self._grade([result for result in results if not result.failure])
        self._ask_judge([result for result in results if not result.failure])
        for group in by_group:
            if self._embed and group[1:] and group[0].components["diversity"].weight:
                embeddings = self._embed([result.case.response for result in group])
                marks = diversity(embeddings, [bool(result.correct) for result in group])
                for result, mark in zip(group, marks, strict=True):
                    result.marks["diversity"] = mark
        return [result.assessment() for result in results]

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
        questions = [
            (m, question)
            for m in results
            if m.task.consults and (question := m.task.consult(m.case))
        ]
        problems = [Problem(question) for _, question in questions]
        replies = _replies(self._auxiliary, problems, self._config.auxiliary_max_length)
        for (result, _), reply in zip(questions, replies, strict=True):
            if isinstance(reply, GraderError):
                result.failure = str(reply)
            else:
                result.case.auxiliary = reply

    def _grade(self, results: Sequence[TaskResult]) -> None:
        grades = attempt_each(lambda m: m.task.grade(m.case), results, os.cpu_count() or 1)
        for result, grade in zip(results, grades, strict=True):
            if isinstance(grade, GraderError):
                result.failure = str(grade)
                continue
            for name, mark in grade.marks.items():
                part = result.task.components.get(name)
                if part is None or not part.low <= mark <= part.high:
                    raise UsageError(
                        f"The task {result.task.name} marked {name!r} as {mark}. Declare it in "
                        "its components, with a low and a high that hold its marks."
                    )
                result.marks[name] = float(mark)
            result.correct, result.answer = bool(grade.correct), grade.answer

    def _ask_judge(self, results: Sequence[TaskResult]) -> None:
        questions = [
            (
                result,
                name,
                judge_prompt(
                    part.question, result.problem.messages[-1]["content"], result.case.response
                ),
            )
            for result in results
            for name, part in result.components.items()
            if self._judge and part.question and part.weight and result.case.response
        ]
        replies = _replies(self._judge, [problem for *_, problem in questions], JUDGE_TOKENS)
        for (result, name, _), reply in zip(questions, replies, strict=True):
            part = result.components[name]
            try:
                if isinstance(reply, GraderError):
                    raise reply
                result.marks[name] = part.low + read_mark(reply) * (part.high - part.low)
            except GraderError as error:
                result.failure = str(error)


def _replies(
    model: InferenceClient | None, problems: Sequence[Problem], max_tokens: int
) -> list[str | GraderError]:
    groups = model.generate(problems, SamplingParams(max_tokens)) if model and problems else []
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
