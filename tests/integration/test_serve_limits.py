"""Bad, huge, abandoned and foreign requests; keys; and the command as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import anthropic
import httpx
import openai
import psutil
import pytest

import groupwise
from groupwise.serve import app, service
from groupwise.serve.server import Server
from tests.helpers import tiny
from tests.helpers.serving import clients, served

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, JSON = "/v1/chat/completions", {"content-type": "application/json"}
SHORT = {"messages": HELLO, "max_tokens": 2}


@pytest.fixture(scope="module")
def api():
    config = tiny.config(tiny.model(max_position_embeddings=10**9), temperature=0)
    with served(config) as running, httpx.Client(base_url=running.url, trust_env=False) as http:
        running.http = http
        yield running


@pytest.fixture
def endless(api, monkeypatch):
    """The model never stops, and writes slowly. This is the list of the requests submitted."""
    requests, submit = [], api.sampler.submit

    def slowly(input, params):
        params = replace(params, stop=tiny.stop_below(0))
        requests.append(submit(input, params, lambda *_: time.sleep(0.005)))
        return requests[-1]

    monkeypatch.setattr(api.sampler, "submit", slowly)
    return requests


def until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def send(url, body, length=None):
    """A connection that has sent a request, and read nothing."""
    address, data = httpx.URL(url), json.dumps(body).encode()
    connection = socket.create_connection((address.host, address.port), timeout=10)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(data)}\r\n\r\n".encode() + data)
    return connection


def said(content, **more):
    return {"messages": [{"role": "user", "content": content} | more]}


BAD_CALL = {"id": "1", "function": {"name": "f", "arguments": "{"}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, b"", "not valid JSON"),
        (CHAT, b'{"messages": "\xff"}', "not valid JSON"),
        (CHAT, b"[" * 100_000, "not valid JSON"),
        (CHAT, said("\ud800"), "not valid JSON"),
        (CHAT, SHORT | {"temperature": float("nan")}, "not valid JSON"),
        (CHAT, [], "must be an object"),
        (CHAT, {"messages": []}, "messages is not valid"),
        (CHAT, said("Hi", role="robot"), "messages.0.role"),
        (CHAT, said([{"type": "image_url"}]), "it has an image, but LlamaForCausalLM reads only"),
        (CHAT, said([{"type": "input_audio"}]), "only text and images are supported"),
        (CHAT, said("", role="assistant", tool_calls=[BAD_CALL]), "function.arguments"),
        (CHAT, SHORT | {"max_tokens": 0}, "max_tokens"),
        (CHAT, SHORT | {"n": 10**6}, "less than or equal to 128"),
        (CHAT, SHORT | {"stop": [""]}, "stop.0"),
        (CHAT, SHORT | {"tool_choice": "required"}, "which tools lacks"),
        (CHAT, SHORT | {"tools": [{"type": "custom"}]}, "tools.0.type"),
        (CHAT, SHORT | {"max_tokens": 10**9, "stream": True}, "but the limit is"),
        ("/v1/completions", {"prompt": [10**6]}, "token ids go from 0 to"),
        ("/v1/completions", {"prompt": ["a", "b"]}, "separately"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
        ("/v1/messages", said([{"type": "image"}]), "reads only text"),
        ("/v1/messages", said([{"type": "document"}]), "'document'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault_and_the_next_is_served(api, path, body, cause):
    data = body if isinstance(body, bytes) else json.dumps(body)
    refused = api.http.post(path, content=data, headers=JSON)
    assert refused.status_code == 400
    assert cause in refused.json()["error"]["message"]
    assert api.http.post(CHAT, json=SHORT).status_code == 200


def test_unknown_routes_and_methods(api):
    assert CHAT in api.http.post("/chat/completions", json=SHORT).json()["error"]["message"]
    assert api.http.get(CHAT).status_code == 405


def test_a_huge_or_stalled_body_is_refused_without_being_waited_for(api, monkeypatch):
    with send(api.url, SHORT, length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 10**6 for _ in range(5))
    assert api.http.post(CHAT, content=chunks, headers=JSON).status_code == 413
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    with send(api.url, SHORT, length=1000) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "rebound.example:8000"}, 403),
        ({"host": "127.0.0.1.rebound.example"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"host": "localhost:9"}, 200),
        ({"host": "[::1]:9"}, 200),
    ],
)
def test_a_web_page_cannot_use_a_server_that_has_no_key(api, headers, status):
    answered = api.http.post(CHAT, content=json.dumps(SHORT), headers=JSON | headers)
    assert answered.status_code == status
    assert "access-control-allow-origin" not in answered.headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled(api, endless, stream):
    with send(api.url, {"messages": HELLO, "max_tokens": 10**4, "n": 2, "stream": stream}):
        until(lambda: len(endless) == 2 and endless[1].ids)
    until(lambda: all(request.cancelled() for request in endless))


@pytest.mark.parametrize(
    ("module", "limit"), [(service, "MOST_REQUESTS"), (app, "MOST_OPEN_CALLS")]
)
def test_a_full_queue_refuses_until_there_is_room(api, endless, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with send(api.url, {"messages": HELLO, "max_tokens": 10**4}):
        until(lambda: endless)
        assert api.http.post(CHAT, json=SHORT).json()["error"]["type"] == "rate_limit_error"
    until(lambda: api.http.post(CHAT, json=SHORT).status_code == 200)


def test_a_stream_comes_in_pieces_and_a_failure_ends_it_but_not_the_server(api, endless, caplog):
    request = {"model": "any", "messages": HELLO, "max_tokens": 10**4, "stream": True}
    pieces = api.openai.chat.completions.create(**request)
    assert [next(pieces).choices[0].finish_reason for _ in range(3)] == [None] * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api.sampler.scheduler.runner, "decode", lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match="failed with ZeroDivisionError"):
            list(pieces)
    assert "division by zero" in caplog.text
    assert api.http.post(CHAT, json=SHORT).status_code == 200


def test_a_responder_is_found_by_key_and_learns_what_reached_the_client(api, endless):
    closed = []

    class Recording:
        codec, refused = api.service.codec, api.service.refused

        def submit(self, call):
            return replace(api.service.submit(call), on_close=closed.append)

    with ThreadPoolExecutor(1) as pool, Server({"right": Recording()}.get) as server:
        wrong, right = clients(server.url, "wrong"), clients(server.url, "right")
        with pytest.raises(openai.AuthenticationError):
            wrong.openai.models.list()
        with pytest.raises(anthropic.AuthenticationError):
            wrong.anthropic.messages.create(model="any", **SHORT)
        made = right.anthropic.messages.create(model="any", **SHORT)
        assert [[reply.text for reply in replies] for replies in closed] == [[made.content[0].text]]

        create, long = right.openai.chat.completions.create, SHORT | {"max_tokens": 10**4}
        with pytest.raises(openai.APITimeoutError):
            create(model="any", timeout=0.1, **long)
        until(lambda: closed[1:] == [None])
        open_call = pool.submit(create, model="any", **long)
        until(lambda: len(endless) == 3)
    assert open_call.exception().status_code == 503
    assert closed[1:] == [None, None]


def test_another_address_needs_a_key_and_a_taken_port_is_named(cli, model_folder, monkeypatch):
    monkeypatch.delenv("GROUPWISE_SERVE_KEY", raising=False)
    monkeypatch.setattr("groupwise.cli.serve.require_extra", pytest.fail)  # Nothing may listen.
    for host in ("0.0.0.0", "::", ""):
        refused = cli("serve", "--model", model_folder, "--host", host)
        assert (refused.status, "GROUPWISE_SERVE_KEY" in refused.err) == (2, True)
    monkeypatch.setattr("groupwise.cli.serve.require_extra", lambda purpose: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = cli("serve", "--model", model_folder, "--port", taken.getsockname()[1])
    assert (refused.status, "another --host or --port" in refused.err) == (2, True)


def test_without_the_extra_the_command_says_what_to_install(cli, model_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    refused = cli("serve", "--model", model_folder)
    assert (refused.status, "serve extra" in refused.err) == (2, True)


@contextmanager
def command(model, key=""):
    argv = [sys.executable, "-m", "groupwise", "serve", "--model", model, "--port", "0"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        argv, env=os.environ | {"GROUPWISE_SERVE_KEY": key}, **streams
    ) as process:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            yield process, line.partition(" at ")[2].partition("/v1")[0]
        finally:
            process.kill()


@pytest.mark.slow
def test_a_run_is_served_as_generate_answers_and_sigterm_ends_it(train):
    run = train(system_prompt="Be brief.", prompt_template="Q: {prompt}", steps=2)
    with command(str(run.path), "a-long-key-0123456789") as (process, url):
        with pytest.raises(openai.AuthenticationError):
            clients(url, "wrong").openai.models.list()
        create = clients(url, "a-long-key-0123456789").openai.chat.completions.create
        made = create(model="any", messages=HELLO)
        assert made.choices[0].message.content == groupwise.generate(run, "Hello")
        assert made.usage.prompt_tokens == len("$s:Be brief.$u:Q: Hello$a:")
        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 0
        assert "Traceback" not in process.stderr.read()


@pytest.mark.slow
def test_ten_thousand_requests_leave_memory_flat_and_ctrl_c_ends_the_server(model_folder):
    def client(first, count):
        for number in range(first, first + count):
            kind = number % 10
            # This tokenizer takes a prompt for one word, and caches 10,000 short words.
            body = said(f"{number:256}") | {"max_tokens": 2, "stream": kind < 3}
            with send(url, body | {"n": -1} if kind == 8 else body) as connection:
                if kind != 9:  # That one leaves at once.
                    status = connection.recv(4096)[9:12]
                    statuses.append(status == (b"400" if kind == 8 else b"200"))

    def memory_after(first, count):
        share = count // 20
        threads = [
            threading.Thread(target=client, args=(first + n * share, share)) for n in range(20)
        ]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return psutil.Process(process.pid).memory_info().rss

    statuses = []
    with command(model_folder) as (process, url):
        warm, last = memory_after(0, 2000), memory_after(2000, 8000)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 0
        assert "Traceback" not in process.stderr.read()
    print(f"Resident: {warm / 1e6:.1f} MB after 2,000 requests, {last / 1e6:.1f} after 10,000.")
    assert statuses == [True] * 9000
    assert last - warm < 3e6  # A request that stayed would hold over 2 KB, or 16 MB in all.
