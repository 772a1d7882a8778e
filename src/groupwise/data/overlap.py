"""Tell which rows are the same problem: copies within a set, and overlap between two sets.

A problem is its question, whatever the case and the spacing. What stands around the question is
usually an instruction or some examples, which do not make it another problem. But a data set may
put a document in the system message, and ask the same of every document. So such a part counts for
a question wherever one data set shows that the answer depends on it. An image always counts, by its
content, wherever it stands before the reply.
"""

import hashlib
import json
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, takewhile
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from groupwise.config import DataSpec
from groupwise.data import templates
from groupwise.data.columns import CONVERSATION_COLUMNS, PROMPT_COLUMNS, find_column, fold
from groupwise.data.demonstrations import OWN_PROMPT, is_conversation
from groupwise.data.images.markers import words_of
from groupwise.data.layouts import row_tools
from groupwise.types import IMAGE_TAG, Problem, Progress, no_progress

Mask = NDArray[np.bool_]
Digests = NDArray[np.uint64]

QUESTION, SPELLING, CONTEXT, HISTORY, COLUMNS, ANSWER, SOURCE = PARTS = range(7)
"""The columns of `Fingerprints.table`. Spelling is the question exactly as written. Context is the
system message, the row's tools, and any columns that the prompt template adds. History is the
earlier turns. Columns are the rest of the row, where the user's code reads it or it has no gold.
Source is the data set."""
UNKNOWN = 0
"""The key of a row whose problem an environment draws. It equals no other row's."""
MOST_DRESSINGS = 16
"""A question that comes in more contexts than this, such as "Thanks", is no problem by itself."""

_PROMPTS = {*PROMPT_COLUMNS, *CONVERSATION_COLUMNS}


@dataclass(frozen=True)
class Fingerprints:
    """Digests of what some rows ask. A whole conversation has an entry for each user turn."""

    table: Digests
    """[entries, parts]"""
    rows: NDArray[np.int64]
    """[entries]: the number of each entry's row."""
    columns_are_read: bool = False
    """Whether an environment or an agent gets the rows' columns."""
    has_environment: bool = False

    @classmethod
    def of(
        cls,
        problems: Sequence[Problem],
        options: DataSpec,
        *,
        by_task: bool = False,
        progress: Progress = no_progress,
    ) -> Self:
        """With `by_task`, one question that two tasks put in their own ways is two problems."""
        digests, rows = array("Q"), array("q")
        for row, problem in enumerate(problems):
            for entry in _entries(problem, options, by_task):
                digests.extend((*entry, 0))
                rows.append(row)
            if row % 10_000 == 0:
                progress(row, row / len(problems))
        table = np.array(digests, np.uint64).reshape(-1, len(PARTS))
        table[:, SOURCE] = _hashed(digests.tobytes())
        has_environment = options.environment is not None
        return cls(table, np.array(rows, np.int64), options.hands_over_rows, has_environment)

    @classmethod
    def joined(cls, tables: Iterable[Digests]) -> Self:
        """Return the distinct entries of several tables, each as a row of its own."""
        table = np.concatenate([np.empty((0, len(PARTS)), np.uint64), *tables])
        table = table[np.unique(_mixed(table, PARTS), return_index=True)[1]]
        return cls(table, np.arange(len(table)))

    @property
    def last_entries(self) -> NDArray[np.intp]:
        """[rows]: the index of each row's last entry, which is what an evaluation would ask."""
        return np.flatnonzero(np.diff(self.rows, append=-1))

    @property
    def asked(self) -> Digests:
        """[rows, parts]: those last entries, but for the problems that an environment draws."""
        known: Digests = self.table[self.last_entries[problem_keys(self) != UNKNOWN]]
        return known

    def only(self, keep: Mask) -> Self:
        """Return the entries of the rows for which `keep` is true. Rows keep their numbers."""
        return replace(self, table=self.table[keep[self.rows]], rows=self.rows[keep[self.rows]])


def problem_keys(rows: Fingerprints) -> Digests:
    """Return a key for each row, which is the same for copies of a problem."""
    return _unless_drawn(_keys(rows.table, rows.columns_are_read)[rows.last_entries], rows)


def repeats(keys: Digests) -> Mask:
    """Return which rows repeat an earlier one."""
    is_repeat: Mask = keys != UNKNOWN
    is_repeat[np.unique(keys, return_index=True)[1]] = False
    return is_repeat


def overlap(trained: Fingerprints, judged: Fingerprints) -> tuple[Mask, Mask]:
    """Return which rows of each side have a problem that is also on the other side."""
    keys = _keys(np.concatenate([trained.table, judged.table]), judged.columns_are_read)
    learned, others = np.split(keys, [len(trained.table)])
    asked = _unless_drawn(others[judged.last_entries], judged)
    is_shared = np.zeros(trained.rows.max(initial=-1) + 1, dtype=bool)
    is_shared[trained.rows[np.isin(learned, asked[asked != UNKNOWN])]] = True
    return is_shared, np.isin(asked, learned) & (asked != UNKNOWN)


