"""The problems that trained a run's weights, and those that were held out of them.

No later comparison rests on the first, and no later round trains on the second.
"""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from groupwise.data.overlap import Fingerprints
from groupwise.runs import lineage, migrations
from groupwise.runs.folder import RunFolder
from groupwise.runs.resolve import resolve
from groupwise.system import atomic

Side = Literal["trained_on", "held_out"]


def save_fingerprints(run: RunFolder, side: Side, problems: Fingerprints) -> None:
    with atomic.new_file(run.path / f"{side}.npy") as draft:
        np.save(draft, problems.table)


def fingerprints(run: RunFolder, side: Side) -> Fingerprints:
    """Return the fingerprints of the run's rows on that side, with the earlier rounds'."""
    if (path := run.path / f"{side}.npy").exists():
        return Fingerprints.joined([np.load(path)])
    return migrations.trained_on(run) if side == "trained_on" else migrations.held_out(run)


def behind(*models: Any, side: Side = "trained_on") -> Fingerprints:
    """Return the fingerprints on that side of every run that trained these models or adapters.

    An export holds none, since it is made to be published. Its runs are sought beside it, and in
    runs/.
    """
    runs: list[RunFolder] = []
    for name in (model for model in models if model and isinstance(model, str)):
        own = resolve(name).run
        beside = (own.path if own else Path(name).expanduser()).absolute().parent
        runs += [own] if own else []
        runs += lineage.runs_on_disk(lineage.of_name(name), (beside, Path("runs")))
    distinct = {run.path.resolve(): run for run in runs}
    return Fingerprints.joined(fingerprints(run, side).table for run in distinct.values())
