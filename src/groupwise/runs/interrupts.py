"""Ctrl-C and SIGTERM both raise `KeyboardInterrupt`, and never halfway through changing a run."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from groupwise.protocols import Progress

_DEFAULTS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}


class Interrupts:
    """While entered, it takes the signals that the program has no handler of its own for."""

    def __init__(self) -> None:
        self.whole = True
        """False once a second signal cuts a `deferred` block short: weights and logs may differ."""
        self._taken: list[signal.Signals] = []
        self._deferring = self._pending = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._taken = [n for n, default in _DEFAULTS.items() if signal.getsignal(n) == default]
        for number in self._taken:
            signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number in self._taken:
            signal.signal(number, _DEFAULTS[number])

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block ends, or until a `yielding` callback within it."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        self._raise_pending()

    def yielding(self, progress: Progress) -> Progress:
        """For work that has changed nothing yet whenever it reports progress."""

        def report(tokens: int, fraction: float) -> None:
            self._raise_pending()
            progress(tokens, fraction)

        return report

    def _receive(self, *_: object) -> None:
        if self._deferring and not self._pending:
            self._pending = True
            return
        self.whole &= not self._deferring
        self._pending = False
        raise KeyboardInterrupt

    def _raise_pending(self) -> None:
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt
