"""How much main memory this process holds, and how much more it may take."""

import ctypes
import sys
from pathlib import Path

import psutil

# The limit, the usage and the usage's reclaimable part, in cgroups v2 and v1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_resident() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would count the parent's peak as well.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def release() -> None:
    """Return freed memory to the system, where the C library is one that keeps it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def available(root: Path = Path("/")) -> int:
    """Free memory: the machine's, or less where a container or a job scheduler sets a limit."""
    room = [int(psutil.virtual_memory().available)]
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        for controller, *files in _CGROUP_FILES:
            if controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                mount = root / "sys/fs/cgroup" / controller
                room += [
                    headroom
                    for level in (group, *group.parents)
                    if (headroom := _headroom(mount / level, *files)) is not None
                ]
    return min(room)


def _headroom(folder: Path, limit: str, usage: str, reclaimable: str) -> int | None:
    try:
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        used = int((folder / usage).read_text()) - int(counters.get(reclaimable, 0))
        return int((folder / limit).read_text()) - used
    except (OSError, ValueError):  # This level is not mounted, or its limit is "max".
        return None
