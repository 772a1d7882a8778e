"""Checks of a run's options and data, made before its first step."""

import json
import logging
import re
from collections.abc import Sequence
from itertools import islice

import numpy as np

from groupwise.config import Config, ModelSpec, Trait, options_with
from groupwise.data.demonstrations import reference_turns
from groupwise.data.layouts import row_tools
from groupwise.data.order import fixed_subset
from groupwise.data.store import select
from groupwise.errors import UsageError
from groupwise.rewards.grader import Grader
from groupwise.rollout.collector import Collector
from groupwise.rollout.prompting import conversation
from groupwise.rollout.rendering import Prompt, Renderer
from groupwise.rollout.unseen import SAMPLED
from groupwise.runs.trackers import require_trackers
from groupwise.serve.calls import Call
from groupwise.types import Message, Problem, Progress, Schema

log = logging.getLogger(__name__)

CHECKED_GOLDS = 20_000
BYTES_PER_TURN = 128
"""More than a chat template puts around a message."""

_REASONING = re.compile(r"step.by.step|\b(?:think|reason|explain)", re.IGNORECASE)
_FOR_RL_ALONE = (
    "learning_rate",
    "schedule",
    "warmup_steps",
    "group_size",
    "prompts_per_step",
    "beta",
)


class Census:
    """What one pass over the training problems finds. It keeps 16 bytes for each problem."""

    def __init__(
        self, problems: Sequence[Problem], collector: Collector, progress: Progress
    ) -> None:
        sizes, hashes = np.empty((2, len(problems)), dtype=np.int64)
        for index, problem in enumerate(problems):
            prompt = problem.prompt
            text = f"{problem.system}\n{problem.around}\n{prompt or dict(problem.columns)}"
            if tools := row_tools(problem.columns):
                text += ascii(tools) * 2  # A template may indent them.
            turns = 1 if isinstance(prompt, str) else len(prompt)
            sizes[index] = len(text.encode()) + turns * BYTES_PER_TURN
            if problem.images:
                sizes[index] += collector.image_bytes(problem)
            hashes[index] = hash(text)
            if index % 10_000 == 0:
                progress(index, index / len(problems))
        self.sizes = sizes
        """An upper bound on each prompt's bytes."""
        self.repeats = len(hashes) - len(np.unique(hashes))
        """How many training problems repeat an earlier one."""


def refuse_early(config: Config, *, has_held_out: bool) -> None:
    """Refuse what is wrong whatever the model, which may take minutes to load."""
    if config.patience and not has_held_out:
        raise UsageError("patience watches the held-out score. Give eval_data, or leave it unset.")
    require_trackers(config)


def matchable(problems: Sequence[Problem], grader: Grader) -> Sequence[Problem]:
    """Return the problems without those whose gold no reply can match, and count those."""
    if not (golds := grader.unmatchable(islice(problems, CHECKED_GOLDS))):
        return problems
    kept = select(problems, [problem.answer not in golds for problem in problems])
    fact = (
        f"No reply can match the gold answers of {len(problems) - len(kept)} of {len(problems)} "
        f"training rows, such as {min(map(str, golds))!r:.60}"
    )
    if not kept:
        raise UsageError(f"{fact}. Mend them, or choose other rewards.")
    log.warning("%s. They are left out.", fact)
    return kept


def shown_to_agent(problems: Sequence[Problem], calls: Sequence[Call]) -> Sequence[Problem]:
    """Return the rows that can warm up an agent's model, and warn if they are unlike its `calls`.

    A row's answer cannot: it is what the agent returns, and not what the model writes.
    """
    kept = select(problems, [bool(reference_turns(problem)) for problem in problems])
    if not kept:
        raise UsageError(
            "An agent's warm-up needs conversations as the agent has them with the model. Give "
            "sft_data rows with messages and tools, or an evaluation of the agent."
        )
    sampled = fixed_subset(kept, SAMPLED)
    shown = {_opening(row.messages, row_tools(row.columns), row.system) for row in sampled}
    if calls and shown.isdisjoint(asked := [_opening(c.messages, c.tools) for c in calls]):
        log.warning(
            "The demonstrations have another system message or other tools than the agent's first "
            "call, so the warm-up teaches replies to prompts that the model will not get. The "
            "agent sends %s. A demonstration has %s.",
            asked[0],
            min(shown),
        )
    return kept


def _opening(
    messages: Sequence[Message], tools: Sequence[Schema], system: str | None = None
) -> str:
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else system
    return json.dumps({"system": system, "tools": list(tools)}, ensure_ascii=False)


def asks_for_reasoning(prompt: Prompt, spec: ModelSpec) -> bool:
    text = " ".join(message["content"] for message in conversation(prompt.problem, spec))
    return bool(prompt.prefill or _REASONING.search(text))


def overlong_golds(golds: Sequence[str], renderer: Renderer, limit: int) -> list[int]:
    """Return the token counts of the golds that leave no room for a stop token within `limit`."""
    tokens = {
        gold: len(renderer.tokenizer(gold, add_special_tokens=False, verbose=False)["input_ids"])
        for gold in set(golds)
        if len(gold.encode()) >= limit
    }
    return [tokens[gold] for gold in golds if tokens.get(gold, 0) >= limit]


def warn_of_overlong_golds(lengths: Sequence[int], golds: int) -> None:
    if lengths:
        log.warning(
            "%d of %d gold answers do not fit in max_completion_length. The longest has %d "
            "tokens: raise it past that.",
            len(lengths),
            golds,
            max(lengths),
        )


def warn_of_repeats(repeats: int, problems: int) -> None:
    if repeats:
        log.warning(
            "%d of %d training problems repeat an earlier one, and are drawn that much more "
            "often. Remove them unless you mean that; use epochs to train for longer.",
            repeats,
            problems,
        )


def warn_of_cramped_prompts(cramped: int, context_length: int | None) -> None:
    if cramped:
        log.warning(
            "%d prompts leave less than max_completion_length of the model's %d-token "
            "context, so their completions will be cut off sooner.",
            cramped,
            context_length,
        )


def warn_of_idle_options(config: Config, steps: int) -> None:
    """Name each option that cannot do what it says. `steps` is the length of the last stage."""
    if config.epochs and config.dynamic_sampling:
        log.warning("dynamic_sampling adds prompts, so the run will exceed its epochs.")
    # A preset that makes one update itself says what its ratio would be if there were more.
    preset = Config(algorithm=config.algorithm)
    usual = preset if preset.updates_per_batch == 1 else Config()
    for name in ("epsilon", "epsilon_high", "surrogate", "ratio_level"):
        if config.updates_per_batch == 1 and getattr(config, name) != getattr(usual, name):
            log.warning(
                "%s has no effect here: each batch is used once, so its ratio is 1. Raise "
                "updates_per_batch.",
                name,
            )
    if config.patience and config.patience > (steps - 1) // config.eval_every:
        log.warning("The run will end before patience can stop it. Lower eval_every.")
    if not (config.uses_servers or config.judge_url or config.auxiliary_url or config.teacher_url):
        for name in config.differing(*options_with(Trait.SERVER)):
            log.warning("%s has no effect: this run uses no server.", name)
    if config.sft_replay and config.differing("sft_replay") and not config.has_warm_up:
        log.warning("sft_replay has no effect: this run has no warm-up.")
    for name in () if config.steps else config.differing(*_FOR_RL_ALONE):
        log.warning("%s has no effect: with steps=0 there is no RL.", name)
