"""Draw made-up delivery notes into data/images. No held-out city is trained on.

shuffled.jsonl gives each held-out answer another row's image. A model that reads the images, and
does not guess, fails on it.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

TRAIN = ["Oslo", "Lima", "Cairo", "Porto", "Delhi", "Tokyo", "Leeds", "Milan", "Accra", "Basel"]
TEST = ["Dublin", "Quito", "Seoul", "Turin", "Dakar", "Perth"]


def draw_note(fields: dict[str, object], rng: random.Random) -> Image.Image:
    """Return a form with these fields, in a random order, size and place."""
    note = Image.new("RGB", (512, 512), tuple(rng.randint(225, 255) for _ in "RGB"))
    pen, font = ImageDraw.Draw(note), ImageFont.load_default(rng.randint(26, 34))
    left, top = rng.randint(25, 70), rng.randint(20, 60)
    pen.text((left, top), "DELIVERY NOTE", "navy", font)
    for line, (label, value) in enumerate(rng.sample(list(fields.items()), len(fields)), 1):
        y = top + 75 * line
        pen.text((left, y), label, "dimgray", font)
        pen.rectangle((left + 170, y - 8, left + 400, y + 46), outline="gray", width=2)
        pen.text((left + 185, y), str(value), "black", font)
    return note


def rows(split: str, cities: list[str], count: int, rng: random.Random) -> list[dict[str, object]]:
    made: list[dict[str, object]] = []
    for number in range(count):
        origin, destination = rng.sample(cities, 2)
        crates, weight, dock = rng.sample(range(2, 100), 3)
        fields = {"From": origin, "To": destination, "Crates": crates, "Weight": weight}
        draw_note(fields | {"Dock": dock}, rng).save(folder / (name := f"{split}/{number}.png"))
        answer = {"to": destination, "crates": crates}
        made.append({"image": name, "prompt": "Read this delivery note.", "answer": answer})
    return made


def write(name: str, lines: list[dict[str, object]]) -> None:
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


folder, rng = Path("data/images"), random.Random(0)
for split in ("train", "test"):
    (folder / split).mkdir(parents=True, exist_ok=True)
write("train", rows("train", TRAIN, 160, rng))
write("test", held_out := rows("test", TEST, 100, rng))
others = held_out[1:] + held_out[:1]
write("shuffled", [a | {"image": b["image"]} for a, b in zip(held_out, others, strict=True)])
