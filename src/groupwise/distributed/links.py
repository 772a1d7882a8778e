"""A connection from rank 0 to each other rank, beside the framework's own.

A collective tells nothing until all ranks have joined it, and NCCL's may wait for a dead rank for
ever. These carry errors and progress at any moment, and close when a process or a host is gone.
"""

import io
import os
import pickle
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NoReturn

from groupwise.errors import JobFailure, UsageError, first_line, printable
from groupwise.system.images import BadImage, content_of, data_url, file_of
from groupwise.system.placement import Placement
from groupwise.system.ports import LOOPBACK
from groupwise.types import Image

CONNECT_SECONDS = 60
_SILENT_HOST = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 25_000,
}
"""The kernel answers these probes, so a rank that is only busy is never taken for dead."""

Broadcast = Callable[[Any], Any]
"""Returns, on every rank, what rank 0 gave."""


class Link:
    """One end of a connection between ranks. One thread may receive while any number send."""

    def __init__(self, stream: socket.socket) -> None:
        stream.settimeout(None)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _SILENT_HOST.items():
            if hasattr(socket, name):
                stream.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.connection: Connection[Any, Any] = Connection(stream.detach())
        self._sending = threading.Lock()
        # A reward's forked helper would keep it open after this rank's death.
        os.register_at_fork(after_in_child=self.connection.close)

    def send(self, kind: str, content: Any = None) -> None:
        """Send a message. If the other end has gone, this is silent, and `receive` reports it."""
        try:
            with self._sending:
                self.connection.send((kind, content))
        except OSError:
            pass

    def receive(self) -> tuple[str, Any]:
        """Return the next message's kind and content. Once the link closes, it is "gone"."""
        try:
            kind, content = self.connection.recv()
        except (EOFError, OSError):
            return "gone", None
        return kind, content


def connect(place: Placement, broadcast: Broadcast) -> list[Link]:
    """Return the links to all other ranks on rank 0, and the link to rank 0 on any other."""
    one_host = place.local_size == place.size
    try:
        if place.rank:
            port, key = broadcast(None)
            address = LOOPBACK if one_host else place.leader_host, port
            link = Link(socket.create_connection(address, CONNECT_SECONDS))
            answer_challenge(link.connection, key)
            deliver_challenge(link.connection, key)
            link.send("rank", place.rank)
            return [link]
        with socket.create_server((LOOPBACK if one_host else "", 0), backlog=place.size) as server:
            server.settimeout(CONNECT_SECONDS)
            _, key = broadcast((server.getsockname()[1], secrets.token_bytes(32)))
            return _admit(server, key, place.size - 1)
    except (OSError, EOFError) as error:
        raise JobFailure(
            f"The ranks cannot reach rank 0 at {place.leader_host}: {first_line(error)}. Let the "
            "hosts connect to each other on any port, over IPv4."
        ) from error


def _admit(server: socket.socket, key: bytes, count: int) -> list[Link]:
    """Accept `count` ranks that prove they have the key, and return their links in rank order."""
    links: dict[int, Link] = {}
    while len(links) < count:
        link = Link(server.accept()[0])
        try:  # Messages are pickles, so nothing is read from one who lacks the key.
            deliver_challenge(link.connection, key)
            answer_challenge(link.connection, key)
        except (AuthenticationError, EOFError, OSError):
            link.connection.close()
        else:
            links[link.receive()[1]] = link
    return [links[rank] for rank in sorted(links)]


class _PicklerForOtherHosts(pickle.Pickler):
    """Sends each image's bytes, since another host may not have its file."""

    def reducer_override(self, item: Any) -> Any:
        if type(item) is not Image or item.source.startswith("data:"):
            return NotImplemented
        return _received_image, (astuple(item), file_of(item))


def _received_image(fields: tuple[Any, ...], content: bytes) -> Image:
    """Keep the path where this host has the same file there, as a reward may go by its name."""
    image = Image(*fields)
    with suppress(BadImage):
        if content_of(image.source) == content:
            return image
    return replace(image, source=data_url(content))


def pack(value: Any, *, leaves_host: bool = False) -> bytes:
    pickler = _PicklerForOtherHosts if leaves_host else pickle.Pickler
    try:
        pickler(packed := io.BytesIO()).dump(value)
        return packed.getvalue()
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"A row's column or a reward's log cannot pass between ranks: {first_line(error)}. "
            "Keep them to plain data."
        ) from error


def abandon(cause: str | None) -> NoReturn:
    """End this process now. Its main thread may be in a collective that will never return."""
    if cause:
        print(f"Error: {printable(cause)}", file=sys.stderr, flush=True)
    os._exit(1)
