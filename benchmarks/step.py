"""Time a training step beside TRL: `python -m benchmarks.step`."""

import argparse
import json
import statistics
from itertools import product
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import floor
from benchmarks.job import isolated
from benchmarks.with_groupwise import PHASES
from benchmarks.workloads import MODEL, WORKLOADS
from groupwise import Config
from groupwise.data.order import draw
from groupwise.data.splits import training_problems


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    """Seconds and tokens per step for each trainer, on the same prompts and settings."""
    workload, steps, warm = WORKLOADS[name], arguments.steps, int(not arguments.cold)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def encode(messages: Any) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    problems, _ = training_problems(Config(data=arguments.data))
    rows = ((str(problem.prompt), str(problem.answer)) for problem in problems)
    prompts = [
        workload.prompt(rows, lambda messages: len(encode(messages)))
        for _ in range((warm + steps) * workload.prompts_per_step)
    ]
    recipe = workload.recipe(arguments.model, warm + steps)
    in_order = draw(prompts, 0, len(prompts), recipe["seed"])  # As Groupwise will shuffle them.

    def time_groupwise() -> dict[str, Any]:
        own = recipe | {"backend": arguments.backend, "dtype": arguments.dtype}
        return isolated(
            "benchmarks.with_groupwise:time_steps", recipe=own, prompts=prompts, warm=warm
        )

    # Groupwise goes before and after TRL, so that a machine whose speed drifts favours neither.
    speeds, runs, totals = floor.products(), [time_groupwise()], {}
    if not arguments.skip_trl:
        sizes = arguments.trl_micro_batch or [workload.trl_micro_batch]
        for dtype, size in product(floor.trl_dtypes(speeds), sizes):
            totals[f"TRL, {dtype}, micro-batch {size}"] = isolated(
                "benchmarks.with_trl:time_steps",
                recipe=recipe,
                prompts=in_order,
                micro_batch=size,
                dtype=dtype,
                warm=warm,
                continuous=arguments.trl_continuous_batching,
            )
        runs += [time_groupwise() for _ in range(warm)]
    speeds = {way: (speeds[way] + again) / 2 for way, again in floor.products().items()}
    ours = {key: statistics.fmean(run[key] for run in runs) for key in PHASES}
    totals[f"Groupwise, {runs[0]['dtype']}"] = ours | {
        "peak_bytes": max(run["peak_bytes"] for run in runs)
    }
    timed = list(map(encode, in_order[warm * workload.prompts_per_step :]))
    totals["Arithmetic floor"] = floor.seconds(
        arguments.model, timed, steps, ours["completion_tokens"], max(speeds.values())
    )
    per_step = {
        trainer: {key: value / (steps if key in PHASES else 1) for key, value in total.items()}
        for trainer, total in totals.items()
    }
    return {"workload": name, "device": floor.device_name(), "flops": speeds, "steps": per_step}


def show(measured: dict[str, Any]) -> None:
    results = measured["steps"]
    (ours,) = (result for trainer, result in results.items() if "Groupwise" in trainer)
    title = f"{measured['workload']}: seconds per step on {measured['device']}"
    table = Table("", "Sample", "Reference", "Update", "Step", "Tokens", "Peak GB", title=title)
    for trainer, result in results.items():
        step, phases = (
            result["step_seconds"],
            [result["sample_seconds"], result["reference_seconds"]],
        )
        table.add_row(
            trainer,
            *(f"{seconds:.1f}" for seconds in (*phases, step - sum(phases), step)),
            f"{result['completion_tokens']:.0f}",
            f"{result['peak_bytes'] / 1e9:.2f}" if "peak_bytes" in result else "",
        )
    Console(width=100).print(table)
    speeds = (f"{way} {speed / 1e9:.0f}" for way, speed in measured["flops"].items())
    print(f"The floor takes the fastest of these products, in GFLOP/s: {', '.join(speeds)}.")

    def per_token(result: dict[str, float]) -> float:
        return result["step_seconds"] / result["completion_tokens"]

    if peers := [per_token(result) for trainer, result in results.items() if "TRL" in trainer]:
        print(
            f"Groupwise is {min(peers) / per_token(ours):.2f} times as fast per completion token."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K, or a copy of it.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", choices=("auto", "pytorch", "mlx", "jax"), default="auto")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1, help="Timed after one that warms up.")
    parser.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="Groupwise's."
    )
    parser.add_argument(
        "--trl-micro-batch", nargs="+", type=int, help="Sizes to try; the best counts."
    )
    parser.add_argument("--trl-continuous-batching", action="store_true")
    parser.add_argument("--cold", action="store_true", help="No warm-up, and each trainer once.")
    parser.add_argument("--skip-trl", action="store_true")
    parser.add_argument("--json", action="store_true", help="Print a JSON line per workload.")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        results = measure(name, arguments)
        if arguments.json:
            print(json.dumps(results), flush=True)
        else:
            show(results)


if __name__ == "__main__":
    main()
