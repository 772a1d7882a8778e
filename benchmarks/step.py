"""Time a training step beside TRL: `python -m benchmarks.step`."""

import argparse
import json
import statistics
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import floor
from benchmarks.job import JobFailed, isolated
from benchmarks.trl_search import Attempt, Setting, fastest
from benchmarks.with_groupwise import PHASES
from benchmarks.workloads import MODEL, WORKLOADS
from groupwise import Config
from groupwise.data.order import draw
from groupwise.data.splits import training_problems

DATA = "openai/gsm8k:main"
VLLM_SHARE = 0.3
"""Of the GPU's memory, for vLLM beside TRL. It is TRL's default."""
TRL_SHARE = 0.95
"""A whole step also holds the optimiser's state, which the search does not."""


def time_trl(
    job: dict[str, Any], prompt_length: int, arguments: argparse.Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Return TRL's totals by the name of each way that it was timed, and a line for each failure.

    `job` holds the arguments of `with_trl.time_steps` that do not depend on the setting.
    """
    recipe, dtype, totals, failures = job["recipe"], job["dtype"], {}, []
    continuous = {"use_transformers_continuous_batching": arguments.trl_continuous_batching}
    ways: list[tuple[str, float, dict[str, Any]]] = [(f"TRL, {dtype}", TRL_SHARE, continuous)]
    if arguments.trl_vllm:
        vllm = {
            "use_vllm": True,
            "vllm_gpu_memory_utilization": VLLM_SHARE,
            "vllm_max_model_length": prompt_length + recipe["max_completion_length"],
        }
        ways.append((f"TRL with vLLM, {dtype}", TRL_SHARE - VLLM_SHARE, vllm))

    attempts = []
    if not arguments.trl_micro_batch:
        trial = {"recipe": recipe, "prompt_length": prompt_length, "dtype": dtype}
        try:
            found = isolated("benchmarks.with_trl:try_settings", **trial)["attempts"]
        except JobFailed as failure:
            return {}, [failure.report(f"The search for TRL's settings in {dtype}")]
        attempts = [Attempt(*attempt) for attempt in found]
    for name, share, options in ways:
        for setting in [*map(Setting, arguments.trl_micro_batch)] or [fastest(attempts, share)]:
            if setting is None:
                failures.append(f"{name} does not fit in memory.")
                continue
            try:
                totals[f"{name}, {setting}"] = isolated(
                    "benchmarks.with_trl:time_steps",
                    micro_batch=setting.micro_batch,
                    gradient_checkpointing=setting.checkpointing,
                    **job | options,
                )
            except JobFailed as failure:
                failures.append(failure.report(f"{name}, {setting}"))
    return totals, failures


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
    speeds, runs, totals, failures = floor.products(), [time_groupwise()], {}, []
    if not arguments.skip_trl:
        longest = max(len(encode(prompt)) for prompt in prompts)
        for dtype in floor.trl_dtypes(speeds):
            job = {"recipe": recipe, "prompts": in_order, "dtype": dtype, "warm": warm}
            timings, failed = time_trl(job, longest, arguments)
            totals |= timings
            failures += failed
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
    return {
        "workload": name,
        "device": floor.device_name(),
        "flops": speeds,
        "steps": per_step,
        "warnings": runs[0]["warnings"],
        "failures": failures,
    }


def cells(result: dict[str, float], digits: int) -> list[str]:
    """Return the seconds to sample, for the reference, to update and in all; tokens; peak GB."""
    step, phases = result["step_seconds"], [result["sample_seconds"], result["reference_seconds"]]
    return [
        *(f"{seconds:.{digits}f}" for seconds in (*phases, step - sum(phases), step)),
        f"{result['completion_tokens']:.0f}",
        f"{result['peak_bytes'] / 1e9:.2f}" if "peak_bytes" in result else "",
    ]


def speedups(results: dict[str, dict[str, float]]) -> dict[str, float]:
    """Return how many times as fast Groupwise is per completion token, by each of TRL's rows."""
    per_token = {name: r["step_seconds"] / r["completion_tokens"] for name, r in results.items()}
    (ours,) = (seconds for name, seconds in per_token.items() if "Groupwise" in name)
    return {name: seconds / ours for name, seconds in per_token.items() if "TRL" in name}


def show(measured: dict[str, Any]) -> None:
    title = f"{measured['workload']}: seconds per step on {measured['device']}"
    table = Table("", "Sample", "Reference", "Update", "Step", "Tokens", "Peak GB", title=title)
    for trainer, result in measured["steps"].items():
        table.add_row(trainer, *cells(result, digits=1))
    Console(width=100).print(table)
    if speeds := [f"{way} {speed / 1e9:.0f}" for way, speed in measured["flops"].items()]:
        print(f"The floor takes the fastest of these products, in GFLOP/s: {', '.join(speeds)}.")
    for line in (*measured["warnings"], *measured["failures"]):
        print(line)
    if ratios := speedups(measured["steps"]):
        print(f"Groupwise is {min(ratios.values()):.2f} times as fast per completion token.")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=DATA, help="GSM8K, or a copy of it.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--backend", choices=("auto", "pytorch", "mlx", "jax"), default="auto")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["standard", "long"])
    parser.add_argument("--steps", type=int, default=1, help="Timed after one that warms up.")
    parser.add_argument(
        "--dtype", choices=("auto", "float32", "bfloat16"), default="auto", help="Groupwise's."
    )
    parser.add_argument(
        "--trl-micro-batch", nargs="+", type=int, default=[], help="Sizes to time, with no search."
    )
    parser.add_argument("--trl-continuous-batching", action="store_true")
    parser.add_argument("--trl-vllm", action="store_true", help="Also time TRL sampling on vLLM.")
    parser.add_argument("--cold", action="store_true", help="No warm-up, and each trainer once.")
    parser.add_argument("--skip-trl", action="store_true")
    parser.add_argument("--json", action="store_true", help="Print a JSON line per workload.")
    return parser


def main() -> None:
    arguments, failed = parser().parse_args(), False
    for name in arguments.workloads:
        results = measure(name, arguments)
        if arguments.json:
            print(json.dumps(results), flush=True)
        else:
            show(results)
        failed |= bool(results["failures"])
    sys.exit(failed)


if __name__ == "__main__":
    main()
