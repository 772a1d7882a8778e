"""`groupwise eval`'s model, which is evaluated in chunks so that the command can be resumed."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path

from groupwise.algorithm.advantages import mean
from groupwise.config import (
    Config,
    EpisodeOptions,
    ModelOptions,
    ModelSpec,
    RewardOptions,
    Trait,
    options_with,
)
from groupwise.config.recipe import as_recipe, with_code_changed
from groupwise.data.columns import PROMPT_COLUMNS, find_filled, portable
from groupwise.data.demonstrations import BRANCH_TOOLS, OBSERVED_PROMPT, OWN_PROMPT
from groupwise.data.images.handover import stored_messages
from groupwise.data.images.markers import words_of
from groupwise.data.selection import whole_row
from groupwise.errors import UsageError
from groupwise.eval import attempts
from groupwise.eval.attempts import GradedGroups, Row
from groupwise.eval.cache import ResultCache
from groupwise.eval.collectors import load_collector
from groupwise.rewards.grader import Grader
from groupwise.rewards.judging.rubric import from_option
from groupwise.rewards.metrics import episode_columns
from groupwise.rewards.protocol import Context
from groupwise.rewards.scores import Score
from groupwise.rollout import GroupParams, InferenceClient, open_client
from groupwise.runs.display import Display
from groupwise.runs.identity import agent_digest, code_digest
from groupwise.types import IMAGE_TAG, Completion, Group, Problem

LOCAL_CHUNK = 512
SERVED_CHUNK = 32
"""Completions between two saves. A model here needs many at once to be fast."""
FEWEST_PROBLEMS = 2
"""A chunk has this many, so that a server that is down can be told from a prompt it refuses."""

_DECIDING = {
    *ModelSpec.model_fields.keys() - {"eval_max_completion_length"},
    *RewardOptions.model_fields,
    *EpisodeOptions.model_fields,
    *options_with(Trait.TASK),
} - {*options_with(Trait.RESUMABLE)} | {"judge_url", "auxiliary_url", "mcp_server"}
"""The options that decide the rows. A URL may be all that names a judge."""


@dataclass
class Evaluator:
    """One model, and how it is asked and graded."""

    config: Config
    url: str | None
    samples: int
    grader: Grader
    display: Display

    @cached_property
    def client(self) -> InferenceClient:
        self.display.phase("Loading the model")
        config = self.config
        return open_client(config, self.url, config) if self.url else load_collector(config)

    def cache(self, folder: Path | None, kind: str, problems: Sequence[Problem]) -> ResultCache:
        recipe = as_recipe(self.config)
        settings = {name: recipe[name] for name in sorted(_DECIDING)}
        settings["rubric"] = from_option(self.config.rubric)  # Its text, even if it is in a file.
        settings["reward_code"] = list(map(code_digest, self.config.rewards))
        settings["tool_code"] = with_code_changed(
            {name: getattr(self.config, name) for name in ("tools", "environment")}, code_digest
        )
        settings["agent_code"] = agent_digest(self.config)
        settings |= {
            "kind": kind,
            "samples": self.samples,
            "url": self.url,
            "weights": _weights(self.config),
            "data": _digest(problems),
            "budget": self.config.answer_budget,
        }
        return ResultCache(folder, settings)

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

    def sample_and_grade(
        self, problems: Sequence[Problem], stream: int, label: str
    ) -> GradedGroups:
        """Calls with the same `stream` draw the same random numbers."""
        config, score = self.config, self.grader.score
        params = GroupParams(
            config.answer_budget, self.samples, config.temperature, stream=(0, stream)
        )
        graded = attempts.sample_and_grade(
            self.client, score, problems, params, Context(), self.display, label
        )
        if self.url and len(graded.failures) == len(problems) > 1:
            raise UsageError(
                f"{graded.failures[0]} Mend that. With --output, the same command goes on from "
                "here."
            )
        return graded

    def attempt_rows(self, problems: Sequence[Problem], cache: ResultCache) -> list[Row]:
        """Return a row for each attempt, with its problem's columns so that it is data again."""

        def work(start: int, chunk: Sequence[Problem]) -> list[Row]:
            label = f"Evaluating {start + 1} to {start + len(chunk)} of {len(problems)}"
            graded, rows = self.sample_and_grade(chunk, start, label), []
            by_problem = zip(graded.groups, graded.scores, graded.rows(self.samples), strict=True)
            for index, (group, scores, tried) in enumerate(by_problem, start):
                columns = portable(problems[index].columns)
                shared = {"problem_index": index, "pass_rate": mean(s.correct for s in scores)}
                prompts = _episode_prompts(columns, problems[index], group)
                for_training = [
                    self.grader.training_columns(group, completion, score)
                    | ({BRANCH_TOOLS: completion.agent.tools} if completion.agent else {})
                    | _turns_with_images(group, completion)
                    for completion, score in zip(group.completions, scores, strict=True)
                ]
                pairs = zip_longest(tried, for_training, fillvalue=Row())  # A failure has none.
                rows += [
                    with_results(columns, shared | row | prompts | more) for row, more in pairs
                ]
            return rows

        return self.in_chunks(cache, problems, self.samples, work)

    def judged_beside(
        self, problems: Sequence[Problem], rows: list[Row], rivals: list[Row]
    ) -> list[Row]:
        """Return the rows with the rewards that can only judge a reply beside its rival's."""
        grader = self.grader
        if not grader.side_by_side:
            return rows
        self.display.phase("Comparing the replies")
        scores = [
            Score(row["rewards"], grader.weights, failure=row["failure"] or rival["failure"])
            for row, rival in zip(rows, rivals, strict=True)
        ]
        sound = [index for index, score in enumerate(scores) if not score.failure]
        ours, theirs = ([_as_group(problems, side[i]) for i in sound] for side in (rows, rivals))
        judged = grader.compare(ours, [[scores[index]] for index in sound], theirs)
        for index, (score,) in zip(sound, judged, strict=True):
            scores[index] = score
        return [
            row | {"reward": score.reward, "rewards": score.rewards, "failure": score.failure}
            for row, score in zip(rows, scores, strict=True)
        ]


