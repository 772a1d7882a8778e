"""Groupwise's own `train`, timed by phase."""

import tempfile
from typing import Any

import groupwise
from benchmarks import floor
from benchmarks.workloads import never_flat

PHASES = ("sample_seconds", "reference_seconds", "step_seconds", "completion_tokens")


def time_steps(recipe: dict[str, Any], prompts: list[Any]) -> dict[str, float]:
    """Train for one epoch on `prompts`, and return totals over the steps."""
    speed = floor.flops()
    with tempfile.TemporaryDirectory() as folder:
        run = groupwise.train(**recipe, data=prompts, rewards=[never_flat], output=folder)
        totals = {key: sum(step[key] for step in run.metrics) for key in PHASES}
    return totals | {"flops": (speed + floor.flops()) / 2}
