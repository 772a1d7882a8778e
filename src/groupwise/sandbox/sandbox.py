"""Choose an isolation, prove it, and run programs in it."""

import logging
import shutil
import sys
import tempfile
from typing import Literal

from groupwise.errors import GraderError, UsageError, suggestion
from groupwise.sandbox.interpreter import readable_paths
from groupwise.sandbox.isolations import LAUNCHES, Isolation
from groupwise.sandbox.process import started
from groupwise.sandbox.records import Limits, Outcome
from groupwise.sandbox.watch import watch

log = logging.getLogger(__name__)

_NATIVE: dict[str, tuple[Isolation, ...]] = {
    "linux": ("bubblewrap", "landlock"),
    "darwin": ("seatbelt",),
}

_PROOF = """
import importlib.util, os, sys

for package in ("numpy", "sympy"):
    if importlib.util.find_spec(package) is None:
        sys.exit(f"a program cannot import {package}")
try:
    open(input())
except OSError:
    pass
else:
    sys.exit("a program could read a file outside it")
try:
    child = os.fork()
except OSError:
    pass
else:
    sys.exit("a program could fork" if child else None)
"""


class Sandbox:
    """Runs untrusted Python, each program in a fresh process. Threads may share one."""

    def __init__(
        self,
        isolation: Literal["auto"] | Isolation = "auto",
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    ) -> None:
        self.limits = limits
        self._readable = readable_paths()
        self.isolation = self._choose(isolation)

    def run(self, code: str, stdin: str = "") -> Outcome:
        """Run `code` as a script. Whatever it does, nothing of it is left running afterwards."""
        try:
            return self._run(self.isolation, self.limits, code, stdin)
        except OSError as error:
            raise GraderError(
                f"The sandbox ({self.isolation}) could not start a program: {error}"
            ) from error

    def _run(self, isolation: Isolation, limits: Limits, code: str, stdin: str) -> Outcome:
        with (
            LAUNCHES[isolation](self._readable) as launch,
            started(code, stdin, launch, limits) as process,
        ):
            return watch(process, limits)

    def _choose(self, wanted: Literal["auto"] | Isolation) -> Isolation:
        if wanted not in (known := ["auto", *LAUNCHES]):
            raise UsageError(
                f"sandbox must be one of {', '.join(known)}, not {wanted!r}."
                + suggestion(wanted, known)
            )
        faults: dict[Isolation, str] = {}
        for isolation in _NATIVE.get(sys.platform, ()) if wanted == "auto" else (wanted,):
            if fault := self._fault(isolation):
                faults[isolation] = fault
                continue
            if isolation == "none":
                log.warning(
                    "sandbox=none: model-written programs can read and change your files, "
                    "and use the network."
                )
            elif "bubblewrap" in faults and shutil.which("bwrap"):
                log.warning(
                    "Bubblewrap is installed but unusable (%s), so programs run under Landlock.",
                    faults["bubblewrap"],
                )
            return isolation
        raise _refusal(faults)

    def _fault(self, isolation: Isolation) -> str | None:
        """Why an isolation is of no use here, if it is not."""
        if isolation != "none" and isolation not in _NATIVE.get(sys.platform, ()):
            return f"it does not run on {sys.platform}"
        proof = "" if isolation == "none" else _PROOF
        try:
            with tempfile.NamedTemporaryFile() as outside:
                # Under the default limits, since the user's may be too tight for the proof.
                outcome = self._run(isolation, Limits(), proof, outside.name)
        except OSError as error:
            return str(error)
        if outcome.status == "ok":
            return None
        return outcome.stderr.strip().rpartition("\n")[2] or f"a trial ended in {outcome.status}"


def _refusal(faults: dict[Isolation, str]) -> UsageError:
    causes = "; ".join(f"{isolation}: {fault}" for isolation, fault in faults.items())
    return UsageError(
        f"No sandbox can run model-written programs ({causes or f'none for {sys.platform}'}). "
        "On Linux, install bubblewrap and allow it user namespaces, or use a kernel with Landlock "
        "(5.13 or later); sandbox=auto takes whichever works. To let programs reach your files "
        "and the network instead, set sandbox=none."
    )
