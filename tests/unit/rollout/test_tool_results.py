"""What the model, the rewards and the logs get of a tool's result; and when an episode is done."""

import datetime
import json
import sqlite3

import numpy as np
import pytest

from groupwise.rollout.episodes import results as tool_results
from groupwise.rollout.episodes.results import for_log, for_reward
from groupwise.runs.folder import to_json
from tests.helpers import tiny
from tests.helpers.episodes import TEMPLATE, call, results, script

PROMPT = [{"role": "user", "content": "Look."}]


def result_message(name, result, limit):
    """As it is for a model that reads only text."""
    return tool_results.result_message(name, result, limit, lambda part: None)


def sqlite_rows():
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    return database.execute("select 7").fetchall()


RECORDS = [
    [{"type": "invoice", "total": 7}],
    [{"type": "lent", "days": 4}, {"type": "returned", "state": "bent"}],
    [{"type": "text", "text": "Hello", "author": "Ada"}],
    [{"type": "text", "text": "Hello"}, {"type": "invoice", "total": 7}],
    [{"type": "image", "name": "cat.png", "bytes": 7}],
    [{"type": ["a", "b"]}, {"type": None}],
    [("rake", 2), ("rake", 5)],
    [],
]


@pytest.mark.parametrize("records", RECORDS, ids=str)
def test_the_model_reads_records_whole_and_a_reward_gets_the_list(records):
    message = result_message("look", records, 4000)
    assert message["content"] == str(records)
    assert for_reward(message) == {"role": "tool", "name": "look", "content": records}


def test_content_parts_are_read_as_their_text():
    parts = [{"type": "text", "text": "A cat: "}, {"type": "image", "image": object()}]
    message = result_message("look", parts, 4000)
    assert (message["content"], for_reward(message)["content"]) == ("A cat: [image]", parts)


@pytest.mark.parametrize("value", [7, {"rows": [1]}, (1, 2), None, "[1]"], ids=repr)
def test_what_is_no_list_is_text_as_in_trl(value):
    assert for_reward(result_message("look", value, 4000))["content"] == str(value)


@pytest.mark.parametrize("value", ["x" * 99, list(range(99))], ids=["text", "list"])
def test_only_the_model_and_the_log_get_a_long_result_shortened(value):
    message = result_message("look", value, 40)
    assert for_reward(message) == {"role": "tool", "name": "look", "content": value}
    assert "characters left out" in message["content"]
    assert len(to_json(for_log(message))) < 160


def test_a_list_is_as_it_was_when_returned_for_every_reward():
    basket = [{"items": ["rake"]}]
    message = result_message("look", basket, 4000)
    basket[0]["items"].append("hoe")
    for_reward(message)["content"][0]["items"].clear()
    assert for_reward(message)["content"] == [{"items": ["rake"]}]


def test_no_reader_gets_a_key(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tok-12345abcde")
    message = result_message("look", [("user", {"key": "tok-12345abcde"})], 4000)
    assert "12345" not in str(message)
    assert for_reward(message)["content"] == [("user", {"key": "[key]"})]


@pytest.mark.parametrize(
    ("value", "logged"),
    [
        ([("rake", 2)], [["rake", 2]]),
        ([{datetime.date(2020, 1, 2): np.int64(3)}], [{"2020-01-02": 3}]),
        ([float("nan"), np.arange(2)], [None, [0, 1]]),
        ([b"\xff"], None),
    ],
)
def test_any_list_can_be_logged(value, logged):
    row = json.loads(to_json(for_log(result_message("look", value, 4000))))
    assert (row["content"], row.get("result")) == (str(value), logged)


@pytest.fixture
def play(monkeypatch):
    """A group whose episodes call `look` until they are stopped, or have had `max_turns`."""

    def run(**options):
        model = tiny.model(max_position_embeddings=4096)
        options = {"group_size": 2, "max_completion_length": 900, "max_turns": 3} | options
        trainer = tiny.trainer(model, tokenizer=tiny.tokenizer(TEMPLATE), **options)
        script(monkeypatch, lambda *_: call("look"))
        return trainer, trainer.generate([PROMPT])

    return run


@pytest.mark.parametrize("value", [RECORDS[0], sqlite_rows()], ids=["records", "uncopyable"])
def test_an_episode_gives_each_reader_its_form(play, value):
    seen = []

    def look() -> list:
        """Look it up."""
        return value

    def reward(completions):
        seen.extend(turns[1]["content"] for turns in completions)
        return [0, 1]

    trainer, groups = play(tools=[look], rewards=[reward])
    trainer.update(groups)
    assert seen == [value, value]
    assert results(tiny.tokenizer().decode(groups[0].completions[0].ids))[0] == str(value)


@pytest.mark.parametrize(
    "outcome",
    [
        "The manual says: signal only works in main thread.",
        ValueError("signal only works in main thread of the main interpreter"),
        {"error": "SQLite objects created in a thread can only be used in that same thread"},
        RuntimeError("There is no current event loop in thread 'look'"),
    ],
    ids=["quote", "raised", "returned error", "event loop"],
)
def test_a_tool_runs_once_whatever_it_says_of_threads(play, outcome):
    calls = []

    def look() -> str:
        """Look it up."""
        calls.append(outcome)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    play(tools=[look], max_turns=1)
    assert len(calls) == 2  # One for each episode.


class Looks:
    """Done after two looks, which it counts in a connection that is bound to its thread."""

    def reset(self):
        self.database = sqlite3.connect(":memory:")
        self.database.execute("create table looks (n)")

    def look(self) -> str:
        """Look it up."""
        self.database.execute("insert into looks values (1)")
        return "7"

    def _is_done(self):
        return self.database.execute("select count(*) from looks").fetchone()[0] == 2

    def get_reward(self):
        return 1


class Method(Looks):
    def episode_done(self) -> bool:
        """Whether it is over."""
        return self._is_done()


class Property(Looks):
    episode_done = property(Looks._is_done)


class Assigned(Looks):
    def reset(self):
        super().reset()
        self.episode_done = self._is_done


class Async(Looks):
    def look(self) -> str:
        """Look it up."""
        super().look()
        self.is_done = self._is_done()
        return "7"

    async def episode_done(self):
        return getattr(self, "is_done", False)


@pytest.mark.parametrize("environment", [Method, Property, Assigned, Async])
def test_episode_done_may_be_computed_and_is_no_tool(play, environment):
    transcript = play(environment=environment)[1][0].completions[0].transcript
    assert (transcript.ending, transcript.calls) == ("environment", {"look": 2})


def test_an_episode_done_that_raises_is_the_environments_failure(play):
    class Broken(Looks):
        episode_done = property(lambda self: self.missing)

    transcript = play(environment=Broken)[1][0].completions[0].transcript
    assert transcript.ending == "failure"
    assert "episode_done failed with AttributeError" in transcript.failure
