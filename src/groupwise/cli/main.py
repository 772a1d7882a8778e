"""Pick the command, and turn a user's mistake into a short message and exit status 2."""

import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pkgutil import resolve_name

from groupwise import __version__
from groupwise.cli import SUMMARIES
from groupwise.errors import JobFailure, UsageError, printable, suggestion
from groupwise.system import launched, secrets

_ENTRY_POINTS = {"check": "train:check", "eval": "evaluate:eval_command", "merge": "export:merge"}
"""Commands as module:function. One that is not listed is the function NAME in cli/NAME.py."""


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    # transformers' own bar for loading weights would tear the live display.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # PEFT imports bitsandbytes, which then warns of an optional 4-bit kernel in every command.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model writes more than some locales hold.
        sys.stdout.reconfigure(errors="backslashreplace")
    _guard_stderr(arguments)
    try:
        if name in ("-h", "--help"):
            print(_overview())
        elif name == "--version":
            print(f"groupwise {__version__}")
        elif name in SUMMARIES:
            entry_point(name)(arguments)
        else:
            hint = suggestion(name, SUMMARIES) or f" Choose from {', '.join(SUMMARIES)}."
            raise UsageError(f"There is no command {name!r}.{hint}")
    except (UsageError, JobFailure) as error:
        status = 2 if isinstance(error, UsageError) else 1
        if launched.folder():  # The launcher raises it again, to its own caller.
            launched.leave_error(status, str(error))
        else:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
        return status
    except KeyboardInterrupt:
        if not launched.folder():
            print("Interrupted.", file=sys.stderr)
        return 1
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def entry_point(name: str) -> Callable[[Sequence[str]], None]:
    """Import a command, and return the function that takes its arguments."""
    place = _ENTRY_POINTS.get(name, f"{name}:{name}")
    command: Callable[[Sequence[str]], None] = resolve_name(f"groupwise.cli.{place}")
    return command


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return secrets.redact(super().format(record))


def _guard_stderr(arguments: Sequence[str]) -> None:
    """Keep secrets out of tracebacks, other libraries' warnings, and echoes of the arguments."""
    for argument in arguments:
        if url := re.fullmatch(r"(?:[\w-]+=)?(\w+://\S*(?:@|key=|token=)\S+)", argument):
            for start, end in secrets.find_secrets(url[1]):
                secrets.remember(url[1][start:end])
    if logging.lastResort:
        logging.lastResort.setFormatter(_RedactingFormatter())
    sys.excepthook = lambda _kind, error, _frames: sys.stderr.write(
        secrets.redact("".join(traceback.format_exception(error)))
    )


def _overview() -> str:
    commands = "\n".join(f"  {name:<9} {summary}" for name, summary in SUMMARIES.items())
    return (
        "usage: groupwise COMMAND [options]\n\nTrain language models with GRPO.\n\n"
        f"{commands}\n\n"
        "`groupwise COMMAND --help` lists a command's options. To begin: groupwise train quickstart"
    )
