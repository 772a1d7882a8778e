"""Say why the pinned packages cannot be installed here, before pip fails to resolve them.

It has to run on the old Pythons that it refuses.
"""

import platform
import sys


def obstacle(python: tuple, system: str, machine: str, macos: str) -> str:
    """Empty if there is none. `macos` is that system's version, such as 14.5."""
    if python < (3, 11):
        return (
            f"Groupwise needs Python 3.11 or newer, and this is {python[0]}.{python[1]}. Install "
            "one, and name it: make quickstart PYTHON=python3.12"
        )
    if system == "Darwin" and machine != "arm64":
        return (
            "PyTorch has no build for Intel Macs. On Apple silicon, this Python is an Intel one: "
            "name an arm64 one in PYTHON. Otherwise use Linux, in a container if need be."
        )
    if system == "Darwin" and int(macos.partition(".")[0]) < 14:
        return f"PyTorch needs macOS 14 or newer, and this is {macos}. Upgrade macOS, or use Linux."
    if system == "Windows":
        return "The Makefile needs Linux or macOS. On Windows, run it in WSL."
    return ""


if __name__ == "__main__":
    found = obstacle(sys.version_info, platform.system(), platform.machine(), platform.mac_ver()[0])
    sys.exit(f"Error: {found}" if found else 0)
