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

from benchmarks.episodes import GROUP, LENGTH, PROMPTS, rows, weather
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


def compare(model: str, steps: int) -> dict[str, Any]:
    from groupwise import Config, Trainer
    from groupwise.rollout.episodes.tool import tool_of

    sizes = {"group_size": GROUP, "max_completion_length": LENGTH, "max_turns": 4}
    shared = {"model": model, "learning_rate": 0, "loss_normalization": "sequence", **sizes}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "agent.py")).write_text(AGENT.format(schema=tool_of(weather).schema))
        trainers = {
            "tools": Trainer(Config(tools=[weather], **shared)),
            "agent": Trainer(Config(agent=f"{file}:run", **shared)),
        }
        seconds, same, turns = {name: list[float]() for name in trainers}, 0, 0
        for step in range(1 + steps):
            prompts, episodes = rows(1 + steps)[step * PROMPTS :][:PROMPTS], []
            for name, trainer in trainers.items():
                start = time.perf_counter()
                groups = trainer.generate(prompts)
                trainer.update(groups, [list(range(GROUP))] * PROMPTS)
                seconds[name].append(time.perf_counter() - start)
                episodes.append([(g.prompt_ids, c) for g in groups for c in g.completions])
            same += sum(a + b.ids == c + d.ids for (a, b), (c, d) in zip(*episodes, strict=True))
            turns += sum(completion.transcript.turns for _, completion in episodes[-1])
    total = (1 + steps) * PROMPTS * GROUP
    return {"seconds": seconds, "same": same, "episodes": total, "turns": turns / total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="Warm steps to time.")
    parser.add_argument("--folder", help="Keeps the warmed-up model for the next time.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or scratch
        if not Path(folder, "model").exists():
            isolated("benchmarks.episodes:prepare", folder=folder)
        found = isolated("benchmarks.agent:compare", model=f"{folder}/model", steps=arguments.steps)
    warm = {name: statistics.median(times[1:]) for name, times in found["seconds"].items()}
    for name, times in found["seconds"].items():
        print(
            f"{name}: {warm[name]:.2f} s, the median of {', '.join(f'{t:.2f}' for t in times[1:])}"
        )
        print(f"  The first step took {times[0]:.2f} s.")
    print(
        f"The agent takes {warm['agent'] / warm['tools']:.2f} times as long. {found['same']} of "
        f"{found['episodes']} episodes had the same ids, and they had {found['turns']:.1f} turns."
    )


if __name__ == "__main__":
    main()
