"""Users' environment classes, as TRL's `environment_factory` takes them."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from groupwise.config import EpisodeOptions
from groupwise.data.directory import Directory
from groupwise.data.images.handover import trl_prompt, with_objects
from groupwise.errors import GraderError, UsageError, describe_error
from groupwise.rollout.episodes.tool import Tool, tool_of
from groupwise.system.calls import Call, Worker
from groupwise.system.user_code import load_function
from groupwise.types import Problem

NOT_TOOLS = ("reset", "get_reward", "user_turn", "episode_done")
_BUILT_IN = {"directory": Directory}

Factory = Callable[[], Any]


def factories(options: EpisodeOptions) -> dict[str | None, Factory]:
    """Return the environments' factories, by the name in a row's `environment` column.

    A run with a single, unnamed environment has it under None.
    """
    given = options.environment
    named = given if isinstance(given, Mapping) else {} if given is None else {None: given}
    return {name: _factory(entry) for name, entry in named.items()}


def _factory(entry: Any) -> Factory:
    if isinstance(entry, str) and entry not in _BUILT_IN and ":" in entry:
        return load_function(entry)
    if not callable(factory := _BUILT_IN.get(entry, entry) if isinstance(entry, str) else entry):
        raise UsageError(f"environment cannot be {entry!r}. Give path/to/file.py:Class.")
    return factory


def has_own_reward(options: EpisodeOptions) -> bool:
    """Return whether any of the environments defines `get_reward`."""
    return any(
        hasattr(factory if isinstance(factory, type) else factory(), "get_reward")
        for factory in factories(options).values()
    )


class Instance:
    """One environment object. All its calls run on one thread, as a SQLite connection needs."""

    def __init__(self, factory: Factory, limit: float | None) -> None:
        self._worker, self._limit = Worker("environment") if limit else None, limit
        self.is_discarded = False
        self.object = self.result(self.start(factory), "Making the environment")

    def start(self, work: Callable[[], Any]) -> Call:
        return Call(work, self._limit, self._worker)

    def result(self, call: Call, what: str) -> Any:
        """Return a call's result. If it failed, discard the instance and raise `GraderError`."""
        value, error = call.outcome()
        if error:
            self.discard()
            raise GraderError(f"{what} failed with {describe_error(error)}")
        return value

    def discard(self) -> None:
        self.is_discarded = True
        if self._worker:
            self._worker.close()

    def tools(self) -> list[Tool]:
        """Return the environment's public methods as tools."""
        kind = type(self.object)
        names = [name for name in dir(kind) if name[0] != "_" and name not in NOT_TOOLS]
        methods = (name for name in names if inspect.isfunction(getattr(kind, name)))
        return [tool_of(getattr(self.object, name)) for name in methods]

    def ask_if_done(self) -> Call | None:
        """Start reading `episode_done`, if there is one. It may be a value, property or method."""
        is_declared = inspect.getattr_static(self.object, "episode_done", None) is not None
        if not (is_declared or hasattr(self.object, "episode_done")):
            return None
        return self.start(lambda: done() if callable(done := self.object.episode_done) else done)

    def reset(self, problem: Problem, seed: int, *, is_named: bool) -> Any:
        """Reset the environment with the problem's row. Return what to add to the prompt."""
        prompt = trl_prompt(problem.messages, problem.images)
        row = {"seed": seed, **problem.columns, "prompt": prompt}
        if is_named:
            del row["environment"]
        parameters = inspect.signature(self.object.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        row = with_objects(row) if problem.images else row
        with _seeded(seed):
            return self.result(
                self.start(partial(self.object.reset, **row)), "The environment's reset"
            )


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, so that a group's environments all draw the same problem."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])


class Pool:
    """Instances of one environment. As in TRL, they are reset and used again."""

    def __init__(self, factory: Factory, limit: float | None) -> None:
        self._make, self._taken = partial(Instance, factory, limit), 0
        try:
            self._instances = [self._make()]
        except GraderError as error:
            raise UsageError(str(error)) from error
        first = self._instances[0]
        if not hasattr(first.object, "reset"):
            raise UsageError(f"{type(first.object).__name__} has no reset(**row). Define one.")
        self.tools, self.has_user_turns = first.tools(), hasattr(first.object, "user_turn")

    def take(self) -> Instance:
        """Return an instance that no episode of this batch has, making one if necessary."""
        if self._taken == len(self._instances):
            self._instances.append(self._make())
        self._taken += 1
        return self._instances[self._taken - 1]

    def reclaim(self) -> None:
        """Make every working instance available to the next batch."""
        self._instances = [instance for instance in self._instances if not instance.is_discarded]
        self._taken = 0

    def close(self) -> None:
        for instance in self._instances:
            instance.discard()
