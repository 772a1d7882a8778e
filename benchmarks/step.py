"""Time a training step beside TRL: `python -m benchmarks.step`."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import floor
from benchmarks.job import isolated
from benchmarks.workloads import MODEL, WORKLOADS
from groupwise import Config
from groupwise.data.problems import training_problems


def measure(name: str, arguments: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Seconds and tokens per step for each trainer, on the same prompts and settings."""
    workload, steps = WORKLOADS[name], arguments.steps
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def encode(messages: Any) -> list[int]:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    problems, _ = training_problems(Config(data=arguments.data))
    rows = ((str(problem.prompt), str(problem.answer)) for problem in problems)
    prompts = [
        workload.prompt(rows, lambda messages: len(encode(messages)))
        for _ in range(steps * workload.prompts_per_step)
    ]
    recipe = workload.recipe(arguments.model, steps) | {"backend": arguments.backend}
    job = {"recipe": recipe, "prompts": prompts}

    # Groupwise goes before and after TRL, so that a machine whose speed drifts favours neither.
    runs = [isolated("benchmarks.with_groupwise:time_steps", **job)]
    totals = {}
    if not arguments.skip_trl:
        for size in arguments.trl_micro_batch or [workload.trl_micro_batch]:
            totals[f"TRL, micro-batch {size}"] = isolated(
                "benchmarks.with_trl:time_steps",
                **job,
                micro_batch=size,
                continuous=arguments.trl_continuous_batching,
            )
        runs.append(isolated("benchmarks.with_groupwise:time_steps", **job))
    ours = {key: sum(run[key] for run in runs) / len(runs) for key in runs[0]}
    totals["Groupwise"] = ours | {"peak_bytes": max(run["peak_bytes"] for run in runs)}
    totals["Arithmetic floor"] = floor.seconds(
        arguments.model, list(map(encode, prompts)), steps, ours["completion_tokens"], ours["flops"]
    )
    constant = ("peak_bytes", "flops")
    return {
        trainer: {key: value / (1 if key in constant else steps) for key, value in total.items()}
        for trainer, total in totals.items()
    }


def show(name: str, results: dict[str, dict[str, float]]) -> None:
    ours = results["Groupwise"]
    title = f"{name}: seconds per step, on a machine that does {ours['flops'] / 1e9:.0f} GFLOP/s"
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
    parser.add_argument("--backend", choices=("auto", "pytorch", "mlx"), default="auto")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument(
        "--trl-micro-batch", nargs="+", type=int, help="Sizes to try; the best counts."
    )
    parser.add_argument("--trl-continuous-batching", action="store_true")
    parser.add_argument("--skip-trl", action="store_true")
    parser.add_argument("--json", action="store_true", help="Print a JSON line per workload.")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        results = measure(name, arguments)
        if arguments.json:
            print(json.dumps({"workload": name, **results}), flush=True)
        else:
            show(name, results)


if __name__ == "__main__":
    main()
