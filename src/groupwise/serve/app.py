"""The ASGI application: who may call, the limits on a request, and the routes."""

import asyncio
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from groupwise.errors import UsageError
from groupwise.serve.answer import Answer, ClientLeft
from groupwise.serve.apis.body import MOST_TEXT_BYTES, Body, Json
from groupwise.serve.apis.completions import ChatCompletion, Completion
from groupwise.serve.apis.messages import Messages
from groupwise.serve.apis.responses import Response as ResponsesBody
from groupwise.serve.calls import Refusal
from groupwise.serve.responder import FindResponder, Responder
from groupwise.system.ports import is_loopback

log = logging.getLogger(__name__)

MOST_BODY_BYTES = 32 * 10**6
"""For a model that takes images."""
MOST_OPEN_BYTES = 2 * 10**9
"""Of the bodies of all open calls, each of which holds its images until it is answered."""
BODY_SECONDS = 30
MOST_OPEN_CALLS = 512

APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ResponsesBody,
    "/v1/messages": Messages,
}
COUNT_TOKENS, MODELS = "/v1/messages/count_tokens", "/v1/models"


class App:
    def __init__(self, find: FindResponder, name: str) -> None:
        self._find, self._name, self._started = find, name, int(time.time())
        self._open_calls = self._open_bytes = 0
        self.is_closing = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        path = scope["path"].rstrip("/")
        is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in request.headers
        self._open_calls += 1
        responder = None
        try:
            with suppress(ClientLeft, ClientDisconnect):
                await self._route(request, path, send, responder := self._admit(request))
        except Exception as error:
            refusal = _as_refusal(error)
            if responder:
                responder.refused(refusal)
            body = (Messages if is_anthropic else Body).error(refusal)
            await _send_json(request, send, body, refusal.status)
        finally:
            self._open_calls -= 1

    async def _route(self, request: Request, path: str, send: Send, responder: Responder) -> None:
        is_model = path == MODELS or path.startswith(f"{MODELS}/")
        if not (is_model or path == COUNT_TOKENS or path in APIS):
            known = ", ".join([MODELS, *APIS])
            raise Refusal(f"There is no route {path!r:.100}. This server has {known}.", 404)
        if request.method != (method := "GET" if is_model else "POST"):
            raise Refusal(f"This route takes {method}.", 405)
        if is_model:
            model = self._model()
            listing = {"object": "list", "data": [model], "has_more": False}
            await _send_json(request, send, listing if path == MODELS else model)
            return
        api, refuses_images = APIS.get(path, Messages), responder.codec.refuses_images
        limit = MOST_TEXT_BYTES if refuses_images else MOST_BODY_BYTES
        with self._holding(min(limit, int(request.headers.get("content-length", limit)))):
            body = await asyncio.to_thread(api.parse, await _read(request, limit), refuses_images)
            if path == COUNT_TOKENS:
                encoded = await asyncio.to_thread(responder.codec.encode, body.call())
                await _send_json(request, send, {"input_tokens": len(encoded.input)})
            else:
                await self._answer(request, send, responder, body)

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        if self._open_bytes + size > MOST_OPEN_BYTES:
            raise Refusal(f"The open calls fill {MOST_OPEN_BYTES:,} bytes. Try again later.", 429)
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_bytes -= size

    def _admit(self, request: Request) -> Responder:
        """Return the responder for the request's key. Refuse what a web page may have sent."""
        headers = request.headers
        if "origin" in headers:
            raise Refusal("This server takes no calls from web pages.", 403)
        # A page can give its own host name the loopback address, and then send no Origin.
        if self._find(None) and not _names_loopback(headers.get("host", "")):
            raise Refusal("A server with no key must be addressed as localhost or 127.0.0.1.", 403)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        responder = next(filter(None, map(self._find, [*filter(None, keys), None])), None)
        if not responder:
            raise Refusal("The API key is missing or wrong.", 401, code="invalid_api_key")
        if self._open_calls > MOST_OPEN_CALLS:
            raise Refusal(f"{MOST_OPEN_CALLS} calls are open already. Try again later.", 429)
        return responder

    def _model(self) -> Json:
        """Return the model with both OpenAI's fields and Anthropic's."""
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        openai = {"object": "model", "created": self._started, "owned_by": "groupwise"}
        anthropic = {"type": "model", "created_at": created_at, "display_name": self._name}
        return {"id": self._name, **openai, **anthropic, "lifecycle": "active"}

    async def _answer(self, request: Request, send: Send, responder: Responder, body: Body) -> None:
        call = body.call()
        submission = await asyncio.to_thread(responder.submit, call)
        left = asyncio.create_task(_until_disconnected(request))
        is_closing = partial(getattr, self, "is_closing")
        answer = Answer(self._name, call, responder.codec, submission, left, is_closing)
        try:
            if body.stream:
                await answer.begin()
                await _send_events(send, body, answer)
            else:
                await answer.finish()
                await _send_json(request, send, body.response(answer))
        finally:
            left.cancel()
            answer.close()


def _names_loopback(host: str) -> bool:
    with suppress(ValueError):
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    return False


async def _read(request: Request, limit: int) -> bytes:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":  # A page's form can send the other types without asking.
        raise Refusal("Send JSON, with the header Content-Type: application/json.", 415)
    too_large = Refusal(f"The body is over {limit:,} bytes. Shorten it.", 413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
    except TimeoutError:
        raise Refusal(f"The body did not arrive within {BODY_SECONDS} seconds.", 408) from None
    return bytes(data)


async def _until_disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UsageError):
        return Refusal(str(error))
    log.error("A call has failed.", exc_info=error)
    return Refusal(f"The server has failed with {type(error).__name__}. See its log.", 500)


async def _send_json(request: Request, send: Send, body: Json, status: int = 200) -> None:
    response = Response(json.dumps(body), status, media_type="application/json")
    await response(request.scope, request.receive, send)


async def _send_events(send: Send, body: Body, answer: Answer) -> None:
    async def write(text: str, *, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    last = "data: [DONE]\n\n" if body.ends_with_done else ""
    try:
        async for event in body.events(answer):
            await write(_event(event))
    except ClientLeft:
        return
    except Exception as error:
        last = _event(body.error(_as_refusal(error)))
    await write(last, is_last=True)


def _event(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
