"""RL, a warm-up and distillation on BANKING77, each with the same time to train.

python -m benchmarks.stages --data FOLDER --teacher runs/banking77

Time is the process's own, so run it with OMP_NUM_THREADS=1. Evaluations are not counted.
"""

import argparse
import tempfile
import time
from typing import Any

import groupwise
from groupwise.runs.wording import describe_result


class Budget:
    """Stops a run once its steps have taken this many seconds."""

    def __init__(self, seconds: float) -> None:
        self.limit, self.spent, self._last = seconds, 0.0, time.process_time()

    def on_evaluation(self, _: Any) -> None:
        self._last = time.process_time()

    def on_step(self, metrics: dict[str, Any]) -> bool:
        self.spent += (now := time.process_time()) - self._last
        self._last = now
        return self.spent >= self.limit and not metrics.get("sft")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--sft-steps", type=int, default=36, help="These set the time for all.")
    arguments = parser.parse_args()
    shared = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": arguments.data}
    shared |= {"columns": "prompt=text,answer=category", "rewards": "exact_match"}
    shared |= {"system_prompt": "Name the intent of a bank's customer.", "eval_size": 300}
    shared |= {"max_completion_length": 20, "eval_max_completion_length": 20, "eval_every": 0}
    warm = {"sft_batch_size": 32, "sft_learning_rate": 1.5e-3, "sft_replay": 0}
    brief = warm | {"sft_steps": arguments.sft_steps * 2 // 3}
    rl = {"steps": 10_000, "learning_rate": 2e-4}
    taught = rl | {"teacher": arguments.teacher, "reward_weights": [0], "group_size": 2}
    taught |= {"prompts_per_step": 16}
    arms: dict[str, dict[str, Any]] = {
        "Warm-up alone": warm | {"sft_steps": arguments.sft_steps, "steps": 0},
        "RL alone": rl,
        "Warm-up, then RL": brief | rl,
        "Distillation alone": taught,
        "Warm-up, then distillation": brief | taught,
    }
    seconds = float("inf")
    for name, options in arms.items():
        with tempfile.TemporaryDirectory() as folder:
            budget = Budget(seconds)
            summary = groupwise.train(
                **shared, **options, output=folder, callbacks=[budget]
            ).summary
        seconds = min(seconds, budget.spent)
        print(f"{name}: {summary['steps']} steps in {budget.spent:.0f} s; ", end="")
        print(f"{describe_result(summary['after'])}. {summary['verdict']}", flush=True)


if __name__ == "__main__":
    main()
