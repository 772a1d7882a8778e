"""Recipes: a `Config` as a YAML file."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from groupwise.config import SECTIONS, Config, Trait, options_with
from groupwise.config.address import Address
from groupwise.config.presets import overridden
from groupwise.config.values import is_command
from groupwise.errors import UsageError
from groupwise.system import launched
from groupwise.system.text import lost_backslash, read_text

MOST_CHARACTERS = 2_000_000
MOST_VALUES = 100_000
"""The most values in a YAML document, counted with every alias expanded."""

IN_MEMORY = "<given in Python>"
"""Stands in a saved recipe for an object that a file cannot hold."""

_YAML_HINTS = {
    "escape": " Put text with backslashes in single quotes.",
    r"'\t'": " Indent with spaces, not tabs.",
    "'`'": " Delete a Markdown fence's ``` lines, and put other text with backticks in quotes.",
}
"""Remedies, by a part of PyYAML's complaint."""


class _Loader(yaml.SafeLoader):
    """Refuses what YAML would silently misread: a key given twice, or LaTeX taken for an escape."""

    is_typed = True
    """Whether a person wrote the text. In what a run has saved, an escape is meant."""

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]
        for current in nodes:
            if isinstance(current, yaml.MappingNode):
                nodes += (inner for pair in current.value for inner in pair)
            elif isinstance(current, yaml.SequenceNode):
                nodes += current.value
            elif self.is_typed and current.style == '"':  # type: ignore[attr-defined]
                _refuse_lost_backslash(current)
            if len(nodes) > MOST_VALUES:
                raise yaml.YAMLError(f"its aliases make over {MOST_VALUES:,} values. Write fewer.")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := option_name(str(key.value))) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name} is set twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


class _SavedLoader(_Loader):
    is_typed = False


def _refuse_lost_backslash(text: yaml.Node) -> None:
    if fault := lost_backslash(text.value):
        problem = f"it {fault} Put the text in single quotes"
        raise yaml.MarkedYAMLError(None, None, problem, text.start_mark)


def option_name(spelling: str) -> str:
    return spelling.strip().replace("-", "_")


def parse_yaml(text: str, source: str, *, is_typed: bool = True) -> Any:
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{source} has over {MOST_CHARACTERS:,} characters. Is it the right file?")
    if is_typed:  # Copied from a web page, the space after a key may be a no-break one.
        text = re.sub(r"(?m)^( *(?:- )?[\w-]+:)\xa0+", r"\1 ", text)
    try:
        return deepcopy(_loaded(text, is_typed))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "".join(hint for sign, hint in _YAML_HINTS.items() if sign in str(error.problem))
        raise UsageError(f"{source}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{source} is not valid YAML: {error}") from error


@lru_cache(maxsize=8)
def _loaded(text: str, is_typed: bool) -> Any:
    """A run's config.yaml is read many times over, and PyYAML is slow."""
    return yaml.load(text, _Loader if is_typed else _SavedLoader)


