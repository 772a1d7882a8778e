"""A dry run: one real step, shown and timed, of which nothing is kept."""

import math
from dataclasses import replace
from functools import partial

from groupwise.config import Config
from groupwise.data.splits import held_out_sets, training_problems
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.joining import on_all_ranks
from groupwise.distributed.launching import launch, split_for
from groupwise.rewards.metrics import sample_rows
from groupwise.runs.diagnoses import check_findings
from groupwise.runs.display import Display, duration
from groupwise.runs.wording import describe_rewards
from groupwise.training.metrics import BatchMetrics, Timer
from groupwise.training.preflight import Job
from groupwise.types import Advantage

SHOWN_GROUPS = 2
SHOWN_COMPLETIONS = 3
TIMED_ANSWERS = 32


def dry_run(config: Config) -> None:
    if split := split_for(config):
        launch("check", config, split)
    else:
        on_all_ranks(config, partial(_lead, config))


def _lead(config: Config, workers: WorkerGroup | None) -> None:
    with Display() as display:
        problems, held_out = training_problems(config, display.phase("Reading the data", "rows"))
        sets = held_out_sets(config, held_out)
        # Sampling ahead would ask for a batch that nothing collects.
        job = Job(config.replace(overlap_sampling=False), problems, sets, workers, display)
        config, engine, curriculum = job.config, job.engine, job.curriculum
        display.facts(**job.facts)
        (first,), _ = curriculum.draw(engine.state.cursor, 1)
        display.block("The first prompt, as the model reads it", engine.renderer.render(first))

        timer, evaluating = Timer(), 0.0
        for each in job.held_out:
            started = timer.total
            each.evaluate(engine.context(curriculum), display, TIMED_ANSWERS)
            evaluating += (timer.total - started) * max(1, len(each.problems) / TIMED_ANSWERS)
        with timer.phase("batch"):
            rollouts = engine.collect(curriculum, display, timer)
            batch = engine.build_batch(rollouts, timer)
        rows = sample_rows(1, batch.groups, rollouts.scores)
        for number, group in enumerate(batch.groups[:SHOWN_GROUPS]):
            display.block(f"Problem {number + 1}", group.problem.messages[-1]["content"])
            for row in [row for row in rows if row["group"] == number][:SHOWN_COMPLETIONS]:
                display.block(
                    describe_rewards(row, job.metric.name), row["prefill"] + row["completion"]
                )

        # As if no group were flat: those are skipped, but may not stay flat.
        groups = batch.groups[: config.groups_per_step]
        ones: list[list[Advantage]] = [[1.0] * len(group.completions) for group in groups]
        full = replace(batch, groups=groups, advantages=ones, dropped=[])
        with timer.phase("update"):
            engine.update(full, display.phase("Learning"))

        seconds = timer.seconds
        display.say("")
        display.facts(
            Samples=_describe_samples(batch.metrics, job.metric.name, len(batch.groups)),
            Time=_describe_time(config, seconds["batch"], seconds["update"], evaluating),
        )
        for finding in check_findings({**batch.metrics, **job.aim}, job.leaked, len(job.evaluated)):
            display.say(f"Warning: {finding}", "yellow")


def _describe_samples(metrics: BatchMetrics, metric: str, groups: int) -> str:
    accuracy = metrics["accuracy"] if metric == "accuracy" else None
    right = "" if accuracy is None else f"{accuracy:.0%} right, "
    return (
        f"{right}{metrics['truncated']:.0%} cut off, {metrics['completion_length']:.0f} tokens on "
        f"average; {metrics['flat_groups']:.0%} of {groups} groups are flat"
    )


def _describe_time(config: Config, sampling: float, learning: float, evaluating: float) -> str:
    during = (config.steps - 1) // config.eval_every if config.eval_every else 0
    batches = math.ceil(config.steps / config.updates_per_batch)
    total = batches * sampling + config.steps * learning + (2 + during) * evaluating
    parts = [f"{sampling:.1f}s to sample a batch", f"{learning:.1f}s to learn from one"]
    if evaluating:
        parts.append(f"{duration(evaluating)} for each of {2 + during} evaluations")
    return f"about {duration(total)}: {', '.join(parts)}. Flat groups and shorter answers take less"
