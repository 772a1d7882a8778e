"""How each isolation starts a program. One that this machine lacks raises OSError."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from groupwise.sandbox import interpreter, landlock, seccomp

Isolation = Literal["bubblewrap", "landlock", "seatbelt", "none"]


@dataclass(frozen=True)
class Launch:
    """What an isolation adds to the start of one program."""

    wrapper: Sequence[str] = ()
    """The command that goes before the interpreter's."""
    forks: bool = False
    """Whether the program is the wrapper's child, rather than taking its place."""
    folder: str = "/"
    seccomp: bytes | None = None
    ruleset: int | None = None


@contextmanager
def _bubblewrap(readable: Sequence[Path]) -> Iterator[Launch]:
    command = [_find("bwrap"), "--unshare-all", "--die-with-parent", "--as-pid-1"]
    for path in map(str, readable):
        command += ["--ro-bind", path, path]
    command += ["--dev-bind", os.devnull, os.devnull]
    # There is no /proc, but the loader finds a relocatable Python's libraries through this link.
    command += ["--symlink", interpreter.EXECUTABLE, "/proc/self/exe"]
    yield Launch([*command, "--remount-ro", "/", "--"], forks=True, seccomp=seccomp.program())


@contextmanager
def _landlock(readable: Sequence[Path]) -> Iterator[Launch]:
    program = seccomp.program()
    with landlock.ruleset(readable) as ruleset:
        yield Launch(seccomp=program, ruleset=ruleset)


@contextmanager
def _seatbelt(readable: Sequence[Path]) -> Iterator[Launch]:
    # Paths go in as parameters, so that none needs quoting.
    parameters = {f"PATH{index}": path for index, path in enumerate(readable)}
    paths = " ".join(f'(subpath (param "{name}"))' for name in parameters)
    profile = f"""
        (version 1)
        (deny default)
        (allow file-read* file-map-executable process-exec {paths})
        (allow file-read* (literal "/") (literal "/dev/null") (literal "/dev/urandom"))
        (allow file-read-metadata)
        (allow file-write-data (literal "/dev/null"))
        (allow sysctl-read
            (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.cpu.")
            (sysctl-name-prefix "kern.os")
            (sysctl-name "kern.hostname" "kern.version" "kern.usrstack64"))
    """
    command = [_find("sandbox-exec"), "-p", profile]
    for name, path in parameters.items():
        command += ["-D", f"{name}={path}"]
    yield Launch(command)


@contextmanager
def _none(_readable: Sequence[Path]) -> Iterator[Launch]:
    with tempfile.TemporaryDirectory(prefix="groupwise-", ignore_cleanup_errors=True) as folder:
        yield Launch(folder=folder)


def _find(program: str) -> str:
    if path := shutil.which(program):
        return path
    raise FileNotFoundError(f"{program} is not installed")


LAUNCHES: dict[Isolation, Callable[[Sequence[Path]], AbstractContextManager[Launch]]] = {
    "bubblewrap": _bubblewrap,
    "landlock": _landlock,
    "seatbelt": _seatbelt,
    "none": _none,
}
