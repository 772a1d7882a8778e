"""Put problems to a model in chunks, and grade its attempts as training would."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from groupwise.algorithm.advantages import mean
from groupwise.config import Config, ModelOptions, PromptOptions, SamplingOptions, TagOptions
from groupwise.config.recipe import as_recipe
from groupwise.data.selecting import whole_row
from groupwise.errors import GraderError, UsageError
from groupwise.eval.attempts import attempt_row
from groupwise.eval.cache import ResultCache, Row
from groupwise.eval.evaluate import answer_budget
from groupwise.rewards.builtin import Attempt
from groupwise.rewards.markup import response_of
from groupwise.rewards.rubric import Rubric
from groupwise.rewards.scores import Score
from groupwise.rollout import InferenceClient, SamplingParams, open_client
from groupwise.runs.display import Display
from groupwise.tasks.suite import TASK_OPTIONS
from groupwise.types import Completion, Group, Problem

LOCAL_CHUNK = 512
SERVED_CHUNK = 32
"""Completions between two saves. A model here needs many at once to be fast."""
FEWEST_PROBLEMS = 2
"""In a chunk, so that a server that is down can be told from one prompt that it refuses."""

_DECIDING = (
    *(set(ModelOptions.model_fields) - {"backend", "device", "fast_path", "cpu_kernels"}),
    *PromptOptions.model_fields,
    *SamplingOptions.model_fields,
    *TagOptions.model_fields,
    *("rewards", "reward_weights", "answer_tolerance"),
    *(set(TASK_OPTIONS) - {"sandbox"}),
)


@dataclass
class Evaluator:
    """One model, and how it is asked and graded."""

    config: Config
    url: str | None
    samples: int
    rubric: Rubric
    display: Display

    @cached_property
    def model(self) -> InferenceClient:
        self.display.phase("Loading the model")
        return open_client(self.config, self.url)

    def cache(self, folder: Path | None, kind: str, problems: Sequence[Problem]) -> ResultCache:
        recipe = as_recipe(self.config)
        settings = {name: recipe[name] for name in sorted(_DECIDING)}
        own: dict[str, Any] = {"kind": kind, "samples": self.samples, "url": self.url}
        own["weights"] = _weights(self.config)
        return ResultCache(
            folder,
            settings | own | {"data": _digest(problems), "budget": answer_budget(self.config)},
        )

    def in_chunks(
        self,
        cache: ResultCache,
        problems: Sequence[Problem],
        rows_each: int,
        work: Callable[[int, Sequence[Problem]], list[Row]],
    ) -> list[Row]:
        """`work` is given each chunk with the index of its first problem."""
        size = max(FEWEST_PROBLEMS, (SERVED_CHUNK if self.url else LOCAL_CHUNK) // self.samples)
        chunks = [problems[start : start + size] for start in range(0, len(problems), size)]
        return cache.fill(
            [len(chunk) * rows_each for chunk in chunks], lambda i: work(i * size, chunks[i])
        )

    def sit(
        self, problems: Sequence[Problem], stream: int, label: str
    ) -> list[tuple[Group, list[Score]] | GraderError]:
        """For each problem, its graded attempts or why there are none."""
        asking = SamplingParams(
            answer_budget(self.config), self.samples, self.config.temperature, stream
        )
        answers = self.model.answer(problems, asking, self.display.phase(label))
        groups = [each for each in answers if isinstance(each, Group)]
        if self.url and len(answers) > 1 and not groups:
            raise UsageError(
                f"{answers[0]} Mend that. With --output, the same command goes on from here."
            )
        self.display.phase("Grading")
        scores = iter(self.rubric.score(groups) if groups else ())
        return [each if isinstance(each, GraderError) else (each, next(scores)) for each in answers]


def attempts(evaluator: Evaluator, problems: Sequence[Problem], cache: ResultCache) -> list[Row]:
    """A row for each attempt. It keeps its problem's columns, so that it can be trained on."""

    def work(start: int, chunk: Sequence[Problem]) -> list[Row]:
        rows = []
        label = f"Evaluating {start + 1} to {start + len(chunk)} of {len(problems)}"
        for index, result in enumerate(evaluator.sit(chunk, start, label), start):
            own = {**problems[index].columns, "problem_index": index}
            if isinstance(result, GraderError):
                group = Group(
                    problems[index], (), (Completion((), (), (), "stop", 0),) * evaluator.samples
                )
                result = group, [Score({}, {}, failure=str(result))] * evaluator.samples
            group, scores = result
            rate = {"pass_rate": mean(score.correct for score in scores)}
            rows += [
                own | rate | _attempt(Attempt(group, completion, evaluator.config), score)
                for completion, score in zip(group.completions, scores, strict=True)
            ]
        return rows

    return evaluator.in_chunks(cache, problems, evaluator.samples, work)


def _attempt(attempt: Attempt, score: Score) -> dict[str, Any]:
    problem, row = attempt.group.problem, attempt_row(attempt, score)
    if problem.task in (None, "solution") and score.correct is not None:
        solution = response_of(attempt.reply, attempt.options.reasoning_tag)
        row |= {"model_solution": solution, "is_correct": bool(score.correct)}
    return row | ({"example_type": problem.task} if problem.task else {})


def _digest(problems: Sequence[Problem]) -> str:
    return hashlib.sha256("\n".join(map(whole_row, problems)).encode()).hexdigest()


def _weights(config: Config) -> list[tuple[int, int]]:
    """Enough to notice that a local model was trained further: its files' sizes and times."""
    folders = [Path(name) for name in (config.model, config.adapter) if isinstance(name, str)]
    files = [file.stat() for folder in folders for file in sorted(folder.glob("*.safetensors"))]
    return [(file.st_size, file.st_mtime_ns) for file in files]
