"""The process behind `SymbolicChecker`: a JSON question in and a verdict out, a line each."""

import contextlib
import json
import resource
import signal
import sys

import psutil

from groupwise.answers.matching import equivalent

_MEMORY_BYTES = 2**30


def judge(answer: str, gold: str, tolerance: float) -> str:
    try:
        return "right" if equivalent(answer, gold, tolerance) else "wrong"
    except MemoryError:
        return "timeout"
    except Exception:  # SymPy refuses nonsense with errors of every type.
        return "wrong"


def serve(deadline: float) -> None:
    cap = psutil.Process().memory_info().vms + _MEMORY_BYTES
    with contextlib.suppress(ValueError, OSError):  # The system has a lower cap, or allows none.
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    # The kernel ends the process, so this works inside a long C call and if the parent has died.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    equivalent(r"\sqrt{2}+x", "0", 0)  # Finishes SymPy's lazy imports before any clock runs.
    print("ready", flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_REAL, deadline)
        verdict = judge(*json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(verdict, flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
