"""What a program may use, and what came of running it."""

import math
from dataclasses import asdict, dataclass
from typing import Literal

from groupwise.errors import UsageError

Status = Literal["ok", "error", "timeout", "memory", "output", "scratch"]


@dataclass(frozen=True)
class Limits:
    """The most that one program may use."""

    seconds: float = 5.0
    """CPU time, so that a busy machine does not turn a sound program into a timeout."""
    memory: int = 1_000_000_000
    """Bytes, the interpreter's own included."""
    output: int = 100_000
    """Bytes of stdout and stderr together."""
    threads: int = 64
    wall_seconds: float | None = None
    """Time on the clock, which ends a program that sleeps. By default it follows `seconds`."""
    scratch: int = 16_000_000
    """Bytes of files in the folder that it starts in. At 0 there is no such folder."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 < value < math.inf and (name, value) != ("scratch", 0):
                raise UsageError(
                    f"A program's limit on {name} must be positive and finite, not {value}."
                )

    @property
    def backstop(self) -> float:
        """The limit on the clock that is in force."""
        return self.wall_seconds or 5 * self.seconds + 5


@dataclass(frozen=True)
class Outcome:
    """How a program ended. "ok" means only that it exited with status 0, within the limits."""

    status: Status
    stdout: str
    stderr: str
