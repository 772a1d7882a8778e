"""The first code in a program's process: it gives up its powers, then runs the program.

It is passed to `python -c`, so it cannot import Groupwise. Every program pays for its imports, so
they are few.
"""

import gc
import marshal
import os
import resource
import site
import sys

OUT_OF_MEMORY = 99
"""The exit status after a MemoryError. Faking it only swaps one failure for another."""

_PR_SET_PDEATHSIG = 1
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SIGKILL = 9
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446


def _apply_limits(rlimits: dict[int, int]) -> None:
    for kind, wanted in rlimits.items():
        ceiling = resource.getrlimit(kind)[1]
        value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (value, value))


def _confine(seccomp: bytes, ruleset: int | None) -> None:
    """Drop root's capabilities, and enter the Landlock ruleset and the filter, all for good."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)

    def call(function: str, *arguments: int) -> None:
        # These functions are variadic, and the kernel insists that unused arguments be zero.
        padded = (*arguments, 0, 0, 0, 0)[:5]
        if getattr(libc, function)(*map(ctypes.c_ulong, padded)):
            raise OSError(f"{function}({arguments[0]}): {os.strerror(ctypes.get_errno())}")

    class Filter(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    no_capabilities = (ctypes.c_uint32 * 6)()
    program = Filter(len(seccomp) // 8, seccomp)

    call("capset", ctypes.addressof(header), ctypes.addressof(no_capabilities))
    call("prctl", _PR_SET_PDEATHSIG, _SIGKILL)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1)
    if ruleset is not None:
        call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset)
        os.close(ruleset)
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(program))


def _execute(code: str) -> None:
    """Run `code` as a script, in a `__main__` of its own."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    reserve = bytes(4 << 20)  # Room to report that the program used all the rest.
    try:
        exec(compile(code, "<program>", "exec"), vars(module))
    except Exception as error:
        del reserve
        # The first frame is this one, and not the program's.
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        sys.__excepthook__(type(error), error.with_traceback(frames), frames)
        sys.exit(OUT_OF_MEMORY if isinstance(error, MemoryError) else 1)


def _main() -> None:
    with open(int(sys.argv[1]), "rb") as file:
        job = marshal.loads(file.read())
    sys.argv = ["<program>", *job["arguments"]]
    sys.path += job["packages"]
    site.setquit()  # Programs call exit(), which -S leaves out.
    if job["seccomp"] is not None:
        _confine(job["seccomp"], job["ruleset"])
    _apply_limits(job["rlimits"])
    gc.freeze()  # Collecting our own objects at exit would take a tenth of a small program's time.
    # The pipe is closed before the program's first line, so the program has no say in what it
    # carries. If the parent is already dead, the write fails and the program never runs.
    os.write(job["started"], b"+")
    os.close(job["started"])
    _execute(job["code"])


if __name__ == "__main__":
    _main()
