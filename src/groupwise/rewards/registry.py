"""From an entry of `rewards` to what it names: a built-in rule, a function or a model."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from groupwise.backends import load_classifier
from groupwise.backends.protocols import Classifier
from groupwise.errors import UsageError, suggestion
from groupwise.rewards import maxtext, r1
from groupwise.rewards.answers.structured import NOT_JSON
from groupwise.rewards.builtin import BUILT_IN, Attempt, Rule, accuracy, exact_match, json_gold
from groupwise.rewards.code.reward import code_tests
from groupwise.rewards.custom import start_reward
from groupwise.rewards.judging.judge import judge, judge_rank
from groupwise.rewards.protocol import AwaitValues, Context, Reward, RowRequirement
from groupwise.rewards.reasoning_gym import reasoning_gym
from groupwise.rewards.resources import Resources
from groupwise.rewards.values import check_values
from groupwise.system.user_code import load_function

RULES = BUILT_IN | r1.REWARDS | maxtext.REWARDS
FORMAT_REWARDS = frozenset({"format", "tag_count", *r1.REWARDS, *maxtext.REWARDS})
"""The rewards that want the reasoning and answer tags."""
_SERVICES = {
    "code_tests": code_tests,
    "judge": judge,
    "judge_rank": judge_rank,
    "reasoning_gym": reasoning_gym,
}
_ANSWER = RowRequirement("answer", lambda problem: problem.answer is not None)
_JSON = RowRequirement("JSON answer", lambda problem: json_gold(problem) is not NOT_JSON)
_CHECKED: dict[str, Any] = {"checks_answer": True, "on_gold": accuracy}
_FACTS: dict[str, dict[str, Any]] = {
    "accuracy": _CHECKED | {"needs": _ANSWER},
    "exact_match": {"decides": True, "needs": _ANSWER, "on_gold": exact_match},
    "json_match": {"decides": True, "needs": _JSON},
    **dict.fromkeys(("r1_accuracy_reward_func", "maxtext_answer", "maxtext_number"), _CHECKED),
}


def load_reward(
    entry: str | Callable[..., Any], resources: Resources, others: Collection[str] = ()
) -> tuple[str, Reward]:
    """Return the name and the reward for an entry of `rewards`.

    `others` are further names to suggest for an entry that is unknown.
    """
    options = resources.options

    def users(name: str, function: Callable[..., Any]) -> tuple[str, Reward]:
        start = partial(start_reward, name, function, options)
        return name, Reward(start, is_users=True)

    if callable(entry):
        return users(
            getattr(getattr(entry, "func", entry), "__name__", type(entry).__name__), entry
        )
    if entry in RULES:
        return entry, Reward(partial(_apply_rule, RULES[entry]), **_FACTS.get(entry, {}))
    source, member = split_entry(entry)
    # A reward model's folder may be called judge.
    if entry in _SERVICES and (resources.has_judge or not is_model(source)):
        return entry, _SERVICES[entry](resources)
    if is_model(source):
        classifier = load_classifier(os.path.expanduser(source), member or None, options)
        return Path(source).name, Reward(partial(_classify, classifier))
    if not member:
        others = [*_SERVICES, *others]
        raise UsageError(
            f"There is no reward {entry!r}.{suggestion(entry, [*RULES, *others])} Choose from "
            f"{', '.join([*BUILT_IN, *others])}, name your own as path/to/file.py:function, or "
            "name a reward model as OWNER/NAME."
        )
    return users(member, load_function(entry))


def environment_reward(*, decides: bool) -> Reward:
    """Return the reward that each episode's `get_reward` gave. With `decides`, 1 means right."""

    def start(attempts: Sequence[Attempt], _: Context) -> AwaitValues:
        transcripts = (attempt.completion.transcript for attempt in attempts)
        values = [transcript and transcript.reward for transcript in transcripts]
        return lambda _: check_values(values, [""] * len(values), "get_reward returned")

    return Reward(start, decides=decides, is_users=True)


def split_entry(reward: str) -> tuple[str, str]:
    source, colon, member = reward.rpartition(":")
    return (source, member) if colon else (reward, "")


def is_model(source: str) -> bool:
    path = Path(source).expanduser()
    is_code = path.suffix.lower() == ".py" or path.is_file()
    return (path / "config.json").is_file() or ("/" in source and not is_code)


def _apply_rule(rule: Rule, attempts: Sequence[Attempt], _: Context) -> AwaitValues:
    return lambda _: list(map(rule, attempts))


def _classify(classifier: Classifier, attempts: Sequence[Attempt], _: Context) -> AwaitValues:
    for problem in (attempt.group.problem for attempt in attempts):
        if problem.images:
            raise UsageError(
                f"{problem.where} has an image, but a reward model reads only text. Use the "
                "reward judge with a model that sees images, or a function of your own."
            )
    conversations = [
        [*attempt.group.problem.messages, {"role": "assistant", "content": attempt.reply}]
        for attempt in attempts
    ]
    texts = [attempt.completion.text for attempt in attempts]
    return lambda _: check_values(classifier(conversations), texts, "A reward model returned")
