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
from groupwise.rewards.builtin import BUILT_IN, Attempt, Rule
from groupwise.rewards.custom import load_function, start_reward
from groupwise.rewards.protocol import Context, Finish, Reward
from groupwise.rewards.resources import Resources
from groupwise.rewards.values import check_values

RULES = BUILT_IN | r1.REWARDS | maxtext.REWARDS
FORMAT_REWARDS = frozenset({"format", "tag_count", *r1.REWARDS, *maxtext.REWARDS})
"""Those that want the reasoning and answer tags."""


def load_reward(
    entry: str | Callable[..., Any], resources: Resources, others: Collection[str] = ()
) -> tuple[str, Reward]:
    """Its name, and the reward. `others` are further names to offer for one that is unknown."""
    options = resources.config
    if callable(entry):
        name = getattr(getattr(entry, "func", entry), "__name__", type(entry).__name__)
        return name, partial(start_reward, name, entry, options.reward_timeout)
    if entry in RULES:
        return entry, partial(_apply_rule, RULES[entry])
    source, member = split_entry(entry)
    if is_model(source):
        classifier = load_classifier(os.path.expanduser(source), member or None, options)
        return Path(source).name, partial(_classify, classifier)
    if not member:
        raise UsageError(
            f"There is no reward {entry!r}.{suggestion(entry, [*RULES, *others])} Choose from "
            f"{', '.join([*BUILT_IN, *others])}, name your own as path/to/file.py:function, or "
            "name a reward model as OWNER/NAME."
        )
    return member, partial(start_reward, member, load_function(entry), options.reward_timeout)


def split_entry(reward: str) -> tuple[str, str]:
    source, colon, member = reward.rpartition(":")
    return (source, member) if colon else (reward, "")


def is_model(source: str) -> bool:
    path = Path(source).expanduser()
    is_code = path.suffix == ".py" or path.is_file()
    return (path / "config.json").is_file() or ("/" in source and not is_code)


def _apply_rule(rule: Rule, attempts: Sequence[Attempt], _: Context) -> Finish:
    return lambda _: list(map(rule, attempts))


def _classify(classifier: Classifier, attempts: Sequence[Attempt], _: Context) -> Finish:
    conversations = [
        [*attempt.group.problem.messages, {"role": "assistant", "content": attempt.reply}]
        for attempt in attempts
    ]
    texts = [attempt.completion.text for attempt in attempts]
    return lambda _: check_values(classifier(conversations), texts, "A reward model returned")
