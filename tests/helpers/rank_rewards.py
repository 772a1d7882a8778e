"""Rewards for jobs of several ranks, which load them from this file."""

import os
import signal
import time
from pathlib import Path


def uneven(completions, prompts, log_metric, **_):
    """Most prompts give flat groups, so some steps leave a rank, or all, nothing to learn."""
    log_metric("scored", len(completions))
    if os.environ.get("RANK", "0") == "0":
        log_metric("on_rank_0_alone", 1)
    return [
        sum(map(ord, text)) % 5 if prompt.endswith(("it", "seven")) else 0.2
        for prompt, text in zip(prompts, completions, strict=True)
    ]


def faulty(completions, prompts, log_metric, trainer_state, **_):
    """The same, until the file `fault` names a rank, a step and what befalls it there."""
    if Path("fault").exists():
        rank, step, fault = Path("fault").read_text().split()
        if (rank, int(step)) == (os.environ.get("RANK"), trainer_state.global_step):
            Path("fault").rename("struck")
            Path("struck").touch()
            if fault == "raise":
                raise ValueError("the reward broke")
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(float(fault))
    return uneven(completions, prompts, log_metric)
