"""All that needs a GPU: the parity tests, a real run, and a step beside TRL's. See `make gpu`.

It ends in a Markdown report. A part that fails is reported there, and the others still run.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks import floor, step
from benchmarks.job import JobFailed, isolated
from benchmarks.shapes import SHAPES
from benchmarks.workloads import WORKLOADS
from groupwise.errors import first_line

LIBRARIES = ("groupwise", "torch", "triton", "transformers", "trl", "vllm")
COLUMNS = ("Shape", "Workload", "Trainer", "Sample", "Reference", "Update", "Step", "Tokens")
COLUMNS += ("Peak GB", "ms a decoding step", "Groupwise's speed per token")


class Report:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.rows: list[list[str]] = []
        self.failures: list[str] = []

    @contextmanager
    def part(self, what: str) -> Iterator[None]:
        """Report whatever ends the block, so that the results so far are not lost with it."""
        try:
            yield
        except JobFailed as failure:
            self.failures.append(failure.report(what))
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{what} ended with: {first_line(error)}")

    def parity(self) -> None:
        command = [sys.executable, "-m", "pytest", "tests/parity/test_gpu.py"]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(done.stdout)
        outcome = "Parity tests: " + done.stdout.strip().rpartition("\n")[2]
        (self.failures if done.returncode else self.notes).append(outcome)

    def training(self, recipe: str) -> None:
        with self.part(f"The {recipe} run"):
            run = isolated("benchmarks.with_groupwise:train", recipe=recipe)
            outcome = f"The {recipe} run took {run['seconds']:.0f} s. {run['verdict']}"
            (self.notes if run["improved"] else self.failures).append(outcome)
            self.notes += run["warnings"]

    def benchmark(self, shape: str, workloads: list[str], data: str) -> None:
        with self.part(f"Making {shape}"), tempfile.TemporaryDirectory() as model:
            isolated("benchmarks.shapes:save", name=shape, folder=model)
            for workload in workloads:
                print(f"Timing {shape} on the {workload} workload", flush=True)
                flags = ["--model", model, "--data", data, "--backend", "pytorch"]
                flags += ["--skip-trl"] if workload == "large" else ["--steps", "2"]
                flags += ["--trl-vllm"] if find_spec("vllm") and workload != "large" else []
                with self.part(where := f"{shape}, {workload}"):
                    measured = step.measure(workload, step.parser().parse_args(flags))
                    self.rows += [[shape, workload, *row] for row in _rows(measured)]
                    self.notes += measured["warnings"]
                    self.failures += [f"{where}: {text}" for text in measured["failures"]]

    def __str__(self) -> str:
        installed = {package.name: package.version for package in distributions()}
        versions = ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in LIBRARIES)
        lines = [f"{floor.device_name()}; {versions}.", ""]
        lines += [f"- {note}" for note in dict.fromkeys(self.notes)]
        lines += [f"- **Failed.** {failure}" for failure in self.failures]
        lines += ["", "Seconds for a warm step, with random weights:", ""]
        table = [COLUMNS, ["---"] * len(COLUMNS), *self.rows]
        return "\n".join([*lines, *(f"| {' | '.join(row)} |" for row in table)])


def _rows(measured: dict[str, Any]) -> Iterator[list[str]]:
    length, results = WORKLOADS[measured["workload"]].max_completion_length, measured["steps"]
    speedups = step.speedups(results)
    for trainer, result in results.items():
        decoding = f"{1000 * result['sample_seconds'] / length:.1f}"
        speedup = f"{speedups[trainer]:.2f}x" if trainer in speedups else ""
        yield [trainer, *step.cells(result, digits=2), decoding, speedup]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=step.DATA, help="GSM8K, or a copy of it.")
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["Qwen2.5-1.5B", "Qwen2.5-7B"]
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["standard"])
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit(
            f"This needs an NVIDIA GPU, and PyTorch {torch.__version__} finds none. Check the "
            "driver, and that this is a CUDA build of PyTorch."
        )
    report, start = Report(), time.perf_counter()
    print("Running the parity tests", flush=True)
    report.parity()
    print("Training the quickstart", flush=True)
    report.training("quickstart")
    for shape in arguments.shapes:
        report.benchmark(shape, arguments.workloads, arguments.data)
    report.notes.append(f"All of this took {(time.perf_counter() - start) / 60:.1f} minutes.")
    print(f"\n{report}")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