def stable(value: Any) -> Any:
    """Return a value in a form that another process would also find: with no object's address."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return type(value).__name__ if " at 0x" in (text := repr(value)) else text


def _keys(table: Digests, columns_are_read: bool) -> Digests:
    """Return each entry's question, mixed with the parts that tell its problems apart.

    The evidence is always from within one data set, since two may word the same answer differently.
    """
    _, groups = np.unique(_mixed(table, (QUESTION, SOURCE)), return_inverse=True)
    is_repeated = np.bincount(groups)[groups] > 1
    repeated, groups = table[is_repeated], groups[is_repeated]

    def variants(part: int) -> NDArray[np.intp]:
        """For each repeated entry, how many values of the part its question has in its source."""
        firsts = np.unique(_mixed(repeated, (QUESTION, SOURCE, part)), return_index=True)[1]
        return np.bincount(groups[firsts])[groups]

    has_gold, golds_differ = repeated[:, ANSWER] != 0, variants(ANSWER) > 1
    needs = {
        SPELLING: (variants(SPELLING) > 1) & (golds_differ | (~has_gold & (variants(COLUMNS) > 1)))
    }
    for part in (CONTEXT, HISTORY, *[COLUMNS] * columns_are_read):
        count = variants(part)
        needs[part] = (count > MOST_DRESSINGS) | ((count > 1) & (golds_differ | ~has_gold))
    keys = _mixed(table, [QUESTION])
    for part, is_needed in needs.items():
        keys += _mixed(table, [part]) * np.isin(table[:, QUESTION], repeated[is_needed, QUESTION])
    return keys


def _unless_drawn(keys: Digests, rows: Fingerprints) -> Digests:
    """Rows that are mostly copies only say how many problems an environment is to draw."""
    is_drawn = rows.has_environment and len(np.unique(keys)) <= max(1, len(keys) // 2)
    return np.full_like(keys, UNKNOWN) if is_drawn else keys


def _mixed(table: Digests, parts: Iterable[int]) -> Digests:
    """Return one digest of each entry's parts. Odd multipliers keep the parts' places apart."""
    mixed = np.zeros(len(table), np.uint64)
    for part in parts:
        mixed += table[:, part] * np.uint64(2 * part + 1)
    return mixed


def _entries(problem: Problem, options: DataSpec, by_task: bool) -> Iterator[tuple[int, ...]]:
    """Yield each entry's parts, up to its source."""
    messages = problem.messages
    question, added = _question(problem, options.prompt_template or "")
    if by_task and problem.task:
        question = f"{problem.task} {messages[-1]['content']}"
    # A task's instruction takes the place of a system message that the row does not have.
    system = find_column(problem.columns, ("system",))[1] if problem.task else problem.system
    instructions = [turn["content"] for turn in messages[:-1] if turn["role"] == "system"]
    tools = str(row_tools(problem.columns) or "")
    context = _digest(" ".join([system or "", *instructions, *added, tools]))
    are_read = options.hands_over_rows or problem.answer is None
    columns, history = _other_columns(problem) if are_read else 0, 0

    def entry(asked: str, answer: str | None, seen: Sequence[str]) -> tuple[int, ...]:
        """`seen` are the texts that the model has read by then."""
        if problem.images or "<image:" in asked:
            # An episode's row names the problem's images, as its prompt also has the environment's.
            shown = asked if OWN_PROMPT in problem.columns else "".join(seen)
            asked = "".join(IMAGE_TAG.findall(shown)) + words_of(asked).strip()
        spelling = _hashed(asked.encode(errors="surrogatepass"))
        return _digest(asked), spelling, context, history, columns, _digest(answer or "")

    learns_every_turn = len(messages) > 1 and is_conversation(problem)
    texts = [turn["content"] for turn in messages]
    for count, (turn, following) in enumerate(pairwise(messages), 1):
        if learns_every_turn and turn["role"] == "user":
            yield entry(turn["content"], following["content"], texts[:count])
        if turn["role"] != "system":
            history = _digest(f"{history} {turn['content']}")
    yield entry(question, problem.answer, texts)


def _question(problem: Problem, template: str) -> tuple[str, list[str]]:
    """Return what the row asks, and the columns that the template adds, without its own words."""
    question = problem.columns.get(OWN_PROMPT, problem.asked or problem.messages[-1]["content"])
    if not (values := templates.values(template, problem.columns) if problem.around else {}):
        return question, []
    if "{prompt}" in template:
        return question, list(values.values())
    own = next((name for name in values if fold(name) in PROMPT_COLUMNS), None)
    if own is None:
        return " ".join(values[name] for name in sorted(values)), []
    return values[own], [text for name, text in values.items() if name != own]


def _other_columns(problem: Problem) -> int:
    """Digest the row without its prompt, and without what an evaluation added to it."""
    names = takewhile(lambda name: name != "problem_index", problem.columns)
    values = {str(name): problem.columns[name] for name in names if fold(name) not in _PROMPTS}
    text = json.dumps(sorted(values.items()), default=stable, skipkeys=True) if values else ""
    return _hashed(text.encode())


@lru_cache(maxsize=256)
def _digest(text: str) -> int:
    """Digest a text whatever its case, its spacing and Unicode's look-alike forms."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _hashed(plain.encode(errors="surrogatepass"))


def _hashed(content: bytes) -> int:
    """Return 64 bits, or 0 for no content."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest()) if content else 0
