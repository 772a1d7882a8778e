"""A dry run: one real step, shown and timed, of which nothing is kept."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress

from groupwise.config import Config
from groupwise.data.run_data import read_run_data
from groupwise.distributed.group import WorkerGroup
from groupwise.distributed.launching import launch, split_for
from groupwise.distributed.ranks import on_all_ranks
from groupwise.rewards.metrics import sample_rows
from groupwise.rollout.supervision import Target
from groupwise.runs.diagnoses import check_findings
from groupwise.runs.display import Display, duration
from groupwise.runs.forecast import learned_share
from groupwise.runs.logs import Record, image_lines, with_numbered_images
from groupwise.runs.paths import with_absolute_paths
from groupwise.runs.wording import FLAT, describe_reply, describe_rewards
from groupwise.system import launched
from groupwise.training.engine import Engine
from groupwise.training.grpo import GrpoBatch, GrpoStage
from groupwise.training.job import Job, prepare_job
from groupwise.training.metrics import Timer
from groupwise.training.plan import describe_plan
from groupwise.training.state import Experience, TrainState
from groupwise.training.trial import Trial, computed_tokens
from groupwise.training.warm_up import WarmUpStage
from groupwise.types import Advantage, Group, ModelInput, Problem, TokenIds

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
        plan = describe_plan(job)
        display.facts(**{label: line for label, line in plan.items() if label != "Time"})
        renderer = job.parts.renderer
        if config.agent is None:
            first = renderer.render(_first_problem(job))
            display.block("The first prompt, as the model reads it", first)
        else:
            called = renderer.tokenizer.decode(job.surveyed_prompts[0].ids)
            display.block("The agent's first call, as the model reads it", called)

        if job.costs:
            experience: Experience | None = _show_trial(job, job.costs.trial, display)
            time = plan["Time"]
        else:
            experience, time = _try_first_steps(job, display)

        display.say("")
        if experience:
            display.facts(Samples=_describe_samples(experience, job))
        display.facts(Time=time)
        if experience and not job.warm_up:
            command = shlex.join(["groupwise", "train", *words, "sft_epochs=1"])
            metrics = {**experience.metrics, **job.task_metrics()}
            if any(choice.option == "max_completion_length" for choice in job.choices):
                metrics["truncated"] = 0  # The choice has already allowed for those.
            for finding in check_findings(metrics, command if job.could_warm_up else None):
                display.say(f"Warning: {finding}", "yellow")


def _first_problem(job: Job) -> Problem:
    (first,), _ = job.curriculum.draw(TrainState().cursor, 1)
    return first


def _show_trial(job: Job, trial: Trial, display: Display) -> Experience:
    """A job that has taken a first sample for its choices needs no other."""
    if job.warm_up:
        _show_demonstration(job, job.warm_up.targets(0)[0], display)
    rows = sample_rows(1, trial.groups, trial.scores, trial.experience.advantages)
    _show_groups(job, trial.groups, rows, display)
    return trial.experience


def _try_first_steps(job: Job, display: Display) -> tuple[Experience | None, str]:
    """Time an evaluation and each stage's first step. Return RL's batch, and the forecast."""
    timer, whole_seconds, curve_seconds = Timer(), 0.0, 0.0
    for held_out in job.held_out:
        started = timer.total
        held_out.attempt(0, job.context(TrainState()), display, TIMED_ANSWERS)
        size = len(held_out.problems)
        each = (timer.total - started) / min(size, TIMED_ANSWERS)
        whole_seconds += each * size
        curve_seconds += each * min(size, held_out.curve_size or size)
    if job.warm_up:
        _try_warm_up(job, job.warm_up, display, timer)
    experience = _try_grpo(job, job.grpo, display, timer) if job.grpo else None
    return experience, _describe_time(job, timer, whole_seconds, curve_seconds)


def _show_demonstration(job: Job, target: Target, display: Display) -> None:
    decode = job.parts.renderer.tokenizer.decode
    prompt = _with_tags(target.prompt, decode)
    if job.config.agent or prompt != job.parts.renderer.render(_first_problem(job)):
        display.block("A demonstration's prompt", prompt)
    learned = decode(list(compress(target.ids, target.mask)))
    display.block("What the warm-up learns to write after it", learned)


def _with_tags(prompt: ModelInput, decode: Callable[[TokenIds], str]) -> str:
    """Return a prompt's text, with each image's tag in place of its many placeholders."""
    text, done = "", 0
    for media in prompt.media:
        text, done = text + decode(prompt.ids[done : media.start]) + media.image.tag, media.end
    return text + decode(prompt.ids[done:])


def _show_groups(
    job: Job, groups: Sequence[Group], rows: Sequence[Record], display: Display
) -> None:
    for number, group in enumerate(groups[:SHOWN_GROUPS]):
        problem, own = group.problem, [row for row in rows if row["group"] == number]
        title = f"Problem {number + 1}" + f" ({problem.where})" * bool(problem.where)
        if problem.answer is not None and job.metric.name != "accuracy":  # Else each reply has it.
            title += f", whose gold is {problem.answer!r:.200}"
        asked = problem.messages[-1]["content"]
        if own:
            asked = with_numbered_images(asked, own[0]) + image_lines(own[0])
        display.block(title, asked)
        for row in own[:SHOWN_COMPLETIONS]:
            display.block(describe_rewards(row, job.metric.name), describe_reply(row))


def _try_warm_up(job: Job, stage: WarmUpStage, display: Display, timer: Timer) -> None:
    """Show a demonstration, and time a supervised step at a learning rate of zero."""
    engine = Engine(job.parts)
    with timer.phase("sft"):
        batch = stage.next_batch(engine.state, timer)
    for target in batch.targets[:1]:
        _show_demonstration(job, target, display)
    with timer.phase("sft"):
        engine.update(batch, 0.0, display.phase(stage.activity))


def _try_grpo(job: Job, stage: GrpoStage, display: Display, timer: Timer) -> Experience:
    """Show some of a batch's completions, and time the sampling and the update."""
    config, step = job.config, stage.steps.start
    engine = Engine(job.parts, TrainState(step))
    with timer.phase("batch"):
        batch = stage.next_batch(engine.state, timer)
    experience = batch.experience
    _show_groups(job, experience.groups, batch.rows, display)

    groups = experience.groups[: config.groups_per_step]
    expected = learned_share(experience.metrics["flat_groups"], config) * computed_tokens(groups)
    # An update's time goes by its tokens, so a few groups can stand for a whole step's.
    counts = range(1, len(groups) + 1)
    groups = groups[
        : min(counts, key=lambda n: abs(computed_tokens(groups[:n]) - min(expected, TIMED_TOKENS)))
    ]
    ones: list[list[Advantage]] = [[1.0] * len(group.completions) for group in groups]
    dense = replace(experience, groups=groups, advantages=ones, dropped=[])
    with timer.phase("update"):
        batch = GrpoBatch(dense, step, config, config.max_completion_length)
        engine.update(batch, stage.learning_rate(step), display.phase(stage.activity))
    timer.seconds["update"] *= expected / max(1, computed_tokens(groups))
    return experience


def _describe_samples(experience: Experience, job: Job) -> str:
    metrics, groups = experience.metrics, len(experience.groups)
    accuracy = metrics["accuracy"] if job.metric.name == "accuracy" else None
    right = "" if accuracy is None else f"{accuracy:.0%} right, "
    limit = f" at {job.costs.trial.limit} tokens" if job.costs else ""
    size = f" of {len(experience.groups[0].completions)}" if job.costs else ""
    return (
        f"{right}{metrics['truncated']:.0%} cut off{limit}, {metrics['completion_length']:.0f} "
        f"tokens on average; {metrics['flat_groups']:.0%} of {groups} groups{size} are flat "
        f"({FLAT})"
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
