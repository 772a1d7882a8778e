"""The `Server`: a listening socket, and uvicorn on a thread of its own."""

import socket
import threading
from typing import Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from groupwise.errors import UsageError
from groupwise.serve.app import App
from groupwise.serve.responder import FindResponder
from groupwise.system.ports import LOOPBACK

KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep a connection, so that none is closed just as a client uses it again."""
SHUTDOWN_SECONDS = 2


class _Connection(H11Protocol):
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # After a reset, uvicorn's timer would hold the connection for `KEEP_ALIVE_SECONDS`.
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()


class Server:
    """It holds its port from when it is made, and answers within a `with` block."""

    def __init__(
        self, find: FindResponder, name: str = "model", host: str = LOOPBACK, port: int = 0
    ) -> None:
        """`name` is the model's in responses. With port 0, the system chooses a free one."""
        family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"Cannot listen on {shown}:{port}: {error}. Give another --host or --port."
            ) from error
        # Connections inherit this. Without it, a body waits 40 ms for its headers' acknowledgement.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}"
        self._app = App(find, name)
        config = uvicorn.Config(
            self._app,
            loop="asyncio",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",  # The application logs its own failures.
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([self._socket],), name="groupwise-serve", daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Answer the calls that are open with status 503, and give up the port."""
        self._app.is_closing = self._uvicorn.should_exit = True
        if self._thread.is_alive():
            self._thread.join()
        self._socket.close()
