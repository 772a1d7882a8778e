"""What a report holds and when it is written. tests/integration/test_report.py has the browser."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from groupwise.runs import report
from groupwise.runs.folder import RunFolder
from groupwise.runs.report import LIVE_MARK, has_mark, live
from groupwise.runs.report.browser import value_labels
from groupwise.runs.report.rewards import RewardTally
from tests.helpers.logs import Logs
from tests.helpers.reports import page_data

PAGE = Path("run/report.html")


def test_a_long_run_keeps_even_steps_and_says_so(cli, monkeypatch):
    logs = Logs()
    for step in range(1, 21):
        logs.step(step, {"P": [("a" * 400, 0), ("b" * 400, step)]})
    cli("report", "run")
    assert "To stay quick" not in PAGE.read_text()

    monkeypatch.setattr(report, "BUDGET", 8000)
    cli("report", "run")
    assert [group["step"] for group in page_data()["groups"][0]] == [1, 5, 9, 13, 17, 20]
    assert "only 6 of the\n20 groups" in PAGE.read_text()
    assert "mean 5.25," in PAGE.read_text()  # The rewards' figures are still of every sample.


def test_a_page_has_no_secret_and_no_way_out_of_its_data(cli, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-0123456789abcdef")
    text, logs = "</script><!-- \ud83d \0 sk-0123456789abcdef", Logs()
    logs.evaluation(0, {"P": (text, 0), "Q": ("7", 1)}, {"P": {text: text}})
    logs.step(1, {text: [(text, 0)]})
    cli("report", "run")
    assert page_data()["groups"][0][0]["prompt"] == "</script><!-- \ud83d \0 [key]"
    assert PAGE.read_text().count("</script>") == 2
    assert "sk-0123" not in PAGE.read_text()


def test_many_numbers_fall_into_ranges():
    assert value_labels([2, None, " a ", "", 2]) == ["2", "(blank)", "a", "(blank)", "2"]
    labels = value_labels([*map(str, range(20, 0, -1)), None])
    assert labels[::4] == ["17 to 20", "13 to 16", "9 to 12", "5 to 8", "1 to 4", "(blank)"]


@given(st.lists(st.integers(-30, 30)))
def test_a_number_lies_in_its_range(values):
    for value, label in zip(values, value_labels(values), strict=True):
        ends = label.split(" to ")
        assert int(ends[0]) <= value <= int(ends[-1])


def test_outliers_are_the_furthest_on_either_side():
    tally = RewardTally()
    for step, value in enumerate([*[0] * 200, 50, -70, 60, 55, *[0] * 200], 1):
        tally.add({"step": step, "rewards": {"r": value}})
    (view,) = tally.views(404, 0)
    assert [(value, s["step"]) for value, s in view.outliers] == [(-70, 202), (60, 203), (55, 204)]
    assert view.outlier_count == 4


@pytest.fixture
def running(monkeypatch):
    """A live report, and the clock that it reads."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(live, "time", SimpleNamespace(monotonic=lambda: clock.now))
    Logs().step(1, {"P": [("a", 0)]})
    return live.LiveReport(RunFolder("run"), SimpleNamespace(facts=lambda **_: None)), clock


@pytest.mark.parametrize(("cost", "pause"), [(0.01, 10), (3, 300)])
def test_writing_takes_at_most_a_hundredth_of_the_time(running, monkeypatch, cost, pause):
    (live_report, clock), starts = running, []

    def write(*_, **__):
        starts.append(clock.now)
        clock.now += cost

    monkeypatch.setattr(live, "write_report", write)
    for _ in range(4000):
        clock.now += 0.25
        live_report.refresh()
    gaps = [later - earlier for earlier, later in itertools.pairwise(starts)]
    assert starts[0] == 10
    assert gaps
    assert all(pause <= gap < pause + 0.5 for gap in gaps)


def test_a_page_is_live_until_the_run_ends_in_any_way(running, cli):
    live_report, clock = running
    clock.now = 10

    def interrupted():
        with live_report:
            live_report.refresh()
            cli("report", "run")
            cli("report", "run", "--output", "copy.html")
            assert has_mark(PAGE, LIVE_MARK)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert not has_mark(Path("copy.html"), LIVE_MARK)
    assert "This run has not finished" in PAGE.read_text()
    assert not has_mark(PAGE, LIVE_MARK)


def test_a_page_that_cannot_be_written_is_one_warning(running, caplog):
    live_report, clock = running
    PAGE.mkdir()
    for _ in range(2):
        clock.now += 10
        live_report.refresh()
    assert caplog.text.count("Could not write run/report.html") == 1
    PAGE.rmdir()
    live_report.conclude()
    assert PAGE.is_file()
