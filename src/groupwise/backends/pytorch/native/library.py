"""Compile the kernels for this machine, and call them."""

import ctypes
import hashlib
import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from groupwise.errors import first_line

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("*.c"))
# PyTorch has loaded GCC's OpenMP already, so kernels built by GCC run on its threads.
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp")
X86_FLAGS = ("-mprefer-vector-width=512",)
# Without -Bsymbolic, a kernel's call could reach another library's function of the same name.
LINKING = ("-shared", "-fPIC", *["-Wl,-Bsymbolic"] * (platform.system() == "Linux"))


def build(*extra_flags: str) -> ctypes.CDLL:
    """Load the kernels, compiling them unless this very build is in the user's cache."""
    flags = FLAGS + X86_FLAGS * (platform.machine() == "x86_64") + extra_flags
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    # The macros name the compiler and the CPU's features, which differ across a shared disk.
    identity = [_run(*compiler, "-dM", "-E", "-x", "c", os.devnull), *compiler]
    identity += [path.read_text() for path in sorted(FOLDER.glob("*.[ch]"))]
    name = f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError):  # It is missing or damaged, or the user has no home.
        return _declare(ctypes.CDLL(str(_cache() / name)))

    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        _run(*compiler, *LINKING, *SOURCES, "-o", built, "-lm")
        with suppress(OSError, RuntimeError):  # Without a cache, each start takes longer.
            stored = _cache() / name
            stored.parent.mkdir(parents=True, exist_ok=True)
            os.replace(shutil.copy(built, stored.with_suffix(f".{uuid.uuid4().hex}")), stored)
            return _declare(ctypes.CDLL(str(stored)))
        return _declare(ctypes.CDLL(str(built)))


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "groupwise")


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(done.stderr or f"{command[0]} failed")
    return done.stdout


def _declare(library: ctypes.CDLL) -> ctypes.CDLL:
    """Read the arguments' types from the source, so that the two cannot disagree."""
    scalars = {"count": ctypes.c_int64, "float": ctypes.c_float}
    for source in SOURCES:
        for name, arguments in re.findall(r"^void (\w+)\(([^)]*)\)", source.read_text(), re.M):
            kernel = getattr(library, name)
            kernel.restype = None
            kernel.argtypes = [
                ctypes.c_void_p if "*" in argument else scalars[argument.split()[0]]
                for argument in arguments.split(",")
            ]
    return library


@cache
def load() -> ctypes.CDLL:
    return build()


@cache
def available() -> bool:
    try:
        load()
    except OSError as error:
        log.warning(
            "The CPU kernels cannot be compiled (%s), so training will be slower. Install GCC, or "
            "name a C compiler with OpenMP in CC. --no-cpu-kernels silences this.",
            first_line(error),
        )
        return False
    return True


def constant(name: str) -> int:
    return ctypes.c_int64.in_dll(load(), name).value


class Struct:
    """A C structure of addresses and integers. It keeps what it points to alive."""

    def __init__(self, *fields: "Argument") -> None:
        self._fields = fields
        self._memory = (ctypes.c_int64 * len(fields))(*map(_value, fields))

    def data_ptr(self) -> int:
        return ctypes.addressof(self._memory)


Argument = torch.Tensor | Struct | float | None


def _value(argument: Argument) -> Any:
    return argument.data_ptr() if isinstance(argument, torch.Tensor | Struct) else argument or 0


def call(kernel: str, *arguments: Argument) -> None:
    """Run a kernel. A tensor is passed as its address: its layout is the caller's to ensure."""
    getattr(load(), kernel)(*map(_value, arguments), torch.get_num_threads())