def read_recipe(name: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the options in a recipe file, or in the shipped recipe of that name."""
    path = _find(Path(name))
    is_saved_by_a_run = path.name == "config.yaml" and (path.parent / "run.json").is_file()
    if not ((text := read_text(path)).strip() or is_saved_by_a_run):
        raise UsageError(f"{path} is empty. Write one `option: value` on each line.")
    is_typed = not (is_saved_by_a_run or path.parent == launched.folder())
    options = parse_yaml(text, str(path), is_typed=is_typed) or {}
    if not isinstance(options, dict):
        raise UsageError(f"{path} is not a recipe. Write one `option: value` on each line.")
    options = {option_name(str(key)): value for key, value in options.items()}
    if is_saved_by_a_run and "model" not in options:
        raise UsageError(f"{path} is damaged. If the run was copied, copy all of it again.")
    return _relocated(options, os.path.abspath(path.parent)) if is_saved_by_a_run else options


def _relocated(options: dict[str, Any], folder: str) -> dict[str, Any]:
    """Return a run's saved options for where its folder now is, which may not be where it began.

    A saved path is changed if its file now lies at the same relative place, as it does when a
    whole project has been moved.
    """
    old_folder = options.get("output")

    def moved(name: Any) -> Any:
        if not (isinstance(name, str) and isinstance(old_folder, str) and os.path.isabs(name)):
            return name
        file = name.rpartition(":")[0] or name  # A reward has its function after a colon.
        new_file = os.path.normpath(os.path.join(folder, os.path.relpath(file, old_folder)))
        return new_file + name[len(file) :] if os.path.exists(new_file) else name

    def with_paths_moved(saved: Any) -> Any:
        if not isinstance(saved, dict):
            return saved
        changes = {name: moved(saved[name]) for name in saved.keys() & options_with(Trait.PATH)}
        if isinstance(sets := saved.get("eval_sets"), dict):
            changes["eval_sets"] = {name: with_paths_moved(sets[name]) for name in sets}
        return with_code_changed(saved | changes, moved)

    # A saved recipe lists every default, but a lora_rank that is given must match an adapter's.
    if options.get("lora_rank") == Config.model_fields["lora_rank"].default:
        del options["lora_rank"]
    return {**with_paths_moved(options), "output": folder}


def configure(recipe: str | os.PathLike[str] | Config | None, options: dict[str, Any]) -> Config:
    """Return the config with `options` over the recipe, over the defaults.

    With no recipe, options that resume a run take that run's saved recipe.
    """
    if isinstance(recipe, Config):
        return recipe.replace(**options)
    base = read_recipe(recipe) if recipe else {}
    if not recipe and (saved := resumed_recipe(options)):
        base = read_recipe(saved)
        if {"model", "data"} <= options.keys():  # A whole command says where it is to run.
            for name in {*options_with(Trait.MACHINE)} & {*options_with(Trait.RESUMABLE)}:
                base.pop(name, None)
    return Config(**overridden(base, options))


def resumed_recipe(options: Mapping[str, Any]) -> Path | None:
    """Return the path of the saved recipe of the run that `options` resume, if it exists."""
    folder = Path(options.get("output") or "").expanduser()
    is_there = (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
    return folder / "config.yaml" if options.get("resume") and is_there else None


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package; a checkout, beside src/.
    folder = package / "recipes" if (package / "recipes").is_dir() else package / "../../recipes"
    return {path.stem: path.resolve() for path in sorted(folder.glob("*.yaml"))}


def _find(path: Path) -> Path:
    if path.is_file():
        return path
    shipped = shipped_recipes()
    for name, shipped_path in shipped.items():
        if path.as_posix() in (name, f"recipes/{name}.yaml"):
            return shipped_path
    raise UsageError(
        f"There is no recipe {path}. Give a YAML file, or one that ships with Groupwise: "
        f"{', '.join(shipped)}."
    )


def as_recipe(config: Config) -> dict[str, Any]:
    """Return every option as plain data, with no secret, and paths that hold from any folder."""
    names = (name for part in SECTIONS for name in part.model_fields)
    options = {name: _plain(getattr(config, name)) for name in names}
    for name in options_with(Trait.PATH):
        value = options[name]
        if value is not None and not isinstance(value, str):
            value = getattr(value, "name_or_path", None) or IN_MEMORY
        options[name] = value and _anchored(value)
    options = with_code_changed(options, _code_reference)
    options["eval_sets"] = {name: _set_recipe(config, name) for name in config.eval_sets}
    return options


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Address) else value


def _set_recipe(config: Config, name: str) -> dict[str, Any]:
    """Return the options that one of `eval_sets` sets for itself, as plain data."""
    whole = as_recipe(config.for_set(name))
    whole["data"] = whole["eval_data"]
    return {option: whole[option] for option in config.eval_sets[name]}


def _anchored(name: str) -> str:
    """Return a local path as an absolute one, and any other name, such as the Hub's, unchanged."""
    return os.path.abspath(name) if os.path.exists(name) else name


def _map_code(change: Callable[[Any], Any], code: Any) -> Any:
    """Apply `change` to an option that names code: alone, in a list, or in a mapping."""
    if isinstance(code, Mapping):
        return {name: change(entry) for name, entry in code.items()}
    return list(map(change, code)) if isinstance(code, list) else code and change(code)


def with_code_changed(options: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Return `options` with `change` applied to each reward, tool, environment and agent.

    An agent that is a command stays as it is.
    """
    names = [name for name in ("rewards", "tools", "environment", "agent") if name in options]
    names = [name for name in names if name != "agent" or not is_command(options[name])]
    return {**options, **{name: _map_code(change, options[name]) for name in names}}


def _code_reference(reward: str | Callable[..., Any]) -> str:
    """Return how a saved recipe names a reward, a tool or an environment: file.py:name.

    An object that no file defines is marked as `IN_MEMORY`.
    """
    if isinstance(reward, str):
        if os.path.isfile(os.path.join(reward, "config.json")):  # A reward model's folder.
            return os.path.abspath(reward)
        file, colon, function = reward.rpartition(":")
        return _anchored(file) + colon + function
    # A script is not a place to load a function from: importing it would train again.
    if inspect.isclass(reward) and reward.__module__ != "__main__":
        module = sys.modules.get(reward.__module__)
        if getattr(module, reward.__name__, None) is reward and hasattr(module, "__file__"):
            return f"{os.path.abspath(inspect.getfile(reward))}:{reward.__name__}"
    if inspect.isfunction(reward) and reward.__module__ != "__main__":
        file = reward.__code__.co_filename
        if reward.__globals__.get(reward.__name__) is reward and os.path.isfile(file):
            return f"{os.path.abspath(file)}:{reward.__name__}"
    return f"{IN_MEMORY}:{getattr(reward, '__name__', type(reward).__name__)}"
