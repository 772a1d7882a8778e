"""The Python that programs run in: its command, its environment and the files that it needs."""

import os
import sys
import sysconfig
from pathlib import Path

# The interpreter behind a virtual environment, so that the environment's folder, which may be the
# user's project, can stay hidden.
EXECUTABLE = os.path.realpath(getattr(sys, "_base_executable", sys.executable))

# -S skips .pth files, which are slow and put editable projects on the path. -I would also ignore
# PYTHONHASHSEED.
COMMAND = (EXECUTABLE, "-S", "-P", "-B", "-X", "utf8")

_SYSTEM_LIBRARIES = (
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/local/lib",
    "/usr/share/zoneinfo",
)
_MACOS_LIBRARIES = (
    "/System/Library",
    "/System/Volumes/Preboot/Cryptexes",
    "/private/var/db/dyld",
    "/opt/homebrew/Cellar",
    "/opt/homebrew/opt",
    "/usr/local/Cellar",
    "/usr/local/opt",
)


def environment() -> dict[str, str]:
    """Every variable that a program gets."""
    variables = {
        "PYTHONHASHSEED": "0",  # A program that prints a set earns the same reward each time.
        # Each BLAS thread and each malloc arena reserves address space, which counts as memory.
        "MALLOC_ARENA_MAX": "1",
        "MKL_NUM_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "VECLIB_MAXIMUM_THREADS": "1",
    }
    if search := os.environ.get("LD_LIBRARY_PATH"):  # Clusters' builds find libpython by it.
        variables["LD_LIBRARY_PATH"] = search
    return variables


def package_folders() -> list[str]:
    """Where installed packages lie. The rest of `sys.path` holds the user's own code."""
    names = ("site-packages", "dist-packages")
    return [os.path.realpath(entry) for entry in sys.path if Path(entry).name in names]


def readable_paths() -> list[Path]:
    """The files and folders that a program may read, none inside another."""
    wanted = [
        EXECUTABLE,
        sysconfig.get_path("stdlib"),
        os.path.join(sys.base_prefix, "lib"),
        os.path.join(sys.base_exec_prefix, sys.platlibdir),
        *package_folders(),
        *_SYSTEM_LIBRARIES,
    ]
    if sys.platform == "darwin":
        wanted += _MACOS_LIBRARIES
        if sysconfig.get_config_var("PYTHONFRAMEWORK"):
            wanted.append(sys.base_prefix)  # The executable is a stub that starts another there.
    present = {Path(path) for path in wanted if os.path.exists(path)}
    paths = present | {path.resolve() for path in present}
    return sorted(path for path in paths if paths.isdisjoint(path.parents))
