"""`groupwise report`."""

from collections.abc import Sequence
from pathlib import Path

from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser
from groupwise.errors import UsageError, printable
from groupwise.runs.folder import RunFolder
from groupwise.runs.report import LIVE_MARK, MARK, has_mark, write_report


def report(argv: Sequence[str]) -> None:
    parser = Parser("report", "RUN [RUN ...] [--output FILE]", SUMMARIES["report"])
    parser.add_argument(
        "--output", metavar="FILE", help="Default: a single run's report.html, or comparison.html."
    )
    own, _, words = parser.read(argv)
    if not words:
        parser.error("report needs the folder of a run")
    runs = [RunFolder(Path(word).expanduser()) for word in words]
    default = "comparison.html" if runs[1:] else runs[0].path / "report.html"
    path = Path(own.output or default).expanduser()
    if path.exists() and path != runs[0].path / "report.html" and not has_mark(path, MARK):
        raise UsageError(f"{path} exists, and is not a Groupwise report. Give another --output.")
    try:
        # A running run's own page may be open, and has to go on refreshing.
        is_own = not runs[1:] and path.resolve() == (runs[0].path / "report.html").resolve()
        write_report(runs, path, is_live=is_own and has_mark(path, LIVE_MARK))
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give another --output."
        ) from error
    print(printable(str(path)))
