"""Write a made-up shop's database, and questions on it, to data/sql. No city or age is in both."""

import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

CITIES = ["Oslo", "Lima", "Cairo", "Porto", "Delhi", "Tokyo", "Leeds", "Milan", "Quito", "Seoul"]
CITIES += ["Dublin", "Turin", "Paris", "Berlin", "Madrid", "Vienna", "Sydney", "Boston"]
QUESTIONS = {
    "city": {
        "How many customers live in {}?": "SELECT COUNT(*) FROM customers WHERE city = '{}'",
        "List the names of customers in {}.": "SELECT name FROM customers WHERE city = '{}'",
        "What is the average age in {}?": "SELECT AVG(age) FROM customers WHERE city = '{}'",
        "What is the highest age in {}?": "SELECT MAX(age) FROM customers WHERE city = '{}'",
        "What is the total spent in {}?": "SELECT SUM(spent) FROM customers WHERE city = '{}'",
    },
    "age": {
        "How many customers are older than {}?": "SELECT COUNT(*) FROM customers WHERE age > {}",
        "Name the customers younger than {}.": "SELECT name FROM customers WHERE age < {}",
    },
}
SPLITS = {
    "train": {"city": CITIES[:10], "age": range(25, 65, 2)},
    "test": {"city": CITIES[10:], "age": range(26, 66, 2)},
}

folder, rng = Path("data/sql"), random.Random(0)
folder.mkdir(parents=True, exist_ok=True)
with closing(sqlite3.connect(folder / "shop.db")) as database, database:
    database.execute("DROP TABLE IF EXISTS customers")
    database.execute("CREATE TABLE customers (name TEXT, city TEXT, age INTEGER, spent INTEGER)")
    customers = [
        (f"Customer {n}", rng.choice(CITIES), rng.randint(18, 80), rng.randint(1, 900))
        for n in range(400)
    ]
    database.executemany("INSERT INTO customers VALUES (?, ?, ?, ?)", customers)

for split, values in SPLITS.items():
    rows = [
        {"prompt": question.format(value), "query": query.format(value), "about": kind}
        for kind, questions in QUESTIONS.items()
        for question, query in questions.items()
        for value in values[kind]
    ]
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
