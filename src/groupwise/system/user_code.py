"""Load what `path/to/file.py:name` refers to: a reward, a task, a tool or an environment."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from groupwise.config.recipe import IN_MEMORY
from groupwise.errors import UsageError, describe_error, suggestion

Function = Callable[..., Any]

_REGISTRY_MODULE = "mlx_lm_lora.trainer.grpo_reward_functions"


def load_function(reference: str) -> Function:
    """The function that `path/to/file.py:name` refers to."""
    file, _, name = reference.rpartition(":")
    if file == IN_MEMORY:
        raise UsageError(
            f"{name} was passed from Python, so the recipe could not hold it. "
            "Give it again, or put it in a file and name it as path/to/file.py:function."
        )
    module, registered = _import_file(Path(file).expanduser().resolve())
    if not callable(function := registered.get(name) or getattr(module, name, None)):
        known = [key for key, value in (vars(module) | registered).items() if callable(value)]
        raise UsageError(f"{file} has no function {name!r}.{suggestion(name, known)}")
    loaded: Function = function
    return loaded


def registered_in(file: str) -> list[str]:
    """The names that a file registers with mlx-lm-lora's decorator."""
    return list(_import_file(Path(file).expanduser().resolve())[1])


def _import_file(path: Path) -> tuple[ModuleType, dict[str, Function]]:
    if not (path.is_file() and path.suffix.lower() == ".py"):
        raise UsageError(f"There is no Python file {path}. Name your code as file.py:function.")
    return _run_source(path, path.read_bytes())


@cache
def _run_source(path: Path, source: bytes) -> tuple[ModuleType, dict[str, Function]]:
    """Run a file once for each content, and return its module and what it registered.

    Python's own bytecode cache is not used, since it would miss an edit made within a second.
    """
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    own = f"groupwise_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    name = ".".join([*(folder.name for folder in reversed(packages)), own])
    spec = importlib.util.spec_from_file_location(
        name, path, loader=SourceFileLoader(name, str(path))
    )
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # So that it can import its neighbours, as a script can, and its package, as a module can.
    sys.path += [str(inner.parent) for inner in (path, *packages[-1:])]
    try:
        with _mlx_lm_lora_registry() as registered:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {path} failed with {describe_error(error)}") from error
    return module, registered


@contextmanager
def _mlx_lm_lora_registry() -> Iterator[dict[str, Function]]:
    """Stand in for mlx-lm-lora's registry, so that a reward file written for it loads unchanged.

    Yields the functions that are registered within the block, by their registered names.
    """
    registered: dict[str, Function] = {}

    def register_reward_function(name: str | None = None) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            registered[name or function.__name__] = _with_text_answers(function)
            return function

        return register

    stand_in = ModuleType(_REGISTRY_MODULE)
    vars(stand_in).update(
        register_reward_function=register_reward_function, RewardFunctions=Function
    )
    # `from a.b.c import d` looks here first, and then needs neither a nor a.b.
    real, sys.modules[_REGISTRY_MODULE] = sys.modules.get(_REGISTRY_MODULE), stand_in
    try:
        yield registered
    finally:
        del sys.modules[_REGISTRY_MODULE]
        if real:
            sys.modules[_REGISTRY_MODULE] = real


def _with_text_answers(function: Function) -> Function:
    """Wrap a reward so that it gets each answer as text, as mlx-lm-lora gives it."""

    def reward(prompts: Any, completions: Any, answer: list[Any], types: Any) -> Any:
        texts = [None if gold is None else str(gold) for gold in answer]
        return function(prompts=prompts, completions=completions, answer=texts, types=types)

    return reward
