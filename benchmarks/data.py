"""What many rows, images and steps cost: `python -m benchmarks.data`."""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path

import PIL.Image
import pyarrow as pa
from pyarrow import parquet

from benchmarks.job import isolated
from benchmarks.workloads import MODEL
from groupwise.data.images.image_reader import MOST_THREADS
from groupwise.system.images import read_image

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROW_GROUP = 100
"""As `datasets` writes images to Parquet."""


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


def first_step_on_images(model: str, data: str, output: str) -> dict[str, float]:
    import groupwise

    small = {"prompts_per_step": 2, "group_size": 2, "max_completion_length": 4, "holdout": 0}
    groupwise.train(model=model, data=data, output=output, steps=1, max_image_size=512, **small)
    return {}


def write_images(folder: Path, count: int) -> list[str]:
    """Write different JPEGs of 40 kB, and rows that name them or hold them. Return their paths."""
    rng, paths = random.Random(0), [str(folder / f"{number}.jpg") for number in range(count)]
    for path in paths:
        PIL.Image.frombytes("RGB", (256, 256), rng.randbytes(3 * 256 * 256)).save(path)
    row = {"prompt": "What is the total?", "answer": "7"}
    lines = (json.dumps(row | {"image": os.path.basename(path)}) + "\n" for path in paths)
    (folder / "paths.jsonl").write_text("".join(lines))

    def table(start: int) -> pa.Table:
        files = map(Path, paths[start : start + ROW_GROUP])
        cells = ({"bytes": file.read_bytes(), "path": file.name} for file in files)
        return pa.Table.from_pylist([row | {"image": cell} for cell in cells])

    with parquet.ParquetWriter(folder / "embedded.parquet", table(0).schema) as writer:
        for start in range(0, count, ROW_GROUP):
            writer.write_table(table(start))
    return paths


def show_images(model: str = VISION_MODEL) -> None:
    """From the process's start to its end. Hashing is timed apart, on as many threads."""
    for count in (200, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            paths = write_images(Path(folder), count)
            start = time.perf_counter()
            with ThreadPool(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
                pool.map(read_image, paths)
            hashing = time.perf_counter() - start
            for name in ("paths.jsonl", "embedded.parquet"):
                places = {"data": f"{folder}/{name}", "output": f"{folder}/{name}.run"}
                start = time.perf_counter()
                job = isolated("benchmarks.data:first_step_on_images", model=model, **places)
                print(
                    f"{count:,} images, {name}: {time.perf_counter() - start:.1f} s, of which "
                    f"hashing is {hashing:.1f} s; {job['peak_bytes'] / 1e6:.0f} MB"
                )


def show_steps() -> None:
    small = {"prompts_per_step": 2, "group_size": 2, "max_completion_length": 4}
    clock = isolated("benchmarks.memory:tiny_run", rows=100, steps=5001, **small)["clock"]
    for start in range(0, 5000, 1000):
        each = statistics.fmean(clock[i + 1] - clock[i] for i in range(start, start + 1000))
        print(f"Steps {start + 1:,} to {start + 1000:,}: {1000 * each:.1f} ms each")


PARTS = {"rows": show_rows, "images": show_images, "steps": show_steps}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
