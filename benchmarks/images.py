"""Time a training step on images beside TRL: `python -m benchmarks.images`."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from benchmarks import floor
from benchmarks.job import isolated
from benchmarks.step import show, time_trl
from benchmarks.with_groupwise import PHASES
from benchmarks.workloads import Workload

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOAD = Workload(4, 32, prompt_tokens=0)
QUESTION = [{"role": "user", "content": "Write out each line of this receipt."}]
PROMPT_TOKENS = 85
"""With one tile. It only sizes the rows on which TRL's settings are tried."""


def draw_receipt(path: Path, rng: random.Random) -> str:
    receipt = Image.new("RGB", (512, 512), "white")
    lines = (f"Item {rng.randrange(1000)}    {rng.uniform(1, 90):.2f}" for _ in range(10))
    ImageDraw.Draw(receipt).text((40, 30), "\n".join(lines), "black", ImageFont.load_default(36))
    receipt.save(path)
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, default=[])
    parser.set_defaults(trl_continuous_batching=False, trl_vllm=False)
    arguments, rng = parser.parse_args(), random.Random(0)
    recipe = WORKLOAD.recipe(MODEL, steps=2) | {"max_image_size": 512}

    with tempfile.TemporaryDirectory() as folder:
        # Every row has an image of its own, so that the timed step finds none cached.
        paths = (Path(folder, f"{n}.png") for n in range(2 * WORKLOAD.prompts_per_step))
        rows = [{"prompt": QUESTION, "image": draw_receipt(path, rng)} for path in paths]
        job = {"recipe": recipe, "prompts": rows, "warm": 1}
        speeds, runs = floor.products(), [isolated("benchmarks.with_groupwise:time_steps", **job)]
        steps, failures = {}, []
        for dtype in floor.trl_dtypes(speeds):
            timings, failed = time_trl(job | {"dtype": dtype}, PROMPT_TOKENS, arguments)
            steps, failures = steps | timings, failures + failed
        runs.append(isolated("benchmarks.with_groupwise:time_steps", **job))

    ours = {key: statistics.fmean(run[key] for run in runs) for key in (*PHASES, "peak_bytes")}
    steps[f"Groupwise, {runs[0]['dtype']}"] = ours
    results = {"steps": steps, "warnings": runs[0]["warnings"], "failures": failures}
    show({"workload": "images", "device": floor.device_name(), "flops": {}} | results)


if __name__ == "__main__":
    main()
