"""Write made-up orders to data/extraction. No held-out name, city or item is trained on."""

import json
import random
from pathlib import Path

WORDINGS = [
    "{name} from {city} ordered {quantity} {item}.",
    "Please send {quantity} {item} to {name} in {city}.",
    "Hi, this is {name}. I need {quantity} {item} delivered to {city}.",
    "Order for {city}: {quantity} {item}, for the attention of {name}.",
    "We sold {quantity} {item} today. The buyer, {name}, lives in {city}.",
]
TRAIN = {
    "name": ["Ana", "Omar", "Lena", "Raj", "Mei", "Tom", "Sara", "Ivan", "Nina", "Paul"],
    "city": ["Oslo", "Lima", "Cairo", "Porto", "Delhi", "Tokyo", "Leeds", "Milan"],
    "item": ["lamps", "chairs", "mugs", "desks", "towels", "pens", "rugs", "clocks"],
}
TEST = {
    "name": ["Hugo", "Zoe", "Amir", "Clara", "Ken"],
    "city": ["Dublin", "Quito", "Seoul", "Turin"],
    "item": ["plates", "boxes", "candles", "mirrors"],
}


def row(words: dict[str, list[str]], rng: random.Random) -> dict[str, object]:
    order = {key: rng.choice(values) for key, values in words.items()}
    order["quantity"] = rng.randint(2, 99)
    return {"prompt": rng.choice(WORDINGS).format(**order), "answer": order}


folder, rng = Path("data/extraction"), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
for split, words, count in (("train", TRAIN, 400), ("test", TEST, 100)):
    lines = dict.fromkeys(json.dumps(row(words, rng)) + "\n" for _ in range(count))
    (folder / f"{split}.jsonl").write_text("".join(lines))
