"""The process behind `SymbolicChecker`: a JSON pair in and a verdict out, a line each."""

import faulthandler
import json
import logging
import os
import signal
import sys

from math_verify import LatexExtractionConfig, parse, verify


def equal(answer: str, gold: str) -> bool:
    def read(text: str) -> list[object]:
        found: list[object] = parse(
            f"\\boxed{{{text}}}", [LatexExtractionConfig()], parsing_timeout=None
        )
        return found

    return bool(verify(read(gold), read(answer), timeout_seconds=None))


def serve(deadline: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    logging.disable(logging.CRITICAL)
    equal("x", "1")  # Loads the parser before any clock runs.
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # This watchdog needs no interpreter lock, and fires even if the parent has died.
            faulthandler.dump_traceback_later(deadline, exit=True, file=nowhere)
            verdict = equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
