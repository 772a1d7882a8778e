"""A supervised step beside TRL's SFTTrainer: `python -m benchmarks.sft --data FILE`."""

import argparse
import tempfile
import time
from typing import Any

from benchmarks.job import isolated
from benchmarks.workloads import MODEL
from groupwise import Config
from groupwise.data.demonstrations import reply, worked_solution
from groupwise.data.order import draw
from groupwise.data.splits import training_problems

BATCH, STEPS = 16, 4
"""The first step is not timed."""

Rows = list[dict[str, Any]]


def with_groupwise(rows: Rows) -> dict[str, Any]:
    import groupwise

    with tempfile.TemporaryDirectory() as folder:
        options = {
            "steps": 0,
            "sft_steps": STEPS,
            "sft_batch_size": BATCH,
            "sft_replay": 0,
            "output": folder,
        }
        steps = groupwise.train(model=MODEL, data=rows, **options).metrics[1:]
    return {"seconds": sum(step["step_seconds"] for step in steps)}


def with_trl(rows: Rows, micro_batch: int, dtype: str) -> dict[str, Any]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": dtype},
            bf16=dtype == "bfloat16",
            use_cpu=True,
            gradient_checkpointing=False,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            max_steps=STEPS,
            train_sampling_strategy="sequential",
            save_strategy="no",
            report_to="none",
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        data = Dataset.from_list(rows)
        SFTTrainer(
            MODEL, arguments, train_dataset=data, peft_config=lora, callbacks=[Clock()]
        ).train()
    return {"seconds": ends[-1] - ends[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main", help="GSM8K, or a copy of it.")
    parser.add_argument("--trl-micro-batch", nargs="+", type=int, default=[1, 2, 4])
    parser.add_argument("--trl-dtype", nargs="+", default=["bfloat16", "float32"])
    arguments = parser.parse_args()
    problems = training_problems(Config(data=arguments.data))[0][: BATCH * STEPS]
    rows = [{"prompt": p.messages, "completion": reply(worked_solution(p) or "")} for p in problems]

    def show(name: str, found: dict[str, Any]) -> None:
        step, peak = found["seconds"] / (STEPS - 1), found["peak_bytes"] / 1e9
        print(f"{name}: {step:.1f} s a step, {peak:.2f} GB", flush=True)

    show("Groupwise", isolated("benchmarks.sft:with_groupwise", rows=rows))
    in_our_order = draw(rows, 0, len(rows), 0)
    for dtype in arguments.trl_dtype:
        for size in arguments.trl_micro_batch:
            found = isolated(
                "benchmarks.sft:with_trl", rows=in_our_order, micro_batch=size, dtype=dtype
            )
            show(f"TRL, {dtype}, micro-batch {size}", found)


if __name__ == "__main__":
    main()
