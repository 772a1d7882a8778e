"""What a run held out, kept so that `eval` finds it again and no later round trains on it."""

import logging
from collections.abc import Sequence
from typing import Any

from groupwise.data.columns import portable
from groupwise.data.splits import HELD_OUT_ROWS
from groupwise.runs.folder import RunFolder, to_json
from groupwise.runs.resolve import resolve
from groupwise.system import atomic
from groupwise.types import Problem

log = logging.getLogger(__name__)


def save_held_out(run: RunFolder, problems: Sequence[Problem], *, has_source: bool) -> None:
    """Write the verdict's rows, if JSON can hold them. `has_source` is whether a file has them."""
    rows = [portable(problem.columns) for problem in problems]
    if odd := {str(k) for row in rows for k, v in row.items() if not _is_json({k: v})}:
        if not has_source:
            log.warning(
                "No file can hold the column %r as it is, so the run keeps no held-out rows. To "
                "evaluate it later, give them again.",
                min(odd),
            )
        return
    atomic.write_file(run.path / HELD_OUT_ROWS, "".join(to_json(row) + "\n" for row in rows))


def chose_weights(*models: Any) -> set[str]:
    """Return the ids of the problems whose scores chose a run's best/, or its last step."""
    ids: set[str] = set()
    for named in (resolve(name) for name in models if name and isinstance(name, str)):
        if named.run and (records := named.run.evaluation_records):
            last = records[-1].as_chosen() if named.weights == "best" else records[-1]
            ids |= {key for key, reason in last.left_out.items() if reason == "chose"}
    return ids


def _is_json(value: Any) -> bool:
    """Whether it would be read back as it is, but for tuples and arrays as lists."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(inner) for key, inner in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None) or (
        hasattr(value, "tolist") and _is_json(value.tolist())
    )
