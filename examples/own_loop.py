"""Your own loop: prompts without answers, scored by a sentiment classifier.

python examples/own_loop.py --output runs/cheerful
"""

import argparse
import json
import statistics
from pathlib import Path

from rich.progress import Progress

import groupwise

PROMPTS = [
    "Describe a Monday morning in one sentence.",
    "Describe a long queue in one sentence.",
    "Describe a rainy holiday in one sentence.",
    "Describe a power cut in one sentence.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--reward", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english:POSITIVE"
    )
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--output", type=Path, default=Path("runs/cheerful"))
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists. Give a new --output.")

    trainer = groupwise.Trainer(
        groupwise.Config(
            model=arguments.model,
            rewards=[arguments.reward],
            group_size=4,
            max_completion_length=24,
            learning_rate=arguments.learning_rate,
            beta=0.02,
        )
    )
    history = []
    with Progress() as progress:
        bar = progress.add_task("Training", total=arguments.epochs)
        for epoch in range(1, arguments.epochs + 1):
            groups = trainer.generate(PROMPTS)
            # To score them yourself, pass rewards=[[a number per completion] per group].
            history.append(trainer.update(groups))
            reward = statistics.fmean(step["reward"] for step in history[-3:])
            progress.update(bar, advance=1, description=f"Reward {reward:.2f}")
            print(f"Epoch {epoch}: {groups[0].completions[0].text!r}")

    trainer.save(arguments.output)
    (arguments.output / "metrics.json").write_text(json.dumps(history, indent=2))


if __name__ == "__main__":
    main()
