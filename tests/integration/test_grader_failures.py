"""A run goes on past a grader that fails, and counts what it left out."""

from pathlib import Path

from groupwise.errors import GraderError

KEY = "sk-0123456789"


def test_a_servers_refusal_is_saved_without_the_key(serve, train, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)
    url, requests = serve(lambda body: (400, {}, f"No, {body['key']}"))
    run = train(rewards="solution", judge_url=url, api_key_env="MY_KEY", steps=1, eval_data=None)
    assert requests[0]["key"] == f"Bearer {KEY}"
    assert run.metrics[0]["grader_failures"] > 0
    saved = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"[key]" in saved
    assert KEY.encode() not in saved + capsys.readouterr().out.encode()


def test_a_checker_that_dies_or_times_out_is_counted(train, monkeypatch):
    def compare(answer, *_):
        if int(answer[-1]) % 2:
            raise GraderError("It died.")
        return "timeout"

    monkeypatch.setattr("groupwise.rewards.builtin.compare", compare)
    monkeypatch.setattr(
        "groupwise.rewards.builtin.read_answer", lambda text, *_, **__: str(sum(text.encode()))
    )
    (step,) = train(steps=1, eval_data=None, rewards="accuracy").metrics
    assert step["grader_failures"] + step["grader_timeouts"] == 8 > step["grader_failures"] > 0
