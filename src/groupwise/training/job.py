"""Everything that a run needs, loaded and checked before anything is written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from groupwise.agent.collector import AgentCollector
from groupwise.config import Config
from groupwise.data.curriculum import Curriculum
from groupwise.data.order import fixed_subset
from groupwise.data.run_data import RunData
from groupwise.distributed.group import WorkerGroup
from groupwise.errors import UsageError
from groupwise.rewards.golds import are_short
from groupwise.rewards.metric import Metric
from groupwise.rewards.protocol import Context
from groupwise.rollout.rendering import Prompt
from groupwise.rollout.unseen import SAMPLED, check_unseen
from groupwise.runs.display import Display
from groupwise.runs.forecast import Savings
from groupwise.training import preflight
from groupwise.training.costs import Costs
from groupwise.training.defaults import Choice, Evidence, choose, needs_trial
from groupwise.training.golds import gold_lengths, share_matching_golds
from groupwise.training.grpo import GrpoStage
from groupwise.training.held_out import HeldOutSet
from groupwise.training.parts import Parts, build_parts
from groupwise.training.separation import Separation, separate
from groupwise.training.stage import Stage
from groupwise.training.state import TrainState
from groupwise.training.trial import take_trial
from groupwise.training.warm_up import WarmUpStage
from groupwise.types import Problem


@dataclass(frozen=True)
class Job:
    config: Config
    """With its choices made, and any `epochs` turned into `steps`."""
    choices: Sequence[Choice]
    costs: Costs | None
    """What the run's parts should take, if a first sample has been timed."""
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

    @property
    def savings(self) -> Savings:
        """The time that images save the run by having been encoded already."""
        if not self.costs:
            return Savings()
        held_out = sum(len(held_out.problems) for held_out in self.held_out)
        return self.costs.savings(len(self.problems), held_out, self.warm_up_steps)

    @property
    def expects_cut_offs(self) -> bool:
        """Whether a completion length was chosen in the knowledge of what it would cut off."""
        is_chosen = any(choice.option == "max_completion_length" for choice in self.choices)
        if not (self.costs and is_chosen) or self.warm_up:
            return False
        return self.config.max_completion_length <= self.costs.trial.limit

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
    matchable = scorable
    if config.steps and config.teacher is None and not separation.is_as_given:
        matchable = preflight.matchable(scorable, grader)
    census = preflight.Census(matchable, parts.collector, progress)
    problems, prompts, cramped = parts.collector.survey(
        matchable, census.sizes, config.max_completion_length, display.phase("Tokenising", "rows")
    )
    if config.max_image_size and (reason := parts.backend.info.refuses_images):
        raise UsageError(f"max_image_size would do nothing, since {reason} Or leave it unset.")
    if len(problems) < len(matchable):
        census = preflight.Census(problems, parts.collector, progress)
    if config.epochs:
        batches = math.ceil(config.epochs * len(problems) / config.groups_per_step)
        config = config.replace(steps=batches * config.updates_per_batch)
    checked = list(islice(problems, preflight.CHECKED_GOLDS))
    grader.check_format(checked)
    check_unseen(problems, config, parts.renderer.render)

    shown = _demonstrations(parts, data, scorable) if config.has_warm_up else problems
    evidence = _evidence(parts, problems, shown, separation, config, display)
    ranks, kept = workers.place.size if workers else 1, parts.backend.info.image_tokens_kept
    evidence = replace(evidence, ranks=ranks, image_tokens_kept=kept)
    surveyed_length = config.max_completion_length
    config, choices = choose(config, evidence)
    parts = parts.for_length(config)
    if cramped and config.max_completion_length != surveyed_length:
        length = config.max_completion_length
        cramped = sum(parts.collector.room(prompt, length) < length for prompt in prompts)

    held_out = [HeldOutSet(name, separation, parts, config) for name in data.held_out]
    evaluated = held_out[0].problems if held_out else []
    curriculum = Curriculum(problems, config, steps=config.steps, seed=config.seed)
    warm_up = None
    if config.has_warm_up:
        warm_up = WarmUpStage(
            parts,
            _demonstrations(parts, data, scorable) if shown is problems else shown,
            options=config,
            spec=config,
            tunes_all=config.tuning == "full",
            eval_every=0 if config.steps else config.eval_every,  # Before RL, only at its ends.
            progress=display.phase("Sampling replies to replay"),
        )
    first_step = warm_up.steps.stop if warm_up else 0
    grpo = GrpoStage(parts, curriculum, config, first_step, display) if config.steps else None

    if config.steps:
        preflight.warn_of_repeats(census.repeats, len(problems))
    grader.check_golds([*checked, *evaluated])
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
        choices=choices,
        costs=evidence.costs(config) if evidence.trial else None,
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


def _demonstrations(parts: Parts, data: RunData, scorable: Sequence[Problem]) -> Sequence[Problem]:
    shown = scorable
    if data.demonstrations is not None or len(scorable) < len(data.train):
        # A row that no reward can score may still show a good reply.
        shown = parts.grader.build_prompts(data.demonstrations or data.train, drop=True)
    if isinstance(parts.collector, AgentCollector):
        return preflight.shown_to_agent(shown, parts.collector.first_calls)
    return shown


def _evidence(
    parts: Parts,
    problems: Sequence[Problem],
    shown: Sequence[Problem],
    separation: Separation,
    config: Config,
    display: Display,
) -> Evidence:
    """Measure only what some choice will rest on. `shown` are the rows with good replies."""
    golds = trial = matching = None
    is_open = config.leaves_length or config.leaves("max_completion_length")
    if config.steps and is_open and not config.has_episodes:
        golds = gold_lengths(parts, problems, *[shown] * (shown is not problems))
    if needs_trial(config):
        trial = take_trial(parts, problems, config, round(2 * golds.mean) if golds else 0, display)
        if config.leaves_warm_up and separation.allows_warm_up:
            matching = share_matching_golds(parts, problems, trial, config)
    info, sizes = parts.backend.info, [len(rows) for rows in separation.data.held_out.values()]
    return Evidence(info.width, len(problems), sizes, golds, trial, matching, info.context_length)
