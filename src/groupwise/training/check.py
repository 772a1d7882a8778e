"""A dry run: one real step, shown and timed, of which nothing is kept."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress

from groupwise.config import Config
from groupwise.data.run_data import read_run_data
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.joining import on_all_ranks
from groupwise.distributed.launching import launch, split_for
from groupwise.rewards.metrics import sample_rows
from groupwise.runs.diagnoses import check_findings, leak
from groupwise.runs.display import Display, duration
from groupwise.runs.wording import describe_reply, describe_rewards
from groupwise.system import launched
from groupwise.training.metrics import BatchMetrics, Timer
from groupwise.training.preflight import Job
from groupwise.training.warm_up import WarmUp
from groupwise.types import Advantage

SHOWN_GROUPS = 2
SHOWN_COMPLETIONS = 3
TIMED_ANSWERS = 32


def dry_run(config: Config, words: Sequence[str] = ("...",)) -> None:
    """`words` are the command's own, for advice that repeats them."""
    if split := split_for(config):
        launch("check", config, split)
    else:
        on_all_ranks(config, partial(_lead, config, ["..."] if launched.folder() else words))


def _lead(config: Config, words: Sequence[str], workers: WorkerGroup | None) -> None:
    with Display() as display:
        data = read_run_data(config, display.phase("Reading the data", "rows"))
        # Sampling ahead would ask for a batch that nothing collects.
        job = Job(config.replace(overlap_sampling=False), data, workers, display)
        engine, curriculum = job.engine, job.curriculum
        display.facts(**job.facts)
        (first,), _ = curriculum.draw(engine.state.cursor, 1)
        display.block("The first prompt, as the model reads it", engine.renderer.render(first))

        timer, evaluating = Timer(), 0.0
        for each in job.held_out:
            started = timer.total
            each.evaluate(engine.context(curriculum), display, TIMED_ANSWERS)
            evaluating += (timer.total - started) * max(1, len(each.problems) / TIMED_ANSWERS)
        if job.warm_up:
            _try_warm_up(job, job.warm_up, display, timer)
        found = _try_step(job, display, timer) if job.config.steps else None

        display.say("")
        if found:
            display.facts(Samples=_describe_samples(*found, job.metric.name, job.config))
        display.facts(Time=_describe_time(job.config, engine.sft_steps, timer, evaluating))
        command = shlex.join(["groupwise", "train", *words, "sft_epochs=1"])
        findings = leak(job.leaked, len(job.evaluated))
        if found and not job.warm_up:
            aimed = {**found[0], **job.aim}
            findings = chain(
                findings, check_findings(aimed, command if job.could_warm_up else None)
            )
        for finding in findings:
            display.say(f"Warning: {finding}", "yellow")


def _try_warm_up(job: Job, warm_up: WarmUp, display: Display, timer: Timer) -> None:
    engine, tokenizer = job.engine, job.engine.renderer.tokenizer
    for target in warm_up.targets(0)[:1]:
        learned = tokenizer.decode(list(compress(target.ids, target.mask)))
        display.block("A demonstration's prompt", tokenizer.decode(target.prompt_ids))
        display.block("What the warm-up learns to write after it", learned)
    with timer.phase("sft"):
        engine.imitate(warm_up.samples(0), 0.0, display.phase("Warming up"))
    engine.state = replace(engine.state, step=warm_up.steps)


def _try_step(job: Job, display: Display, timer: Timer) -> tuple[BatchMetrics, int]:
    """Also returns how many groups it sampled."""
    config, engine = job.config, job.engine
    with timer.phase("batch"):
        rollouts = engine.collect(job.curriculum, display, timer)
        batch = engine.build_batch(rollouts, timer)
    rows = sample_rows(1, batch.groups, rollouts.scores)
    for number, group in enumerate(batch.groups[:SHOWN_GROUPS]):
        display.block(f"Problem {number + 1}", group.problem.messages[-1]["content"])
        for row in [row for row in rows if row["group"] == number][:SHOWN_COMPLETIONS]:
            display.block(describe_rewards(row, job.metric.name), describe_reply(row))

    # As if no group were flat: those are skipped, but may not stay flat.
    groups = batch.groups[: config.groups_per_step]
    ones: list[list[Advantage]] = [[1.0] * len(group.completions) for group in groups]
    full = replace(batch, groups=groups, advantages=ones, dropped=[])
    with timer.phase("update"):
        engine.update(full, display.phase("Learning"))
    return batch.metrics, len(batch.groups)


def _describe_samples(metrics: BatchMetrics, groups: int, metric: str, config: Config) -> str:
    accuracy = metrics["accuracy"] if metric == "accuracy" else None
    right = "" if accuracy is None else f"{accuracy:.0%} right, "
    return (
        f"{right}{metrics['truncated']:.0%} cut off, {metrics['completion_length']:.0f} tokens on "
        f"average; {metrics['flat_groups']:.0%} of {groups} groups are flat"
    ) + ", before the warm-up" * config.has_warm_up


def _describe_time(config: Config, sft_steps: int, timer: Timer, evaluating: float) -> str:
    sampling, learning, imitating = (timer.seconds[name] for name in ("batch", "update", "sft"))
    during = ((config.steps or sft_steps) - 1) // config.eval_every if config.eval_every else 0
    evaluations = 2 + during + bool(config.steps and sft_steps)
    batches = math.ceil(config.steps / config.updates_per_batch)
    total = batches * sampling + config.steps * learning + sft_steps * imitating
    parts = [f"{imitating:.1f}s for a supervised step"] * bool(sft_steps)
    if config.steps:
        parts += [f"{sampling:.1f}s to sample a batch", f"{learning:.1f}s to learn from one"]
    if evaluating:
        parts.append(f"{duration(evaluating)} for each of {evaluations} evaluations")
    whole = duration(total + evaluations * evaluating)
    return f"about {whole}: {', '.join(parts)}. Flat groups and shorter answers take less"
