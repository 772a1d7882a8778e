"""Keeps sharded ranks at the same pass, though each has its own number of them to make.

A pass gathers every block from all ranks. So before each one the ranks vote, and those that have
finished make idle passes until nobody has any left.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from groupwise.system.signals import signals_held


class Lockstep:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._in_pass = self._idling = False
        self._deliver: Callable[[], None] = lambda: None

    @contextmanager
    def phase(self, idle_pass: Callable[[], Any]) -> Iterator[None]:
        """All ranks enter together, and make only passes that gather what `idle_pass` does."""
        # An interrupt among collectives would strand the other ranks.
        with signals_held() as self._deliver:
            try:
                yield
            finally:
                if not self._in_pass:  # After an error within a pass, no rank can be helped.
                    self._idle(idle_pass)

    def begin_pass(self, *_: Any) -> None:
        if not self._idling:
            self._deliver()
            self._vote(True)
        self._in_pass = True

    def end_pass(self, *_: Any) -> None:
        self._in_pass = False

    def _idle(self, idle_pass: Callable[[], Any]) -> None:
        self._idling = True
        while self._vote(False):
            idle_pass()
        self._idling = False

    def _vote(self, more: bool) -> bool:
        votes = torch.tensor(int(more), device=self._device)
        dist.all_reduce(votes)
        return more or bool(votes)
