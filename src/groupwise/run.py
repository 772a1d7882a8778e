"""`groupwise.Run`: a run's folder, and what can be done with it."""

import os
from pathlib import Path

from groupwise.runs.folder import RunFolder
from groupwise.runs.trust import require_tasks


class Run(RunFolder):
    """A run's folder, read on demand."""

    def _repr_html_(self) -> str:
        """Return the run's report as it now stands, for a notebook to show."""
        from groupwise.runs.report import notebook_frame

        return notebook_frame(self)

    def export(
        self,
        output: str | os.PathLike[str],
        *,
        format: str = "merged",
        bits: int | None = None,
        checkpoint: str | int | None = None,
        task: str | None = None,
        model: str | os.PathLike[str] | None = None,
        trust: bool = False,
    ) -> Path:
        """Write the trained model for other programs, as `groupwise export` does."""
        from groupwise.export.exporting import export_named  # Reading a run needs none of it.

        self._file("run.json")  # Any other folder would be exported as a model.
        require_tasks(self, trust=trust)
        weights = None if checkpoint is None else str(checkpoint)
        base = None if model is None else os.fspath(model)
        return export_named(str(self.path), Path(output), format, bits, weights, base, task)
