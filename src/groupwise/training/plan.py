"""The lines that a run starts with: its model, data and steps, and how they will fit in memory."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from groupwise.agent.pool import Agent
from groupwise.backends.common.packing import shape_of, shape_of_groups, shared_length
from groupwise.config import DRAWN_BY_ENVIRONMENT
from groupwise.data.demonstrations import is_conversation
from groupwise.data.mistakes import SOLVED_PER_MISTAKE, names_mistakes
from groupwise.rewards.metric import by_reward
from groupwise.rollout.episodes.formats import PLAIN_TOOLS
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.rollout.rendering import Prompt
from groupwise.rollout.supervision import Supervision
from groupwise.runs.display import duration
from groupwise.runs.rounds import describe_start
from groupwise.runs.wording import describe_left_out
from groupwise.training import replay
from groupwise.training.job import Job
from groupwise.training.warm_up import SupervisedBatch
from groupwise.types import Shape, TokenKey

SURVEYED_DEMONSTRATIONS = 64
"""How many of the largest, by their characters, are tokenised to find the longest."""


def describe_plan(job: Job) -> dict[str, str]:
    """Return each line by its label. Raises `UsageError` if the steps cannot fit in memory."""
    config, info = job.config, job.parts.backend.info
    model = config.model if isinstance(config.model, str) else type(config.model).__name__
    lines = {
        "Model": f"{model}; {info.description}",
        "From": describe_start(config),
        "Trains": info.trains,
        "Data": _describe_data(job),
        "Images": _describe_images(job),
        "Overlap": _describe_overlap(job),
        "Metric": str(job.metric),
        "Reward": _describe_reward(job),
        "Agent": _describe_agent(job),
        "Tools": _describe_tools(job),
        "Warm-up": _describe_warm_up(job),
        "Teacher": str(getattr(config.teacher, "name_or_path", config.teacher) or ""),
        "Steps": _describe_steps(job),
        "Chosen": _describe_choices(job),
        "Memory": _describe_memory(job),
        "Time": _describe_time(job),
    }
    return {label: line for label, line in lines.items() if line}


def _describe_data(job: Job) -> str:
    is_drawn = job.config.data == DRAWN_BY_ENVIRONMENT
    subsets = [held_out for held_out in job.held_out if held_out.subset_of and not is_drawn]
    counts = [
        f"{len(held_out.prompts):,}"
        + (f" of {held_out.subset_of:,}" if held_out in subsets else "")
        + (f" ({held_out.name})" if held_out.name else "")
        for held_out in job.held_out
    ]
    trained = "the environment draws the" if is_drawn else f"{len(job.problems):,}"
    mix = f" (the mistakes, and up to {SOLVED_PER_MISTAKE} solved problems for each)"
    trained += " problems to train on" + mix * names_mistakes(job.config)
    line = f"{trained}, {' and '.join(counts) or 0} to evaluate on"
    if job.separation.is_share:
        line += ", held out of data"
    if why := job.separation.why_unjudged:
        line += f": {why}"
    return f"{line}; eval_size=null takes all" if subsets else line


def _describe_images(job: Job) -> str:
    if not (media := [media for prompt in job.surveyed_prompts for media in prompt.media]):
        return ""
    fewest, most = (pick(each.length for each in media) for pick in (min, max))
    line = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
    line += " tokens each; the vision encoder is frozen, and all passes share its output"
    side = max(max(each.image.width, each.image.height) for each in media)
    if enough := job.parts.renderer.images.size_that_saves(side):
        line += f". The model's processor enlarges these: max_image_size={enough} would be faster"
    return line


def _describe_overlap(job: Job) -> str:
    sentences = []
    if removed := job.separation.removed:
        sentences.append(f"Training rows left out: {removed:,} whose problem is held out.")
    for held_out in job.held_out:
        counts = Counter(held_out.dropped) + Counter(held_out.left_out.values())
        what = f"Rows of {held_out.name}" if held_out.name else "Held-out rows"
        sentences.append(describe_left_out(counts, what))
    return " ".join(filter(None, sentences))


def _describe_reward(job: Job) -> str:
    weights = job.parts.grader.weights
    if not job.grpo or job.metric.name == "reward" or sum(map(bool, weights.values())) < 2:
        return ""
    return f"{by_reward(weights).meaning}: training raises this sum, as reward_weights weighs it"


def _describe_agent(job: Job) -> str:
    if not isinstance(agent := job.parts.harness, Agent):
        return ""
    name = getattr(job.config.agent, "__name__", job.config.agent)
    return (
        f"{name}; up to {job.config.max_turns} replies in an episode; up to {agent.most_workers} "
        f"processes of about {agent.worker_memory() / 1e6:.0f} MB, beside the memory below"
    )


def _describe_tools(job: Job) -> str:
    if not isinstance(toolbox := job.parts.harness, Toolbox):
        return ""
    tools = [*toolbox.shared, *(tool for pool in toolbox.pools.values() for tool in pool.tools)]
    clauses = [
        ", ".join(dict.fromkeys(tool.name for tool in tools)) or "none",
        f"up to {job.config.max_turns} turns",
    ]
    if (job.parts.renderer.template or "").startswith(PLAIN_TOOLS):
        clauses.append("in Groupwise's plain format, since the model has none")
    if not job.parts.backend.info.caches_turns:
        clauses.append("each turn computes the earlier ones again")
    return "; ".join(clauses)


def _describe_warm_up(job: Job) -> str:
    if not job.warm_up:
        return ""
    steps, size, count = job.warm_up_steps, job.config.sft_batch_size, len(job.warm_up.problems)
    return (
        f"{steps} supervised steps, each {size} demonstrations of {count:,}: "
        f"{steps * size / count:.2f} epochs"
    ) + f"; each also replays {replay.per_step(job.config)} of the model's own replies" * bool(
        job.warm_up.own_replies
    )


def _describe_choices(job: Job) -> str:
    lines = (f"{choice.option}={choice.value}: {choice.reason}" for choice in job.choices)
    return f"\n{' ' * 8}".join(lines)


def _describe_time(job: Job) -> str:
    if not (costs := job.costs):
        return ""
    sizes = [len(held_out.problems) for held_out in job.held_out]
    later, evaluating = costs.later_evaluations(sizes)
    evaluating += sum(costs.evaluation(size, is_trained=False) for size in sizes)
    saved, first = job.savings.steps, job.warm_up_steps
    stages = {
        "the warm-up": first * costs.warm_up_step - sum(saved[:first]),
        "RL": job.config.steps * costs.rl_step - sum(saved[first:]),
        f"{1 + later} evaluations": evaluating,
    }
    parts = (f"{duration(seconds)} for {stage}" for stage, seconds in stages.items() if seconds)
    return f"about {duration(sum(stages.values()))}: {', '.join(parts)}"


def _describe_steps(job: Job) -> str:
    if not job.grpo:
        return ""
    config, reuse = job.config, job.config.updates_per_batch
    line = (
        f"{config.steps}, each {config.groups_per_step} prompts x {config.group_size} completions "
        f"of up to {config.max_completion_length} tokens"
    )
    return f"{line}, sampled once for {reuse} steps" if reuse > 1 else line


def _describe_memory(job: Job) -> str:
    """Tell the planner every shape that the run has. Its last answer covers them all."""
    config, describe = job.config, job.parts.backend.planner.describe
    is_local = not config.uses_servers
    steps = [(shape, False) for shape in _warm_up_shapes(job)]
    steps += [(shape, is_local) for shape in _grpo_shapes(job)]
    for step, samples in steps:
        line = describe(step, None, samples)
    for held_out in job.held_out if is_local else ():
        prompts: Sequence[Prompt] = held_out.prompts
        options = held_out.config
        size = len(prompts), options.eval_samples, options.answer_budget
        prompts = prompts if config.agent is None else job.surveyed_prompts  # Its real calls.
        line = describe(step, _largest_batch(job, prompts, *size), samples)
    return line


def _warm_up_shapes(job: Job) -> list[Shape]:
    """Return the shape of a batch of the longest demonstrations, if there is a warm-up."""
    if not job.warm_up:
        return []
    parts, config = job.parts, job.config
    supervision = Supervision(config, parts.renderer, parts.collector.stop.ids)
    shown = ((row, parts.grader.demonstrate(row) or ()) for row in job.warm_up.problems)
    largest = heapq.nlargest(
        SURVEYED_DEMONSTRATIONS,
        shown,
        lambda pair: len(str((pair[0].prompt, pair[1]))) + parts.renderer.image_bytes(pair[0]),
    )
    batch = SupervisedBatch(
        [
            target
            for row, turns in largest
            for target in supervision.targets(row, turns, whole=is_conversation(row))
        ],
        job.warm_up.own_replies,
    )
    longest = shape_of_groups([group.tokens for group in batch.samples])
    rows = config.sft_batch_size + replay.per_step(config)
    return [replace(longest, prompts=rows, group_size=1)]


def _grpo_shapes(job: Job) -> list[Shape]:
    """Return the largest batch, with the most and with the least that its prompts can share."""
    if not job.grpo:
        return []
    config, prompts = job.config, job.surveyed_prompts
    count = config.groups_per_step
    shape = _largest_batch(job, prompts, count, config.group_size, config.max_completion_length)
    ids = sorted({prompt.input.keys for prompt in prompts}, key=_comparable)
    runs = zip(ids, ids[count - 1 :], strict=False)  # Those that share the most are neighbours.
    most = max(map(shared_length, runs), default=shape.shared_length)
    return list(dict.fromkeys([replace(shape, shared_length=most), shape]))


def _comparable(keys: Sequence[TokenKey]) -> list[tuple[Any, ...]]:
    return [key if isinstance(key, tuple) else (key,) for key in keys]


def _largest_batch(
    job: Job, prompts: Sequence[Prompt], count: int, group_size: int, max_tokens: int
) -> Shape:
    """Return the shape of the largest batch of `count` prompts that `prompts` can give."""
    room = max(job.parts.collector.room(prompt, max_tokens) for prompt in prompts)
    has_turns = job.config.has_episodes and job.parts.backend.info.caches_turns
    ids = [prompt.input.keys for prompt in prompts]
    # A prompt that has a step to itself is all prefix.
    whole = shape_of([max(ids, key=len)] if count == 1 else ids, group_size, room)
    return replace(whole, prompts=count, has_turns=has_turns)
