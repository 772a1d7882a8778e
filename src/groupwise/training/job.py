"""Everything that a run needs, loaded and checked before anything is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from groupwise.agent.collector import AgentCollector
from groupwise.config import Config
from groupwise.data.curriculum import Curriculum
from groupwise.data.order import fixed_subset
from groupwise.data.run_data import RunData
from groupwise.distributed.group import WorkerGroup
from groupwise.rewards.golds import are_short
from groupwise.rewards.metric import Metric
from groupwise.rewards.protocol import Context
from groupwise.rollout.rendering import Prompt
from groupwise.rollout.unseen import SAMPLED, check_unseen
from groupwise.runs.display import Display
from groupwise.training import preflight
from groupwise.training.grpo import GrpoStage
from groupwise.training.held_out import HeldOutSet
from groupwise.training.parts import Parts, build_parts
from groupwise.training.separation import Separation, separate
from groupwise.training.stage import Stage
from groupwise.training.state import TrainState
from groupwise.training.warm_up import WarmUpStage
from groupwise.types import Problem


@dataclass(frozen=True)
class Job:
    config: Config
    """With any `epochs` turned into `steps`."""
    parts: Parts
    problems: Sequence[Problem]
    """The training problems that the model can take and some reward can score."""
    surveyed_prompts: Sequence[Prompt]
    """Some of those as tokens, the longest included, from which memory is planned."""
    curriculum: Curriculum
    warm_up: WarmUpStage | None
    grpo: GrpoStage | None
    held_out: Sequence[HeldOutSet]
    """The verdict is about the first."""
    separation: Separation
    could_warm_up: bool
    """Whether there is no warm-up, though the rows would allow one."""
    short_answers: bool
    """Whether the golds are a few words, which need no reasoning."""

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (self.warm_up, self.grpo) if stage]

    @property
    def last_step(self) -> int:
        return self.stages[-1].steps.stop

    @property
    def warm_up_steps(self) -> int:
        return len(self.warm_up.steps) if self.warm_up else 0

    @property
    def held_out_by_log_name(self) -> dict[str | None, HeldOutSet]:
        """The first set has no name in the logs, since the verdict is about it."""
        return {s.name if index else None: s for index, s in enumerate(self.held_out)}

    @property
    def metric(self) -> Metric:
        return (self.held_out[0] if self.held_out else self.parts.grader).metric

    def task_metrics(self) -> dict[str, Any]:
        """The fields of a step's metrics that tell the diagnoses what kind of task this is."""
        return {"metric": self.metric.name, "short_answers": self.short_answers}

    def context(self, state: TrainState) -> Context:
        """What a reward may know of the run as it stands."""
        return state.context(self.last_step, self.curriculum.size)


def prepare_job(
    config: Config, data: RunData, workers: WorkerGroup | None, display: Display
) -> Job:
    """Load the model, fit the data to it, lay out the stages, and warn of what looks wrong."""
    separation = separate(config, data, display.phase("Looking for overlap", "rows"))
    data = separation.data
    preflight.refuse_early(config, has_held_out=bool(data.held_out))
    display.phase("Loading the model")
    parts = build_parts(config, workers)
    grader = parts.grader

    progress = display.phase("Checking the data", "rows")
    scorable = grader.build_prompts(grader.trainable(data.train), drop=True)
    held_out = [HeldOutSet(name, separation, parts, config) for name in data.held_out]
    evaluated = held_out[0].problems if held_out else []
    matchable = scorable
    if config.steps and config.teacher is None and not separation.is_as_given:
        matchable = preflight.matchable(scorable, grader)
    census = preflight.Census(matchable, progress)
    problems, prompts, cramped = parts.collector.survey(
        matchable, census.sizes, config.max_completion_length, display.phase("Tokenising", "rows")
    )
    if len(problems) < len(matchable):
        census = preflight.Census(problems, progress)
    if config.epochs:
        batches = math.ceil(config.epochs * len(problems) / config.groups_per_step)
        config = config.replace(steps=batches * config.updates_per_batch)
    curriculum = Curriculum(problems, config, steps=config.steps, seed=config.seed)

    warm_up = None
    if config.has_warm_up:
        shown = scorable
        if data.demonstrations is not None or len(scorable) < len(data.train):
            # A row that no reward can score may still show a good reply.
            shown = grader.build_prompts(data.demonstrations or data.train, drop=True)
        if isinstance(parts.collector, AgentCollector):
            shown = preflight.shown_to_agent(shown, parts.collector.first_calls)
        warm_up = WarmUpStage(
            parts,
            shown,
            options=config,
            spec=config,
            tunes_all=config.tuning == "full",
            eval_every=0 if config.steps else config.eval_every,  # Before RL, only at its ends.
        )
    first_step = warm_up.steps.stop if warm_up else 0
    grpo = GrpoStage(parts, curriculum, config, first_step, display) if config.steps else None

    if config.steps:
        preflight.warn_of_repeats(census.repeats, len(problems))
    checked = list(islice(problems, preflight.CHECKED_GOLDS))
    grader.check_golds([*checked, *evaluated])
    check_unseen(problems, config, parts.renderer.render)
    if warm_up and data.demonstrations is not None:
        check_unseen(warm_up.problems, config)
    for held_out_set in held_out:
        held_out_set.grader.check_format(held_out_set.problems)
        check_unseen(held_out_set.problems, held_out_set.config)
    golds = [problem.answer for problem in checked if problem.answer is not None]
    too_long = preflight.overlong_golds(golds, parts.renderer, config.max_completion_length)
    if (held_out[0] if held_out else grader).metric.name == "accuracy":
        preflight.warn_of_overlong_golds(too_long, len(golds))
    preflight.warn_of_cramped_prompts(cramped, parts.backend.info.context_length)
    preflight.warn_of_idle_options(config, config.steps or first_step)

    return Job(
        config=config,
        parts=parts,
        problems=problems,
        surveyed_prompts=prompts,
        curriculum=curriculum,
        warm_up=warm_up,
        grpo=grpo,
        held_out=held_out,
        separation=separation,
        could_warm_up=not (warm_up or config.agent)
        and any(map(grader.demonstrate, fixed_subset(problems, SAMPLED))),
        short_answers=not too_long
        and are_short(golds)
        and not preflight.asks_for_reasoning(prompts[0], config),
    )
