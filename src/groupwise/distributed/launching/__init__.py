"""One command for a whole host: split its devices, run the servers and the trainer, stop both."""

from groupwise.distributed.launching.launcher import launch
from groupwise.distributed.launching.split import split_for

__all__ = ["launch", "split_for"]
