"""What many rows and many steps cost: `python -m benchmarks.data`."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.job import isolated
from benchmarks.workloads import MODEL


def first_step(data: str, output: str) -> dict[str, float]:
    import groupwise

    groupwise.train("quickstart", model=MODEL, data=data, output=output, steps=1)
    return {}


def show_rows() -> None:
    """From the process's start to its end."""
    for count in (100, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "rows.jsonl")).open("w", encoding="utf-8") as file:
                for n in range(count):
                    prompt = f"Ann has {n} figs \N{GRAPES} and finds {n % 97}. How many has she?"
                    print(json.dumps({"id": n, "prompt": prompt, "answer": n + n % 97}), file=file)
            start = time.perf_counter()
            found = isolated("benchmarks.data:first_step", data=str(path), output=f"{folder}/run")
        seconds = time.perf_counter() - start
        print(f"{count:,} rows: {seconds:.1f} s, {found['peak_bytes'] / 1e9:.2f} GB")


def show_steps() -> None:
    small = {"prompts_per_step": 2, "group_size": 2, "max_completion_length": 4}
    clock = isolated("benchmarks.memory:tiny_run", rows=100, steps=5001, **small)["clock"]
    for start in range(0, 5000, 1000):
        each = statistics.fmean(clock[i + 1] - clock[i] for i in range(start, start + 1000))
        print(f"Steps {start + 1:,} to {start + 1000:,}: {1000 * each:.1f} ms each")


PARTS = {"rows": show_rows, "steps": show_steps}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
