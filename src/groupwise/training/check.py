"""A dry run: one real step, shown and timed, of which nothing is kept."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from groupwise.backends.common.packing import shared_length
from groupwise.config import Config
from groupwise.data.run_data import read_run_data
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.launching import launch, split_for
from groupwise.distributed.ranks import on_all_ranks
from groupwise.runs.diagnoses import check_findings
from groupwise.runs.display import Display, duration
from groupwise.runs.forecast import learned_share
from groupwise.runs.paths import with_absolute_paths
from groupwise.runs.wording import FLAT, describe_reply, describe_rewards
from groupwise.system import launched
from groupwise.training.engine import Engine
from groupwise.training.grpo import GrpoBatch, GrpoStage
from groupwise.training.job import Job, prepare_job
from groupwise.training.metrics import Timer
from groupwise.training.plan import describe_plan
from groupwise.training.state import Experience, TrainState
from groupwise.training.warm_up import WarmUpStage
from groupwise.types import Advantage, Group

SHOWN_GROUPS = 2
SHOWN_COMPLETIONS = 3
TIMED_ANSWERS = 32
TIMED_TOKENS = 600


def dry_run(config: Config, words: Sequence[str] = ("...",)) -> None:
    """Run `groupwise check`. `words` are its arguments, for advice that repeats them."""
    config = with_absolute_paths(config)
    if split := split_for(config):
        launch("check", config, split)
    else:
        words = ["..."] if launched.folder() else words
        on_all_ranks(config, partial(_check_on_rank_0, config, words))


def _check_on_rank_0(config: Config, words: Sequence[str], workers: WorkerGroup | None) -> None:
    with Display() as display:
        data = read_run_data(config, display.phase("Reading the data", "rows"))
        # Sampling ahead would ask for a batch that nothing collects.
        job = prepare_job(config.replace(overlap_sampling=False), data, workers, display)
        display.facts(**describe_plan(job))
        start = TrainState()
        (first,), _ = job.curriculum.draw(start.cursor, 1)
        renderer = job.parts.renderer
        if config.agent is None:
            display.block("The first prompt, as the model reads it", renderer.render(first))
        else:
            called = renderer.tokenizer.decode(job.surveyed_prompts[0].ids)
            display.block("The agent's first call, as the model reads it", called)

        timer, whole_seconds, curve_seconds = Timer(), 0.0, 0.0
        for held_out in job.held_out:
            started = timer.total
            held_out.attempt(0, job.context(start), display, TIMED_ANSWERS)
            size = len(held_out.problems)
            each = (timer.total - started) / min(size, TIMED_ANSWERS)
            whole_seconds += each * size
            curve_seconds += each * min(size, held_out.curve_size or size)
        if job.warm_up:
            _try_warm_up(job, job.warm_up, display, timer)
        experience = _try_grpo(job, job.grpo, display, timer) if job.grpo else None

        display.say("")
        if experience:
            display.facts(Samples=_describe_samples(experience, job))
        display.facts(Time=_describe_time(job, timer, whole_seconds, curve_seconds))
        if experience and not job.warm_up:
            command = shlex.join(["groupwise", "train", *words, "sft_epochs=1"])
            metrics = {**experience.metrics, **job.task_metrics()}
            for finding in check_findings(metrics, command if job.could_warm_up else None):
                display.say(f"Warning: {finding}", "yellow")


def _try_warm_up(job: Job, stage: WarmUpStage, display: Display, timer: Timer) -> None:
    """Show a demonstration, and time a supervised step at a learning rate of zero."""
    engine, tokenizer = Engine(job.parts), job.parts.renderer.tokenizer
    with timer.phase("sft"):
        batch = stage.next_batch(engine.state, timer)
    for target in batch.targets[:1]:
        learned = tokenizer.decode(list(compress(target.ids, target.mask)))
        display.block("A demonstration's prompt", tokenizer.decode(target.prompt_ids))
        display.block("What the warm-up learns to write after it", learned)
    with timer.phase("sft"):
        engine.update(batch, 0.0, display.phase(stage.activity))


def _try_grpo(job: Job, stage: GrpoStage, display: Display, timer: Timer) -> Experience:
    """Show some of a batch's completions, and time the sampling and the update."""
    config, step = job.config, stage.steps.start
    engine = Engine(job.parts, TrainState(step))
    with timer.phase("batch"):
        batch = stage.next_batch(engine.state, timer)
    experience = batch.experience
    for number, group in enumerate(experience.groups[:SHOWN_GROUPS]):
        display.block(f"Problem {number + 1}", group.problem.messages[-1]["content"])
        for row in [row for row in batch.rows if row["group"] == number][:SHOWN_COMPLETIONS]:
            display.block(describe_rewards(row, job.metric.name), describe_reply(row))

    groups = experience.groups[: config.groups_per_step]
    expected = learned_share(experience.metrics["flat_groups"], config) * _tokens(groups)
    # An update's time goes by its tokens, so a few groups can stand for those that a step will have.
    counts = range(1, len(groups) + 1)
    groups = groups[
        : min(counts, key=lambda n: abs(_tokens(groups[:n]) - min(expected, TIMED_TOKENS)))
    ]
    ones: list[list[Advantage]] = [[1.0] * len(group.completions) for group in groups]
    dense = replace(experience, groups=groups, advantages=ones, dropped=[])
    with timer.phase("update"):
        batch = GrpoBatch(dense, step, config, config.max_completion_length)
        engine.update(batch, stage.learning_rate(step), display.phase(stage.activity))
    timer.seconds["update"] *= expected / max(1, _tokens(groups))
    return experience


def _tokens(groups: Sequence[Group]) -> int:
    """Count the tokens that learning from these groups computes: a shared prefix only once."""
    shared = shared_length([group.prompt_ids for group in groups])
    own = (len(g.prompt_ids) - shared + sum(len(c.ids) for c in g.completions) for g in groups)
    return shared + sum(own)


def _describe_samples(experience: Experience, job: Job) -> str:
    metrics, groups = experience.metrics, len(experience.groups)
    accuracy = metrics["accuracy"] if job.metric.name == "accuracy" else None
    right = "" if accuracy is None else f"{accuracy:.0%} right, "
    return (
        f"{right}{metrics['truncated']:.0%} cut off, {metrics['completion_length']:.0f} tokens on "
        f"average; {metrics['flat_groups']:.0%} of {groups} groups are flat ({FLAT})"
    ) + ", before the warm-up" * bool(job.warm_up)


def _describe_time(job: Job, timer: Timer, whole: float, curve: float) -> str:
    """`whole` and `curve` are the seconds for an evaluation at a stage's end, and within one."""
    config, sft_steps = job.config, job.warm_up_steps
    sampling, learning, imitating = (timer.seconds[name] for name in ("batch", "update", "sft"))
    during = ((config.steps or sft_steps) - 1) // config.eval_every if config.eval_every else 0
    ends = 2 + bool(config.steps and sft_steps)
    evaluating = ends * whole + during * curve
    batches = math.ceil(config.steps / config.updates_per_batch)
    total = batches * sampling + config.steps * learning + sft_steps * imitating
    parts = [f"{imitating:.1f}s for a supervised step"] * bool(sft_steps)
    if config.steps:
        parts += [f"{sampling:.1f}s to sample a batch", f"{learning:.1f}s to learn from one"]
    if evaluating:
        parts.append(f"{duration(evaluating)} for {ends + during} evaluations")
    in_all = duration(total + evaluating)
    return f"about {in_all}: {', '.join(parts)}"
