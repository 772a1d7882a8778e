"""Grade a batch with a run's tasks, and with the sandbox, the judge and the auxiliary model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from groupwise.errors import GraderError, UsageError
from groupwise.rewards import markup
from groupwise.rewards.judging.marks import CAUTION, about, ask, quoted, read_mark
from groupwise.rewards.resources import Resources
from groupwise.rewards.scores import Assessment
from groupwise.rollout import GroupParams, InferenceClient
from groupwise.system.threads import attempt_each
from groupwise.tasks.diversity import Embedder, diversity
from groupwise.tasks.task import Case, Component, Example, Task, guarded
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
    """None until it is graded, or if its task has no right and wrong."""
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


class TaskSet:
    """A run's tasks, with their components' weights and the models and sandbox that they use."""

    def __init__(self, tasks: Sequence[Task], resources: Resources) -> None:
        options = resources.options
        self.tasks, self._options = {task.name: task for task in tasks}, options
        self._components = component_weights(
            tasks, options.component_weights, judged=resources.has_judge
        )
        consults = any(task.consults for task in tasks)
        if consults and not (options.auxiliary_model or options.auxiliary_url):
            raise UsageError(
                "A task here needs a model to consult. Give auxiliary_model or auxiliary_url."
            )
        self.asks_for_format = any(parts["format"].weight for parts in self._components.values())
        embeds = any(parts["diversity"].weight for parts in self._components.values())
        if options.differing("embedding_model") and not embeds:
            raise UsageError(
                "embedding_model would do nothing without a weight for diversity in "
                "component_weights. Leave it unset."
            )

        self._sandbox = resources.sandbox if any(task.runs_code for task in tasks) else None
        self._embed = Embedder(options.embedding_model, options.device) if embeds else None
        self._judge = resources.judge if tasks and resources.has_judge else None
        self._auxiliary = resources.auxiliary if consults else None

    def assess(self, groups: Sequence[Group]) -> list[Assessment]:
        """Return each completion's assessment, in order. The tasks must have built the prompts."""
        by_group = [
            [self._begin(group, completion) for completion in group.completions] for group in groups
        ]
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
        problem, options = group.problem, self._options
        task, example = self.tasks[problem.task or ""], Example.of(problem)
        reply = group.prefill + completion.text
        response = markup.response_of(reply, options.reasoning_tag)
        for copied in (problem.messages[-1]["content"], example.problem):
            # In a program it is a comment, and a very short problem may be part of its answer.
            if not task.runs_code and len(markup.words(copied)) > 5:
                response = response.replace(copied, "")
        run = self._sandbox.run if self._sandbox and task.runs_code else None
        components = self._components[task.name]
        shared = {
            "format": float(markup.is_well_formed(reply)),
            "length": -min(1.0, len(reply) / LONGEST_COSTED),
        }
        marks = {
            name: shared.get(name, 0.0)
            for name, part in components.items()
            if part.weight or name in task.components
        }
        return TaskResult(
            task,
            components,
            problem,
            Case(example, response, completion.truncated, options, run),
            marks,
        )

    def _consult(self, results: Sequence[TaskResult]) -> None:
        questions = [
            (result, question)
            for result in results
            if result.task.consults and (question := guarded(result.task.consult, result.case))
        ]
        problems = [about(result.problem, text, "auxiliary model") for result, text in questions]
        replies = _replies(self._auxiliary, problems, self._options.auxiliary_max_length)
        for (result, _), reply in zip(questions, replies, strict=True):
            if isinstance(reply, GraderError):
                result.failure = str(reply)
            else:
                result.case.auxiliary = reply

    def _grade(self, results: Sequence[TaskResult]) -> None:
        grades = attempt_each(
            lambda result: guarded(result.task.grade, result.case), results, os.cpu_count() or 1
        )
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
            result.correct = None if grade.correct is None else bool(grade.correct)
            result.answer = grade.answer

    def _ask_judge(self, results: Sequence[TaskResult]) -> None:
        if self._judge is None:
            return
        questions = [
            (result, name, _judge_prompt(part.question, result))
            for result in results
            for name, part in result.components.items()
            if part.question and part.weight and result.case.response
        ]
        verdicts = ask(
            self._judge, [prompt for *_, prompt in questions], self._options.judge_max_length
        )
        for (result, name, _), reply in zip(questions, verdicts, strict=True):
            part = result.components[name]
            try:
                mark = read_mark(reply, result.case.response)
                result.marks[name] = part.low + mark * (part.high - part.low)
            except GraderError as error:
                result.failure = str(error)


def _judge_prompt(question: str, result: TaskResult) -> Problem:
    task, reply = result.problem.messages[-1]["content"], quoted(result.case.response)
    return about(
        result.problem,
        f"The task:\n{task}\n\nThe reply:\n{reply}\n\n{question} Give a number from 0 to 10.",
        "judge",
        system=f"You mark one quality of a reply to a task. {CAUTION} Answer with a number from 0 "
        "(worst) to 10 (best), and nothing else.",
    )


def _replies(
    model: InferenceClient | None, problems: Sequence[Problem], max_tokens: int
) -> list[str | GraderError]:
    groups = model.generate(problems, GroupParams(max_tokens)) if model and problems else []
    return [g if isinstance(g, GraderError) else g.completions[0].text for g in groups]
