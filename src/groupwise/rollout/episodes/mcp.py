"""The tools of an MCP server, through the official client."""

import asyncio
import base64
import json
import os
import re
import sys
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from typing import Any, TextIO

from groupwise.config.address import Address
from groupwise.errors import UsageError, first_line, require
from groupwise.rollout.episodes.tool import Tool
from groupwise.system.calls import event_loop
from groupwise.system.secrets import is_secret_variable, redact

CLOSE_SECONDS = 5.0
VARIABLES_HINT = (
    " Keys reach the server only by name, as in mcp_server='SHOP_KEY=${SHOP_KEY} python server.py'."
)

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")
_HTTP_FAILURES = ("Server returned an error response", "Not Found", "Session terminated")
"""The client reports an HTTP error status as a JSON-RPC error with one of these messages."""


class McpServer:
    def __init__(
        self, address: str, timeout: float | None, key_names: Collection[str] = ()
    ) -> None:
        """`key_names` are the environment variables that hold other servers' keys."""
        require("mcp", extra="mcp", purpose="mcp_server")
        address = Address(address, "mcp_server")
        is_url = (url := address.reveal()).startswith(("http://", "https://"))
        self.hint = "" if is_url else VARIABLES_HINT
        """What to add to a message that says that the server does not work."""
        self._closing, ready = asyncio.Event(), Future[list[Any]]()
        holding = self._hold(url if is_url else _command(address.words(), key_names), ready)
        self._session = asyncio.run_coroutine_threadsafe(holding, event_loop())
        try:
            listed = ready.result(timeout)
        except Exception as error:
            self._session.cancel()
            raise UsageError(
                f"Cannot reach the MCP server: {_cause(error)}. Check mcp_server, or raise "
                f"tool_timeout if it is slow to start.{self.hint}"
            ) from None  # The cause may quote the URL.
        self.tools = [Tool(_schema(tool), partial(self._call, tool.name)) for tool in listed]

    def close(self) -> None:
        event_loop().call_soon_threadsafe(self._closing.set)
        with suppress(Exception):
            self._session.result(CLOSE_SECONDS)

    async def _hold(self, server: Any, ready: "Future[list[Any]]") -> None:
        """Keep the session open until `close`, since one task has to both enter and leave it.

        `server` is a URL, or the client's `StdioServerParameters`.
        """
        from mcp import Client, stdio_client

        stack = ExitStack()
        try:
            transport = server
            if not isinstance(server, str):
                transport = stdio_client(server, stack.enter_context(_redacted_stderr()))
            async with Client(transport) as self._client:
                page = await self._client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    tools += (page := await self._client.list_tools(cursor=page.next_cursor)).tools
                ready.set_result(tools)
                await self._closing.wait()
        except Exception as error:
            if not ready.done():
                ready.set_exception(error)
        finally:
            stack.close()

    async def _call(self, name: str, /, **arguments: Any) -> str | list[dict[str, str]]:
        """Return a tool's result as text or, if it has an image, as content parts.

        Raises `ConnectionError` if the server gave no answer.
        """
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

        try:
            result = await self._client.call_tool(name, arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise ConnectionError(f"the MCP server has gone: {_cause(error)}") from None
        except Exception as error:
            if isinstance(error, MCPError) and error.message not in _HTTP_FAILURES:
                data = "" if error.data is None else f" {_json(error.data)}"
                raise RuntimeError(redact(error.message + data)) from None
            raise ConnectionError(f"the MCP server gave no valid reply: {_cause(error)}") from None
        texts, images = redact(_result_texts(result)), list(map(_block_image, result.content))
        if result.is_error:
            raise RuntimeError("\n".join(texts))
        return list(_parts(texts, images)) if any(images) else "\n".join(texts)


def _command(words: list[str], key_names: Collection[str]) -> Any:
    """Return how to start a server. As in a shell, leading `NAME=value` words set variables.

    The specification has such a server read its credentials from the environment. It inherits
    ours, but no secret that its command does not name, since a key is for one server only.
    """
    from mcp import StdioServerParameters

    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in key_names and not is_secret_variable(name, value)
    }
    while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
        variables[assignment[1]], words = assignment[2], words[1:]
    if not words:
        raise UsageError("mcp_server has no command. Give one, or a URL.")
    return StdioServerParameters(command=words[0], args=words[1:], env=variables)


def _result_texts(result: Any) -> list[str]:
    """Return a result's content blocks, and its `structuredContent` unless they already hold it."""
    texts = list(map(_block_text, result.content))
    if (structured := result.structured_content) is None:
        return texts
    values = list(map(_parsed, texts))
    # The Python SDK wraps what is no object as {"result": ...}, and writes a block for each item.
    given = [*values, *({"result": value} for value in (texts, values, *texts, *values))]
    return texts if texts and structured in given else [*texts, _json(structured)]


def _parts(texts: list[str], images: list[dict[str, str] | None]) -> Iterator[dict[str, str]]:
    """Yield each block as its image if it is one, and otherwise as a line of text."""
    for number, (text, image) in enumerate(zip_longest(texts, images)):
        if number:
            yield {"type": "text", "text": "\n"}
        yield image or {"type": "text", "text": text}


def _block_image(block: Any) -> dict[str, str] | None:
    """Return the image that a block is, or embeds as a resource, as a content part."""
    if block.type == "image":
        return {"type": "image", "data": block.data, "mimeType": block.mime_type}
    resource = getattr(block, "resource", None)
    if resource and hasattr(resource, "blob") and resource.mime_type in _IMAGE_TYPES:
        return {"type": "image", "data": resource.blob, "mimeType": resource.mime_type}
    return None


def _block_text(block: Any) -> str:
    """Return a content block as text. Binary content is only named."""
    if block.type == "text":
        return str(block.text)
    if block.type == "resource_link":
        return ": ".join(filter(None, [f"[{block.name}]({block.uri})", block.description]))
    if block.type != "resource":
        return f"[{block.type}]"
    resource = block.resource
    if (text := getattr(resource, "text", None)) is None:
        try:
            text = base64.b64decode(resource.blob).decode()
        except ValueError:
            text = f"[{resource.mime_type or 'binary data'}]"
    return f"{resource.uri}:\n{text}"


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _redacted_stderr() -> TextIO:
    """Return a pipe to standard error that takes out secrets, since a server may log its own."""
    reading, writing = os.pipe()

    def relay() -> None:
        with open(reading, encoding="utf-8", errors="replace") as lines:
            for line in lines:
                with suppress(OSError, ValueError):  # With no reader, the server would block.
                    sys.stderr.write(redact(line))

    threading.Thread(target=relay, daemon=True).start()
    return open(writing, "w", encoding="utf-8")


def _schema(tool: Any) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description or ""}
    return redact({"type": "function", "function": function | {"parameters": tool.input_schema}})


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return first_line(error).rstrip(".")
