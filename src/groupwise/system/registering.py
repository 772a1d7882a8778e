"""A stand-in for mlx-lm-lora's registry, so that a reward file written for it loads unchanged."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_MODULE = "mlx_lm_lora.trainer.grpo_reward_functions"


@contextmanager
def registrations() -> Iterator[dict[str, Function]]:
    """The functions that are registered within the block, by their registered names."""
    found: dict[str, Function] = {}

    def register_reward_function(name: str | None = None) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            found[name or function.__name__] = _with_text_answers(function)
            return function

        return register

    stand_in = ModuleType(_MODULE)
    vars(stand_in).update(
        register_reward_function=register_reward_function, RewardFunctions=Function
    )
    # `from a.b.c import d` looks here first, and then needs neither a nor a.b.
    real, sys.modules[_MODULE] = sys.modules.get(_MODULE), stand_in
    try:
        yield found
    finally:
        del sys.modules[_MODULE]
        if real:
            sys.modules[_MODULE] = real


def _with_text_answers(function: Function) -> Function:
    """mlx-lm-lora gives an answer as text, even where the file holds a number."""

    def reward(prompts: Any, completions: Any, answer: list[Any], types: Any) -> Any:
        texts = [None if each is None else str(each) for each in answer]
        return function(prompts=prompts, completions=completions, answer=texts, types=types)

    return reward
