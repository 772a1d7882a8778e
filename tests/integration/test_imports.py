"""Data, rewards, tasks and statistics work without a tensor framework."""

import subprocess
import sys

import pytest

from tests import ROOT

SCRIPT = """
import sys, pytest
status = pytest.main(sys.argv[1:])
sys.exit(status or sorted({"torch", "mlx"} & sys.modules.keys()) or None)
"""
WITH_MODELS = (
    "backends",
    "cli/test_own_columns.py",
    "rewards/test_reward_models.py",
    "rollout/test_tool_results.py",
    "tasks/test_local_models.py",
    "test_benchmarks.py",
    "training/test_distillation.py",
)
WITH_TRANSFORMERS = (
    "algorithm/test_schedule.py",
    "data/test_layouts.py",
    "data/test_published.py",
    "rollout/test_channels.py",
    "rollout/test_constraints.py",
    "rollout/test_rendering.py",
    "rollout/test_tool_formats.py",
    "rollout/test_tool_protocol.py",
    "rewards/test_images.py",
    "rewards/test_rewards.py",
    "rewards/test_compat_rewards.py",
    "serve",
    "training/test_demonstrations.py",
)
"""Tokenizers, schedules and TRL's `trainer_state` come from it, and it imports PyTorch."""


@pytest.mark.slow
def test_the_tests_that_need_no_framework_import_none():
    others = [f"--ignore=tests/unit/{name}" for name in (*WITH_MODELS, *WITH_TRANSFORMERS)]
    command = [sys.executable, "-c", SCRIPT, "tests/unit", "-m", "not slow", *others]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
