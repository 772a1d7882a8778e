"""Load what `path/to/file.py:name` refers to: a reward, a task, a tool or an environment."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from groupwise.config.recipe import IN_MEMORY
from groupwise.errors import UsageError, describe_error, suggestion
from groupwise.system.registering import Function, registrations


def load_function(reference: str) -> Callable[..., Any]:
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
    loaded: Callable[..., Any] = function
    return loaded


def registered_in(file: str) -> list[str]:
    """The names that a file registers with mlx-lm-lora's decorator."""
    return list(_import_file(Path(file).expanduser().resolve())[1])


def _import_file(path: Path) -> tuple[ModuleType, dict[str, Function]]:
    if not (path.is_file() and path.suffix == ".py"):
        raise UsageError(f"There is no Python file {path}. Name your code as file.py:function.")
    return _run_source(path, path.read_bytes())


@cache
def _run_source(path: Path, source: bytes) -> tuple[ModuleType, dict[str, Function]]:
    """Once for each content. Python's own bytecode cache would miss an edit within a second."""
    name = f"groupwise_reward_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # So that it can import its neighbours, as a script can.
    try:
        with registrations() as registered:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"Importing {path} failed with {describe_error(error)}") from error
    return module, registered