def with_results(columns: Row, results: Row) -> Row:
    """Return a problem's columns and then the results, whose names other commands rely on.

    A column that a result takes the place of stays, as original_NAME.
    """
    row = columns | results
    for name in (name for name in results if name in columns):
        if name == "example_type" and columns[name] == results[name]:  # It is the row's own task.
            continue
        kept_as = name
        while kept_as in row:
            kept_as = f"original_{kept_as}"
        row[kept_as] = columns[name]
    return row


def _episode_prompts(columns: Row, given: Problem, group: Group) -> Row:
    """Return what the model was asked, and a row's prompt if the episode's `messages` hide it."""
    if not (group.completions and group.completions[0].transcript):
        return {}
    is_hidden = find_filled(columns, PROMPT_COLUMNS)[0] == "messages" and "messages" in columns
    kept = {"prompt": columns["messages"]} if is_hidden else {}
    observed = group.problem
    if not (
        observed.images or any(c.transcript and c.transcript.images for c in group.completions)
    ):
        return kept | {OBSERVED_PROMPT: observed.prompt}
    shown = "".join(turn["content"] for turn in given.messages)
    question = words_of(given.asked or given.messages[-1]["content"])
    return kept | {
        OBSERVED_PROMPT: stored_messages(observed.messages, observed.images),
        OWN_PROMPT: "".join(IMAGE_TAG.findall(shown)) + question,
    }


def _turns_with_images(group: Group, completion: Completion) -> Row:
    """Return an episode's `messages` with the images in them, so that they can be learned from."""
    episode = completion.transcript
    if not (episode and (images := (*group.problem.images, *episode.images))):
        return {}
    return {"messages": stored_messages(episode_columns(completion)["messages"], images)}


def _as_group(problems: Sequence[Problem], row: Row) -> Group:
    completion = Completion.from_text(row["completion"], row["finish_reason"])
    return Group(problems[row["problem_index"]], (), (completion,), row["prefill"])


def _digest(problems: Sequence[Problem]) -> str:
    return hashlib.sha256("\n".join(map(whole_row, problems)).encode()).hexdigest()


def _weights(options: ModelOptions) -> list[tuple[int, int]]:
    """Return a local model's files' sizes and times, which show if it was trained further."""
    folders = [Path(name) for name in (options.model, options.adapter) if isinstance(name, str)]
    files = [file.stat() for folder in folders for file in sorted(folder.glob("*.safetensors"))]
    return [(file.st_size, file.st_mtime_ns) for file in files]
