"""The two halves of a GRPO step, for a loop of your own."""

import os
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

from groupwise.algorithm.schedule import learning_rate
from groupwise.config import (
    DRAWN_BY_ENVIRONMENT,
    Config,
    CurriculumOptions,
    DataOptions,
    EvalOptions,
    RunOptions,
)
from groupwise.data.problems import ProblemReader
from groupwise.errors import UsageError
from groupwise.rewards.protocol import Context
from groupwise.rewards.scores import Score, Scores
from groupwise.rewards.values import check_values
from groupwise.runs.paths import with_absolute_paths
from groupwise.training import stopping
from groupwise.training.engine import Engine
from groupwise.training.grpo import GrpoBatch
from groupwise.training.metrics import Timer
from groupwise.training.parts import build_parts
from groupwise.training.rollouts import Rollouts
from groupwise.types import Completion, Group, Progress, TokenIds, no_progress

_PER_TOKEN = ("logprobs", "loss_mask", "sampler_logprobs")
_OF_THE_LOOP = {
    *("epochs", "dynamic_sampling_rounds", "overlap_sampling"),
    *(n for s in (DataOptions, RunOptions, CurriculumOptions, EvalOptions) for n in s.model_fields),
} - {"columns", "group_size", "metric"}
"""The options that only `train` reads."""


class Trainer:
    """Loads `config.model`, ready to tune. Alternate `generate` and `update` to train it.

    A model that is passed already loaded is trained in place.
    """

    def __init__(self, config: Config) -> None:
        if config.has_warm_up:
            raise UsageError(
                "Only `train` runs a warm-up. Run one, and give its result as adapter."
            )
        _refuse_options_of_the_loop(config)
        config = with_absolute_paths(config)
        self.config: Config = config
        """The options, with their paths made absolute."""
        self._parts = parts = build_parts(config)
        self._engine, self._reader = Engine(parts), ProblemReader(config)
        self._first_logprobs: dict[tuple[TokenIds, Completion], tuple[float, ...]] = {}
        """log π_old of the last update's completions, which may come back in any order."""

    @property
    def step(self) -> int:
        """The number of updates made."""
        return self._engine.state.step

    def generate(self, prompts: Sequence[Any], *, progress: Progress = no_progress) -> list[Group]:
        """Sample `group_size` completions for each prompt: text, a list of messages, or a row."""
        if isinstance(prompts, str | dict):
            raise UsageError("generate takes a list of prompts. Put this one in a list.")
        problems = self._reader.problems((f"Prompt {i}", p) for i, p in enumerate(prompts, 1))
        prompted = self._parts.grader.build_prompts(problems)
        return self._parts.group_sampler.start(prompted, self.step)(progress)

    def update(
        self,
        groups: Sequence[Group],
        rewards: Sequence[Sequence[Any]] | None = None,
        *,
        progress: Progress = no_progress,
    ) -> dict[str, Any]:
        """Make one optimiser step, and return its metrics.

        `rewards` has a list for each group, with an entry for each completion: a number, a list of
        (end, score) pairs for its steps, or None to abstain. Left out, it comes from the
        config's rewards.
        """
        if not groups or any(len(group.completions) < 2 for group in groups):
            raise UsageError("update needs at least one group, each of two or more completions.")
        _check_completions(groups)
        config, step = self.config, self.step
        if step >= config.steps and config.schedule != "constant":
            raise UsageError(
                f"The {config.schedule} schedule is at zero after its {config.steps} steps, "
                "so this update would learn nothing. Give the Trainer as many steps as you make."
            )
        if config.max_kl and stopping.is_runaway(self._engine.state, config):
            raise UsageError(
                f"The KL to the reference has been above max_kl ({config.max_kl:g}) for the last "
                "updates. Lower learning_rate, or raise beta or max_kl."
            )
        context = Context(step, config.steps)
        scores = self._score(groups, context) if rewards is None else _as_scores(groups, rewards)
        keys = {
            (number, index): (group.prompt_ids, completion)
            for number, group in enumerate(groups)
            for index, completion in enumerate(group.completions)
        }
        known = self._first_logprobs
        first_logprobs = {index: known[key] for index, key in keys.items() if key in known}

        rollouts = Rollouts(groups, scores, context)
        experience = self._parts.estimator.estimate(rollouts, step, Timer(), first_logprobs)
        batch = GrpoBatch(
            experience, step, config, config.max_completion_length, is_reused_next=True
        )
        metrics = self._engine.update(batch, learning_rate(step, config), progress)

        learned = self._engine.state.experience
        assert learned  # The batch was told to keep it.
        self._first_logprobs = {keys[at]: values for at, values in learned.first_logprobs.items()}
        return {name: value for name, value in metrics.items() if not isinstance(value, dict)}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the adapter in PEFT's format, or a fully tuned model, with the tokenizer."""
        self._engine.save(Path(folder))

    def _score(self, groups: Sequence[Group], context: Context) -> Scores:
        scores = self._parts.score(groups, context)
        is_taught = self.config.teacher is not None
        if not is_taught and all(score.reward is None for group in scores for score in group):
            raise UsageError("No reward judged these prompts. Give them answers, or pass rewards.")
        return scores


def _refuse_options_of_the_loop(config: Config) -> None:
    # Rows may be of a type that cannot be compared with a default. An environment implies `data`.
    rows = {"data": config.data, "eval_data": config.eval_data}
    unused = [
        name
        for name, given in rows.items()
        if given is not None and not (isinstance(given, str) and given == DRAWN_BY_ENVIRONMENT)
    ]
    unused += config.differing(*sorted(_OF_THE_LOOP - rows.keys()))
    if not (config.is_spmd or config.splits_devices):  # JAX needs no ranks for these.
        unused += config.differing("sharding", "trainer_devices_fraction")
    if unused:
        raise UsageError(
            f"Only `train` uses {', '.join(unused)}: with a Trainer, your loop draws the prompts, "
            "evaluates and saves. Leave that out"
            + ", and give the schedule's length as steps" * ("epochs" in unused)
            + "."
        )


def _check_completions(groups: Sequence[Group]) -> None:
    """Refuse ill-formed completions: a user may build them, and a short tuple would go unseen."""
    for number, group in enumerate(groups, 1):
        # An episode whose environment failed at once has a transcript, and no ids.
        if not (group.prompt_ids and all(c.ids or c.transcript for c in group.completions)):
            raise UsageError(
                f"In group {number}, the prompt or a completion has no ids. Give some."
            )
        for completion, name in product(group.completions, _PER_TOKEN):
            tokens = len(completion.ids)
            if (values := getattr(completion, name)) is not None and len(values) != tokens:
                raise UsageError(
                    f"A completion in group {number} has {tokens} ids, but {len(values)} "
                    f"in {name}. Give one for each id."
                )


def _as_scores(groups: Sequence[Group], rewards: Sequence[Sequence[Any]]) -> Scores:
    if len(rewards) != len(groups):
        raise UsageError(
            f"rewards has {len(rewards)} entries for {len(groups)} groups. Give a list per group."
        )
    scores = []
    for number, (group, values) in enumerate(zip(groups, rewards, strict=True), 1):
        texts = [completion.text for completion in group.completions]
        checked = check_values(values, texts, f"For group {number}, rewards has")
        scores.append([Score({"given": value}, {"given": 1.0}) for value in checked])
    return scores
