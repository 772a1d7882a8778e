"""A query is right if it returns the rows that the gold query does, in any order."""

import re
from functools import lru_cache

import groupwise

SANDBOX = groupwise.Sandbox(files=["data/sql/shop.db"], seconds=2)
RUN_QUERY = """
import sqlite3, sys
print(sorted(map(repr, sqlite3.connect("shop.db").execute(sys.stdin.read()))))
"""


@lru_cache(maxsize=10_000)
def result(query: str) -> str | None:
    outcome = SANDBOX.run(RUN_QUERY, stdin=query)
    return outcome.stdout if outcome.status == "ok" else None


def query_in(reply: str) -> str:
    fenced = re.search(r"```(?:sql)?\n(.*?)```", reply, re.DOTALL)
    return (fenced[1] if fenced else reply).partition(";")[0]


def same_rows(completions: list[str], query: list[str]) -> list[float | None]:
    """It abstains where the gold query itself fails."""
    return [
        None if result(gold) is None else float(result(query_in(reply)) == result(gold))
        for reply, gold in zip(completions, query, strict=True)
    ]
