"""A task that a tiny model learns in seconds, and ways to compare runs on it."""

import statistics

ROWS = [{"prompt": f"Say {word}", "answer": 7} for word in ("it", "so", "that", "seven", "now")]
HELD_OUT = [{"prompt": f"Say {number}", "answer": 7} for number in range(10, 30)]


def digits(completions, **_):
    return [sum(map(str.isdigit, text)) / 4 for text in completions]


def assert_learned(run):
    rewards = [next(iter(step["rewards"].values())) for step in run.metrics]
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:4]) + 0.25


def without_timing(records):
    clocks = ("second", "memory")
    return [{k: v for k, v in r.items() if not any(c in k for c in clocks)} for r in records]


def assert_same_run(first, second):
    def contents(run):
        files = [*run.path.glob("*/*.safetensors"), *run.path.glob("*samples.jsonl")]
        return {file.relative_to(run.path): file.read_bytes() for file in files}

    assert len(contents(first)) >= 3
    assert contents(first) == contents(second)
    assert without_timing(first.metrics) == without_timing(second.metrics)
