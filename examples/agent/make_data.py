"""Write a made-up shop's orders, and messages about them, to data/agent. Each has its own order."""

import json
import random
from pathlib import Path

FACTS = {
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"],
    "carrier": ["DHL", "UPS", "FedEx", "Hermes", "Royal Mail", "Yodel"],
    "city": ["Oslo", "Lima", "Cairo", "Porto", "Delhi", "Tokyo", "Leeds", "Milan", "Seoul"],
    "price": [f"${dollars}" for dollars in range(11, 100)],
}
QUESTIONS = {
    "day": ["When will order {} arrive?", "Which day does order {} come?"],
    "carrier": ["Who is delivering order {}?", "Which carrier has order {}?"],
    "city": ["Where is order {} going?", "Which city is order {} sent to?"],
    "price": ["How much was order {}?", "What did I pay for order {}?"],
}
# The second number is there to be mistaken for the order's.
MESSAGES = [
    "{question} My phone ends in {other}.",
    "{question} My postcode is {other}.",
    "I am customer {other}. {question}",
    "My card ends in {other}. {question}",
]
SIZES = {"train": 800, "test": 200}

folder, rng = Path("data/agent"), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
numbers = iter(rng.sample(range(1000, 10_000), 2 * sum(SIZES.values())))
orders = {}
for split, size in SIZES.items():
    rows = []
    for _ in range(size):
        number, about = next(numbers), rng.choice(list(FACTS))
        order = orders[number] = {name: rng.choice(values) for name, values in FACTS.items()}
        question = rng.choice(QUESTIONS[about]).format(number)
        message = rng.choice(MESSAGES).format(question=question, other=next(numbers))
        rows.append({"prompt": message, "answer": order[about], "about": about})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
(folder / "orders.json").write_text(json.dumps(orders))
