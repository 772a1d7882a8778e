"""Whether an answer equals the gold one: plain numbers here, and the rest by math-verify."""

import atexit
import json
import logging
import re
import subprocess
import sys
import threading
from fractions import Fraction
from functools import cache, lru_cache

log = logging.getLogger(__name__)

DEADLINE_SECONDS = 5.0

_PLAIN_NUMBER = re.compile(r"-?(?:\d{1,300}(?:\.\d{1,300})?|\.\d{1,300}|\d{1,300}/[1-9]\d{0,300})")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")


def same_answer(answer: str, gold: str) -> bool:
    answer, gold = _tidy(answer), _tidy(gold)
    if answer == gold:
        return True
    if (given := _number(answer)) is not None and (wanted := _number(gold)) is not None:
        return given == wanted
    return _symbolically_equal(answer, gold)


def same_number(answer: str, gold: str) -> bool:
    """False unless both are plain numbers, so it never waits for the symbolic checker."""
    return (given := _number(_tidy(answer))) is not None and given == _number(_tidy(gold))


def _tidy(text: str) -> str:
    text = text.replace("\u2212", "-").replace("**", "" if text.startswith("**") else "^")
    return re.sub(r"\\[!,]|\\?[$€£]", "", text).strip().removesuffix(".")


def _number(text: str) -> Fraction | None:
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    return Fraction(text) if _PLAIN_NUMBER.fullmatch(text) else None


@lru_cache(maxsize=4096)
def _symbolically_equal(answer: str, gold: str) -> bool:
    return _shared_checker().equal(answer, gold)


@cache
def _shared_checker() -> "SymbolicChecker":
    checker = SymbolicChecker(DEADLINE_SECONDS)
    atexit.register(checker.close)
    return checker


class SymbolicChecker:
    """math-verify in a process of its own, since SymPy can compute for ever in a single call."""

    def __init__(self, deadline: float) -> None:
        self._command = [sys.executable, "-P", "-m", "groupwise.answers.worker", str(deadline)]
        self._worker: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def equal(self, answer: str, gold: str) -> bool:
        with self._lock:
            try:
                reply = self._ask(json.dumps([answer, gold]))
            except BaseException:  # After an interrupt, the next reply would be this one's.
                self.close()
                raise
            if not reply:
                self.close()
                log.warning("Checking the answer %.60r took too long. It counts as wrong.", answer)
            return reply == "true"

    def _ask(self, question: str) -> str:
        fresh = self._worker is None
        worker = self._worker = self._worker or subprocess.Popen(
            self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert worker.stdin
        assert worker.stdout
        if fresh and not worker.stdout.readline():
            raise RuntimeError("The answer checker did not start. Is math-verify installed?")
        print(question, file=worker.stdin, flush=True)
        return worker.stdout.readline().strip()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.kill()
            worker.communicate()
