"""Ports for the servers that tests start."""

import itertools
import os
import socket
from contextlib import suppress

# Below those that the system hands out, any of which a connection may take before the server has
# bound it; and in a block for each process, so that two workers do not choose the same.
_FIRST = 10_000 + os.getpid() % 200 * 100
_candidates = itertools.cycle(range(_FIRST, _FIRST + 100))


def free_port():
    for port in itertools.islice(_candidates, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"The 100 ports from {_FIRST} are all taken.")
