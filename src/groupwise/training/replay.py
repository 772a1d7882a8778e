"""Replay: a warm-up also learns the untrained model's own replies to general prompts.

Demonstrations of one job teach a model to answer every prompt in that way. Its own replies hold it
where it was on everything else.
"""

import math
from importlib import resources

from groupwise.config import ModelSpec, WarmUpOptions
from groupwise.data.order import draw
from groupwise.rollout import GroupParams
from groupwise.rollout.collector import Collector
from groupwise.rollout.rendering import Renderer
from groupwise.rollout.supervision import Target
from groupwise.training.parts import Parts
from groupwise.types import Group, Problem, Progress

REPLY_TOKENS = 32
"""A reply is cut here. Its beginning is where a warm-up would change it most."""
WEIGHT = 2
"""A replayed reply counts as this many demonstrations."""
USUAL_TOKENS = 44
"""In a replayed prompt and its reply together."""


def per_step(options: WarmUpOptions) -> int:
    return math.ceil(options.sft_replay * options.sft_batch_size)


def own_replies(parts: Parts, spec: ModelSpec, count: int, progress: Progress) -> list[Target]:
    """Take up to `count` greedy replies from the starting weights, each to a prompt of its own.

    The prompts get neither the job's system prompt nor its template, and a seed decides the rest.
    So a resumed run, which calls this before it loads its checkpoint, gets the same replies.
    """
    prompts = resources.files(__package__).joinpath("replay.txt").read_text("utf-8").splitlines()
    general = ModelSpec.replace(
        spec,
        tokenizer=parts.renderer.tokenizer,
        **dict.fromkeys(("system_prompt", "prompt_template", "response_format")),
        stop=[],
    )
    collector = Collector(general, Renderer(general), parts.backend.sampler, parts.backend.info)
    problems = list(map(Problem, draw(prompts, 0, min(count, len(prompts)), spec.seed)))
    groups = collector.generate(problems, GroupParams(REPLY_TOKENS), progress)
    return [
        Target(group.prompt_ids, reply.ids, (1.0,) * len(reply.ids))
        for group in groups
        if isinstance(group, Group)  # A prompt may be longer than max_prompt_length.
        for reply in group.completions
    ]
