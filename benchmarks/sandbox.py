"""Programs a second in each isolation, run one at a time: `python -m benchmarks.sandbox`."""

import argparse
import time

from groupwise.errors import UsageError
from groupwise.sandbox import Sandbox

PROGRAMS = {
    "small": "print(sum(range(10)))",
    "NumPy": "import numpy; print(numpy.arange(10).sum())",
    "SymPy": "import sympy; print(sympy.binomial(10, 2))",
}


def rate(sandbox: Sandbox, code: str, seconds: float) -> float:
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        outcome = sandbox.run(code)
        if outcome.stdout != "45\n":
            raise SystemExit(f"A program failed under {sandbox.isolation}: {outcome}")
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="time for each figure")
    seconds = parser.parse_args().seconds
    for isolation in ("bubblewrap", "landlock", "seatbelt", "none"):
        try:
            sandbox = Sandbox(isolation)
        except UsageError:
            print(f"{isolation:<12}not available")
            continue
        rates = (f"{name} {rate(sandbox, code, seconds):.1f}/s" for name, code in PROGRAMS.items())
        print(f"{isolation:<12}{'   '.join(rates)}")


if __name__ == "__main__":
    main()
