"""A dry run: one real step, shown and timed, of which nothing is kept."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

from groupwise.config import Config
from groupwise.data.problems import training_problems
from groupwise.distributed.launching import launch, split_for
from groupwise.distributed.leader import Leader
from groupwise.eval.evaluate import answer_budget, evaluate
from groupwise.rewards.custom import Context
from groupwise.rewards.metrics import sample_rows, score_metrics
from groupwise.runs.diagnoses import check_findings
from groupwise.runs.display import Display, duration
from groupwise.runs.summary import describe_rewards
from groupwise.training.joining import on_all_ranks
from groupwise.training.preflight import Job
from groupwise.types import Advantage, Batch

SHOWN_GROUPS = 2
SHOWN_COMPLETIONS = 3
TIMED_ANSWERS = 32


def dry_run(config: Config) -> None:
    if split := split_for(config):
        launch("check", config, split)
    else:
        on_all_ranks(config, partial(_lead, config))


def _lead(config: Config, workers: Leader | None) -> None:
    with Display() as display:
        problems, held_out = training_problems(config)
        display.phase("Loading the model")
        job = Job(config, problems, held_out, workers)
        config, stepper = job.config, job.stepper
        display.facts(**job.facts)
        first = job.curriculum.draw(config.groups_per_step)
        display.block(
            "The first prompt, as the model reads it", stepper.collector.renderer.render(first[0])
        )
        evaluating = _time_evaluation(job, display)

        started, context = time.perf_counter(), Context(0, config.steps)
        groups = stepper.start(first)(display.phase("Sampling"))
        scores = stepper.rubric.score(groups, context)
        batch = stepper.weigh(groups, scores)
        sampling = time.perf_counter() - started
        rows = sample_rows(1, groups, scores)
        for number in range(min(SHOWN_GROUPS, len(groups))):
            display.block(f"Problem {number + 1}", first[number].messages[-1]["content"])
            for row in [row for row in rows if row["group"] == number][:SHOWN_COMPLETIONS]:
                display.block(describe_rewards(row), row["prefill"] + row["completion"])

        figures = batch.figures | score_metrics(groups, scores, context)
        learning = _time_learning(job, batch, display)
        display.say("")
        display.facts(
            Samples=_describe_samples(figures, len(groups)),
            Time=_describe_time(config, sampling, learning, evaluating),
        )
        for finding in check_findings(figures, job.leaked, len(job.held_out)):
            display.say(f"Warning: {finding}", "yellow")


def _time_evaluation(job: Job, display: Display) -> float:
    """Seconds for all the held-out problems, from the first few."""
    if not (some := job.held_out[:TIMED_ANSWERS]):
        return 0.0
    started, stepper = time.perf_counter(), job.stepper
    progress = display.phase("Evaluating")
    evaluate(stepper.collector, stepper.rubric, some, answer_budget(job.config), progress=progress)
    return (time.perf_counter() - started) * len(job.held_out) / len(some)


def _time_learning(job: Job, batch: Batch, display: Display) -> float:
    """As if no group were flat: those are skipped, but may not stay flat."""
    advantages: list[list[Advantage]] = [[1.0] * len(group.completions) for group in batch.groups]
    started = time.perf_counter()
    job.stepper.learn(replace(batch, advantages=advantages, dropped=[]), display.phase("Learning"))
    return time.perf_counter() - started


def _describe_samples(figures: dict[str, Any], groups: int) -> str:
    right = "" if figures["accuracy"] is None else f"{figures['accuracy']:.0%} right, "
    return (
        f"{right}{figures['truncated']:.0%} cut off, {figures['completion_length']:.0f} tokens on "
        f"average; {figures['flat_groups']:.0%} of {groups} groups are flat"
    )


def _describe_time(config: Config, sampling: float, learning: float, evaluating: float) -> str:
    during = (config.steps - 1) // config.eval_every if config.eval_every else 0
    batches = math.ceil(config.steps / config.updates_per_batch)
    total = batches * sampling + config.steps * learning + (2 + during) * evaluating
    parts = [f"{sampling:.1f}s to sample a batch", f"{learning:.1f}s to learn from one"]
    if evaluating:
        parts.append(f"{duration(evaluating)} for each of {2 + during} evaluations")
    return (
        f"about {duration(total)}: {', '.join(parts)}. Flat groups and shorter answers take less"
        + ("; dynamic sampling takes more" if config.dynamic_sampling else "")
    )
