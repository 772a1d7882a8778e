"""A step of four-turn episodes beside TRL's: `python -m benchmarks.episodes`.

A short warm-up first teaches the model to call a tool three times and then answer. Both trainers
then sample from that model's export, with the same tool and a prompt of about 500 tokens.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.job import isolated
from benchmarks.workloads import MODEL

PROMPTS, GROUP, LENGTH = 2, 8, 200
_TOWNS = ["Oslo", "Lima", "Cairo", "Perth", "Quito", "Delhi", "Paris", "Tokyo", "Accra", "Sofia"]
_RULES = " ".join(f"Rule {n}: check each fact with the tool, and never guess." for n in range(25))


def weather(town: str) -> str:
    """Look up the weather.

    Args:
        town: Where.
    """
    return f"{town} has {sum(map(ord, town)) % 30} degrees."


def by_turns(completions: list[Any], **_: Any) -> list[float]:
    """It leaves no group flat."""
    return [len(each) + index % 2 for index, each in enumerate(completions)]


def conversation(seed: int) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    question = f"Look up any three towns for trip {seed}, and name one."
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": _RULES},
        {"role": "user", "content": question},
    ]
    for town in (towns := rng.sample(_TOWNS, 3)):
        call = {"type": "function", "function": {"name": "weather", "arguments": {"town": town}}}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "weather", "content": weather(town)},
        ]
    return [*messages, {"role": "assistant", "content": f"Go to {rng.choice(towns)}."}]


def rows(steps: int) -> list[dict[str, Any]]:
    return [{"prompt": conversation(1000 + n)[:2]} for n in range(PROMPTS * steps)]


def prepare(folder: str, tool: Callable[[str], str] = weather) -> dict[str, Any]:
    import groupwise

    shown = [{"messages": conversation(n)} for n in range(100)]
    options = {"steps": 0, "sft_steps": 24, "sft_batch_size": 2, "sft_learning_rate": 2e-3}
    run = groupwise.train(
        model=MODEL, sft_data=shown, sft_replay=0, tools=[tool], output=f"{folder}/run", **options
    )
    run.export(f"{folder}/model", bits=16)
    return {}


def with_groupwise(model: str) -> dict[str, Any]:
    import groupwise

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"prompts_per_step": PROMPTS, "group_size": GROUP, "max_completion_length": LENGTH}
        options = {"tools": [weather], "rewards": [by_turns], "max_turns": 4, "beta": 0.04, **sizes}
        step = groupwise.train(
            model=model, data=rows(2), steps=2, output=folder, learning_rate=1e-6, **options
        ).metrics[-1]
    return {
        "seconds": step["step_seconds"],
        "tokens": step["completion_tokens"],
        "turns": step["episodes"]["turns"],
    }


def with_trl(model: str, dtype: str, micro_batch: int) -> dict[str, Any]:
    from transformers import AutoTokenizer

    from benchmarks.with_trl import build
    from groupwise.rollout.episodes.formats import RESPONSE_TEMPLATES

    turns = []

    def reward(completions: list[Any], **_: Any) -> list[float]:
        turns.extend(sum(m["role"] == "assistant" for m in each) for each in completions)
        return by_turns(completions)

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.response_template = RESPONSE_TEMPLATES[0] | {
        "start_anchor_pattern": r"<\|im_start\|>assistant\n"
    }
    tokenizer.response_template["fields"]["content"]["close"] = tokenizer.eos_token
    recipe = {"model": model, "prompts_per_step": PROMPTS, "group_size": GROUP, "steps": 1}
    recipe |= {"max_completion_length": LENGTH, "learning_rate": 1e-6, "beta": 0.04, "seed": 0}
    recipe |= {"temperature": 1.0, "lora_rank": 16, "lora_alpha": 32}
    with tempfile.TemporaryDirectory() as folder:
        own = {"tools": [weather], "processing_class": tokenizer}
        trainer = build(
            recipe,
            rows(1),
            [reward],
            micro_batch,
            folder,
            dtype,
            own,
            max_tool_calling_iterations=3,
            logging_steps=1,
        )
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    tokens = trainer.state.log_history[0]["completions/mean_length"] * PROMPTS * GROUP
    return {"seconds": seconds, "tokens": tokens, "turns": sum(turns) / len(turns)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-dtype", default="bfloat16", help="Or float32, where that is faster.")
    parser.add_argument("--skip-trl", action="store_true")
    parser.add_argument("--trl-micro-batch", type=int, default=1)
    arguments = parser.parse_args()
    theirs = {"dtype": arguments.trl_dtype, "micro_batch": arguments.trl_micro_batch}
    with tempfile.TemporaryDirectory() as folder:
        isolated("benchmarks.episodes:prepare", folder=folder)
        for name, options in [("groupwise", {}), ("trl", theirs)][: 2 - arguments.skip_trl]:
            found = isolated(f"benchmarks.episodes:with_{name}", model=f"{folder}/model", **options)
            print(
                f"{name}: {found['seconds']:.1f} s for {found['tokens']:.0f} sampled tokens in "
                f"episodes of {found['turns']:.1f} turns, {found['peak_bytes'] / 1e9:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
