"""The MCP client, against a real server."""

import base64
import shlex
import socket
import sys
import time
from pathlib import Path

import pytest

from groupwise import Config, UsageError
from groupwise.rollout.episodes.toolbox import Toolbox
from groupwise.system.calls import Call
from tests import ROOT
from tests.helpers.ports import free_port
from tests.helpers.ranks import started

COMMAND = [sys.executable, f"{ROOT}/tests/helpers/mcp_server.py"]
VARIABLES = {
    "SHOP_DATABASE": "shop.db",
    "SHOP_TOKEN": "tok-shop-12345",
    "GROUPWISE_API_KEY": "sk-judge-12345",
    "TEACHER": "held for another server",
    "DB_PASSWORD": "postgres",
    "OTHER_URL": "postgres://ada:s3cret-12345@localhost/shop",
}


def caller(toolbox):
    """Returns a function that calls a tool, and gives its result or else its error."""

    def call(tool, /, **arguments):
        (function,) = (each.function for each in toolbox.shared if each.name == tool)
        result, error = Call(lambda: function(**arguments), 30, None).outcome()
        return error or result

    return call


@pytest.fixture(scope="module")
def call():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        command = "SHOP_TOKEN=${SHOP_TOKEN} REGION='far north' " + shlex.join(COMMAND)
        keys = {"gpu1:8000": "TEACHER"}
        judge = {"rewards": "judge", "rubric": "Polite.", "judge_url": "http://gpu1:8000/v1"}
        return caller(
            Toolbox(Config(mcp_server=command, api_key_env=keys, judge_model="j", **judge))
        )


def text(words):
    return {"type": "text", "text": words}


def resource(**contents):
    return {"type": "resource", "resource": {"uri": "file:///a", **contents}}


@pytest.mark.parametrize(
    ("content", "structured", "read"),
    [
        ([], {"total": 7}, '{"total": 7}'),
        ([text("One invoice")], {"total": 7}, 'One invoice\n{"total": 7}'),
        ([text('{ "total":7 }')], {"total": 7}, '{ "total":7 }'),
        ([], {"result": []}, '{"result": []}'),
        ([resource(text="Café")], None, "file:///a:\nCafé"),
        ([text("See"), resource(blob="YSxi", mimeType="text/csv")], None, "See\nfile:///a:\na,b"),
        ([resource(blob="iVBORw==", mimeType="audio/wav")], None, "file:///a:\n[audio/wav]"),
        (
            [{"type": "resource_link", "uri": "file:///a", "name": "a", "description": "Notes"}],
            *(None, "[a](file:///a): Notes"),
        ),
    ],
)
def test_the_model_reads_all_of_a_result_once(call, content, structured, read):
    assert call("echo", result={"content": content, "structuredContent": structured}) == read


def test_an_image_comes_as_a_content_part_between_the_lines_of_text(call):
    image = {"type": "image", "data": "iVBORw==", "mimeType": "image/png"}
    content = [text("See"), image, resource(blob=image["data"], mimeType="image/png")]
    read = call("echo", result={"content": content, "structuredContent": {"total": 7}})
    line = text("\n")
    assert read == [text("See"), line, image, line, image, line, text('{"total": 7}')]


def test_what_the_sdk_gives_twice_is_read_once(call):
    assert (call("squares", n=3), call("squares", n=1)) == ("0\n1\n4", "0")
    assert call("stock").count("rake") == 1


def test_an_error_keeps_its_structured_content(call):
    error = call("echo", result={"content": [], "structuredContent": {"code": 7}, "isError": True})
    assert (type(error), str(error)) == (RuntimeError, '{"code": 7}')


@pytest.mark.parametrize("code", [-32603, -32602, -32601, -32000, 7])
def test_a_servers_error_goes_to_the_model_and_the_session_goes_on(call, code):
    error = call("fail", code=code)
    assert (type(error), str(error)) == (RuntimeError, 'The ledger is locked {"retry": true}')
    assert call("squares", n=1) == "0"


def test_a_server_inherits_the_environment_and_only_the_keys_that_it_is_given(call):
    seen = {n: base64.b64decode(call("variable", name=n)).decode() for n in [*VARIABLES, "REGION"]}
    assert {name: value for name, value in seen.items() if value} == {
        "SHOP_DATABASE": "shop.db",
        "SHOP_TOKEN": "tok-shop-12345",
        "REGION": "far north",
    }


def test_a_server_that_lacks_its_key_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-shop-12345")
    Path("server.py").write_text("import os\nos.environ['SHOP_TOKEN']")
    with pytest.raises(UsageError, match=r"only by name.*SHOP_KEY=\$\{SHOP_KEY\}"):
        Toolbox(Config(mcp_server=f"{sys.executable} server.py"))


@pytest.mark.slow
def test_over_http_an_outage_is_not_the_models_error():
    port, deadline = free_port(), time.monotonic() + 60
    with started([*COMMAND, str(port)], "log"):
        while True:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert time.monotonic() < deadline, Path("log").read_text()
            time.sleep(0.1)
        call = caller(Toolbox(Config(mcp_server=f"http://127.0.0.1:{port}/mcp")))
        assert type(call("fail", code=-32603)) is RuntimeError
        Path("down").touch()
        assert type(call("stock")) is ConnectionError
        Path("down").unlink()
        assert call("squares", n=1) == "0"
        assert [type(call(tool)) for tool in ("die", "stock")] == [ConnectionError] * 2
