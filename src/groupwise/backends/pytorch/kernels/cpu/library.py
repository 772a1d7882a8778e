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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

import torch

from groupwise.errors import first_line
from groupwise.system import atomic
from groupwise.system.cache import cache_folder

log = logging.getLogger(__name__)

FOLDER = Path(__file__).parent / "csrc"
SOURCES = sorted(FOLDER.glob("*.c"))
# PyTorch has loaded GCC's OpenMP already, so kernels built by GCC run on its threads.
FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-trapping-math", "-fopenmp")
# Without -Bsymbolic, a kernel's call could reach another library's function of the same name.
LINKING = ("-shared", *["-Wl,-Bsymbolic"] * (platform.system() == "Linux"))


def build(*extra_flags: str) -> ctypes.CDLL:
    """Load the kernels, compiling them unless this very build is in the user's cache."""
    flags = FLAGS + _x86_flags() + extra_flags
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *flags]
    # The macros name the compiler and the CPU's features, which differ across a shared disk.
    identity = [_run(*compiler, "-dM", "-E", "-x", "c", os.devnull), *compiler]
    identity += [path.read_text() for path in sorted(FOLDER.glob("*.[ch]"))]
    name = f"kernels-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.so"
    with suppress(OSError, RuntimeError):  # It is missing or damaged, or the user has no home.
        return _declare(ctypes.CDLL(str(cache_folder() / name)))

    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, name)
        objects = {source: Path(folder, source.stem + ".o") for source in SOURCES}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda c: _run(*compiler, "-fPIC", "-c", c, "-o", objects[c]), SOURCES))
        _run(*compiler, *LINKING, *objects.values(), "-o", built, "-lm")
        with suppress(OSError, RuntimeError):  # Without a cache, each start takes longer.
            with atomic.new_file(cache_folder() / name) as draft:
                shutil.copy(built, draft)
            return _declare(ctypes.CDLL(str(cache_folder() / name)))
        return _declare(ctypes.CDLL(str(built)))


def _x86_flags() -> tuple[str, ...]:
    """Return compiler flags that allow AVX-512 only where PyTorch itself uses it."""
    if platform.machine() != "x86_64":
        return ()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return ("-mprefer-vector-width=512",) if is_wide else ("-mno-avx512f",)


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
    return _constant(load(), name)


@cache
def _constant(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_int64.in_dll(library, name).value


class Format(IntEnum):
    """How a product reads its weights and its inputs. kernels.h describes each."""

    FLOAT32 = 0
    WIDENED = 1
    ROUNDED = 2
    PAIRED = 3
    INT16 = 4


class Struct:
    """A C structure of addresses and integers. It keeps what it points to alive."""

    def __init__(self, *fields: "Argument") -> None:
        self._fields = fields
        self._memory = (ctypes.c_int64 * len(fields))(*_values(fields))

    def data_ptr(self) -> int:
        return ctypes.addressof(self._memory)


Argument = torch.Tensor | Struct | float | None
_NUMBERS = (int, float)


def _values(arguments: tuple[Any, ...]) -> list[Any]:
    return [x if isinstance(x, _NUMBERS) else 0 if x is None else x.data_ptr() for x in arguments]


def call(kernel: str, *arguments: Argument) -> None:
    """Run a kernel. A tensor is passed as its address: its layout is the caller's to ensure."""
    getattr(load(), kernel)(*_values(arguments), torch.get_num_threads())


def dense(x: torch.Tensor) -> torch.Tensor:
    """Return `x` contiguous, if it is float32 on the CPU. A kernel cannot check that itself."""
    return on_cpu(x, torch.float32).contiguous()


def on_cpu(x: torch.Tensor, *dtypes: torch.dtype) -> torch.Tensor:
    if x.dtype not in dtypes or not x.is_cpu:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(
            f"The CPU kernels take {names}, but got {x.dtype} on {x.device}. Do not move the "
            "model or turn on autocast while Groupwise has it: set dtype and device instead."
        )
    return x


def format_of(weight: torch.Tensor, bfloat16_format: Format) -> Format:
    is_float32 = on_cpu(weight, torch.float32, torch.bfloat16).dtype == torch.float32
    return Format.FLOAT32 if is_float32 else bfloat16_format
