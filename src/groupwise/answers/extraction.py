"""Find the final answer in a completion or a worked solution."""

import re

from groupwise.config import TagOptions

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
_NUMBER = rf"(?:(?<![\w)])[-\u2212]\$?)?(?:{_DIGITS}(?:\.\d+)?|(?<!\w)\.\d+)(?:/\d+)?"
# Dollars delimit mathematics only if they hug it, so "$5 and $7" is two prices.
_MATH = r"\$\$(.+?)\$\$|\\\((.+?)\\\)|\\\[(.+?)\\\]|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
_VALUE = re.compile(rf"{_MATH}|({_NUMBER})", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"####[ \t]*(\S.*)")
_PHRASE = re.compile(r"\banswer(?: is\b|\**:)[:*\s]*(\S.*)", re.IGNORECASE)


def gold_answer(solution: str) -> str | None:
    """The answer in a data file's field: after GSM8K's ####, in MATH's last box, or all of it."""
    if marked := _HASHES.findall(solution):
        return str(marked[-1]).strip()
    return (_last_box(solution) if _BOX.search(solution) else solution.strip()) or None


def final_answer(text: str, tags: TagOptions, *, truncated: bool = False) -> str | None:
    """What a completion gives as its answer, after its reasoning.

    In order: the answer tag, the last box, `#### x`, "the answer is x", and the last value. A
    text that was cut off has an answer only if it had closed a tag or a box.
    """
    text = text.rpartition(f"</{tags.reasoning_tag}>")[2].partition(f"<{tags.reasoning_tag}>")[0]
    _, *blocks = text.split(f"<{tags.answer_tag}>")
    if blocks:
        parts = [block.partition(f"</{tags.answer_tag}>") for block in blocks]
        given = {inside.strip() for inside, closed, _ in parts if closed}
        if len(given) != 1:  # Never closed, or a choice of answers.
            return None
        (answer,) = given
        return gold_answer(answer)
    if _BOX.search(text):
        return _last_box(text)
    if truncated:
        return None
    # Markdown headings also start with ####, but go on with a word.
    marked = [line for line in _HASHES.findall(text) if not re.match(r"\W*[^\W\d]{2}", line)]
    if stated := marked or _PHRASE.findall(text):
        result = stated[-1].rpartition("=")[2] if "$" not in stated[-1] else stated[-1]
        return next(iter(_values(result)), result.strip(" .*")) or None
    return next(reversed(_values(text)), None)


def numbers_in(text: str) -> set[str]:
    return set(re.findall(_NUMBER, text))


def _values(text: str) -> list[str]:
    return ["".join(groups).strip() for groups in _VALUE.findall(text)]


def _last_box(text: str) -> str | None:
    *_, box = _BOX.finditer(text)
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : box.end() + brace.start()].strip() or None
    return None
