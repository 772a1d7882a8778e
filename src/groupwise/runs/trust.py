"""Consent to the code, commands and servers that a run folder's config.yaml names.

Anyone can write a run folder, so nothing in one can show that it is the user's own. As in direnv,
consent is recorded outside it, for this user and for the folder's path: by `train`, for all that
its recipe names, and by `--trust`.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from groupwise.config import Config, defaults
from groupwise.config.address import Address
from groupwise.config.recipe import IN_MEMORY, with_code_changed
from groupwise.config.values import is_command
from groupwise.errors import UsageError
from groupwise.runs.folder import RunFolder, read_log

_EFFECTS = {
    "tools": "import",
    "environment": "import",
    "rewards": "import",
    "agent": "run",
    "mcp_server": "start or connect to",
    "judge_url": "send prompts, replies and your key to",
    "auxiliary_url": "send prompts, replies and your key to",
    "embedding_model": "load, with any code of its own,",  # sentence-transformers before 6 does.
    "sandbox": "run the model's programs with the sandbox",
}
"""The options that need consent when they come from a folder, and what each would do."""

_granted_here: set[Path] = set()
"""This process's own grants, which hold even where the user's home cannot be written."""


class Reference(NamedTuple):
    """One thing that an option would run or reach."""

    option: str
    target: str


def references(options: Mapping[str, Any], names: Collection[str] = _EFFECTS) -> list[Reference]:
    """Return what the named options would run or reach."""
    found = []
    for name in filter(options.get, (name for name in _EFFECTS if name in names)):
        targets: list[Any] = [options[name]]
        if _EFFECTS[name] == "import":
            entries: list[Any] = []
            with_code_changed({name: options[name]}, entries.append)
            targets = list(filter(_is_code, entries))
        elif name == "agent" and not is_command(options[name]):
            targets = list(filter(_is_code, targets))
        elif name == "sandbox":
            targets = [target for target in targets if target == "none"]
        elif options[name] == defaults(name)[name]:
            targets = []
        found += [Reference(name, target) for target in targets]
    return found


def all_references(config: Config) -> list[Reference]:
    """Return what a config would run or reach, with its further held-out sets."""
    configs = [config, *map(config.for_set, config.eval_sets)]
    return [reference for part in configs for reference in references(dict(part))]


def grant(run: RunFolder, granted: Iterable[Reference]) -> None:
    for record in (_record(run, reference) for reference in granted):
        _granted_here.add(record)
        with suppress(OSError):  # A later command then asks for --trust.
            record.parent.mkdir(0o700, parents=True, exist_ok=True)
            record.touch()


def require(run: RunFolder, needed: Iterable[Reference], *, trust: bool) -> None:
    """Refuse what the user has not consented to. `trust` gives that consent, for good."""
    records = {reference: _record(run, reference) for reference in needed}
    lacking = [r for r, file in records.items() if not (file in _granted_here or file.exists())]
    if trust:
        grant(run, lacking)
    elif lacking:
        effects = "".join(f"\n  {name}: {_EFFECTS[name]} {target}" for name, target in lacking)
        raise UsageError(
            f"{run.path / 'config.yaml'} names code or servers that you have not allowed for this "
            f"folder. Using it would:{effects}\nIf you trust these, add --trust (in Python, "
            "trust=True), which is remembered. Or give those options yourself, where the command "
            "has them."
        )


def require_tasks(run: RunFolder | None, *, trust: bool) -> None:
    """`require` what an export or a merge needs of a run."""
    if run:
        require(run, task_references(run), trust=trust)


def task_references(run: RunFolder) -> list[Reference]:
    """Return the files that are imported for the system prompts of a run's tasks, if it had any."""
    if "tasks" not in next(read_log(run, "metrics"), {}):
        return []
    return references({"rewards": run.config.rewards})


def _is_code(entry: Any) -> bool:
    """Return whether an entry is FILE:NAME, and not a built-in, a reward model or an object."""
    file = entry.rpartition(":")[0] if isinstance(entry, str) else ""
    # `load_function` follows links, and folds `..` away, before it looks at the suffix.
    return file not in ("", IN_MEMORY) and Path(file).expanduser().resolve().suffix.lower() == ".py"


def _record(run: RunFolder, reference: Reference) -> Path:
    """Return the empty file whose presence says that the user has consented."""
    option, target = reference
    whole = target.given if isinstance(target, Address) else target
    digest = hashlib.sha256(ascii((str(run.path.resolve()), option, whole)).encode())
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "groupwise", "trusted", digest.hexdigest())
