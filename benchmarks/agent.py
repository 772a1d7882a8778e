"""A four-turn agent's step beside the same episodes through `tools`: `python -m benchmarks.agent`.

A short warm-up teaches the model to call a tool three times and then answer. Two trainers then take
steps on that model by turns, in one process, with the same prompts, seeds and tool. Their learning
rate is 0, so both go on sampling the same episodes. The first step of each is not counted.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import episodes
from benchmarks.episodes import GROUP, LENGTH, PROMPTS, rows
from benchmarks.job import isolated

AGENT = """
import json
from openai import OpenAI

client = OpenAI()

def run(prompt):
    messages = list(prompt)
    for _ in range(4):
        reply = client.chat.completions.create(model="any", messages=messages, tools=[{schema}])
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            town = str(json.loads(call.function.arguments).get("town"))
            result = f"{{town}} has {{sum(map(ord, town)) % 30}} degrees."
            messages.append({{"role": "tool", "tool_call_id": call.id, "content": result}})
    return message.content
"""


def weather(town: str):  # noqa: ANN201 (the API has no place for a result's type)
    """Look up the weather.

    Args:
        town: Where.
    """
    return episodes.weather(town)


def prepare(folder: str) -> dict[str, Any]:
    return episodes.prepare(folder, weather)


def compare(model: str, steps: int) -> None:
    from groupwise import Config, Trainer
    from groupwise.rollout.episodes.tool import tool_of

    sizes = {"group_size": GROUP, "max_completion_length": LENGTH, "max_turns": 4}
    shared = {"model": model, "learning_rate": 0, "loss_normalization": "sequence", **sizes}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "agent.py")).write_text(AGENT.format(schema=tool_of(weather).schema))
        harnesses = [{"tools": [weather]}, {"agent": f"{file}:run"}]
        trainers, seconds = [Trainer(Config(**shared, **harness)) for harness in harnesses], []
        for step in range(1 + steps):
            prompts = rows(1 + steps)[step * PROMPTS :][:PROMPTS]
            (by_tools, theirs), (by_agent, ours) = (timed_step(t, prompts) for t in trainers)
            seconds.append((by_tools, by_agent))
            same = sum(a.ids == b.ids for a, b in zip(ours, theirs, strict=True))
            turns = statistics.fmean(completion.transcript.turns for completion in ours)
            print(
                f"Step {step}: tools {by_tools:.2f} s, agent {by_agent:.2f} s. {same} of "
                f"{len(ours)} episodes have the same ids, and they have {turns:.1f} turns.",
                flush=True,
            )
    by_tools, by_agent = map(sum, zip(*seconds[1:], strict=True))
    print(f"After step 0, the agent takes {by_agent / by_tools:.2f} times as long.")


def timed_step(trainer: Any, prompts: list[dict[str, Any]]) -> tuple[float, list[Any]]:
    """Return a step's seconds and its completions. No group is flat."""
    start = time.perf_counter()
    groups = trainer.generate(prompts)
    trainer.update(groups, [list(range(GROUP))] * PROMPTS)
    return time.perf_counter() - start, [c for group in groups for c in group.completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="Warm steps to time.")
    parser.add_argument("--folder", help="Keeps the warmed-up model for the next time.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or scratch
        if not Path(folder, "model").exists():
            isolated("benchmarks.agent:prepare", folder=folder)
        compare(f"{folder}/model", arguments.steps)


if __name__ == "__main__":
    main()
