"""The search that gives TRL its best settings, and what `make gpu` does without a GPU."""

import pytest
import torch

from benchmarks.trl_search import Attempt, Setting, fastest, search


def device(seconds, most):
    """A device that holds `most` rows, or eight times as many with checkpointing."""

    def attempt(setting):
        size, checkpointing = setting
        share = size / most / (8 if checkpointing else 1)
        cost = seconds(size) * (1.3 if checkpointing else 1)
        return Attempt(*setting, cost, share) if share <= 1 else None

    return attempt


@pytest.mark.parametrize(
    ("seconds", "most", "best"),
    [
        (lambda size: 1 + size / 100, 99, Setting(1)),
        (lambda size: 1 / size + size / 64, 99, Setting(8)),
        (lambda size: 1 / size, 99, Setting(32)),
        (lambda size: 1 / size, 2, Setting(16, True)),
        (lambda size: 1 + 0.1 / size, 2, Setting(2)),
        (lambda size: 1 / size, 0.5, Setting(4, True)),
        (lambda size: 1 / size, 0.1, None),
    ],
)
def test_the_search_finds_the_fastest_setting_that_fits(seconds, most, best):
    assert fastest(search(32, device(seconds, most))) == best


def test_the_search_is_short_where_size_gains_nothing():
    assert len(search(32, device(lambda size: 1 + size / 100, 99))) == 4


def test_room_can_be_left_for_vllm():
    assert fastest(search(32, device(lambda size: 1 + 1 / size, 32)), 0.65) == Setting(16)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_gpu_report_refuses_without_one(monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr("sys.argv", ["gpu"])
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        gpu.main()


def test_the_gpu_report_outlives_a_part_that_fails_in_its_own_process(monkeypatch):
    from benchmarks import gpu

    def measure(workload, _):
        raise OSError(f"No data for {workload}")

    monkeypatch.setattr(gpu, "isolated", lambda *_, **__: {})
    monkeypatch.setattr(gpu.step, "measure", measure)
    report = gpu.Report()
    report.benchmark("7B", ["standard", "long"], "data")
    assert report.failures == [
        "7B, standard ended with: No data for standard",
        "7B, long ended with: No data for long",
    ]
