"""The progress lines of a run."""

from types import SimpleNamespace

from groupwise.runs import display


def test_a_phases_time_to_go_leaves_out_the_time_that_its_prompts_took(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(display, "time", clock)
    monkeypatch.setattr(display, "HEARTBEAT_SECONDS", 0)
    advance = display.Display().phase("Evaluating")
    for now, fraction in ((60, 0.02), (62, 0.51)):
        clock.monotonic = lambda now=now: now
        advance(100, fraction)
    first, second = capsys.readouterr().out.splitlines()
    assert "to go" not in first
    assert second.endswith("about 2s to go")
