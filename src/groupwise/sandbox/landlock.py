"""Landlock rulesets, with which a process shuts itself out of the file system."""

import ctypes
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

_CREATE_RULESET, _ADD_RULE = 444, 445  # The same numbers on x86-64 and aarch64.
_RULE_PATH_BENEATH = 1
_WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 1, 1 << 2, 1 << 3
_REMOVE_FILE, _MAKE_FILE = 1 << 5, 1 << 8
# The rights of Landlock's first version. The seccomp filter refuses what later ones add, so that
# the guarantees do not depend on the kernel's age.
_ALL_RIGHTS = (1 << 13) - 1


@contextmanager
def ruleset(readable: Iterable[Path], scratch: Path | None) -> Iterator[int]:
    """The descriptor of a ruleset that opens `readable`, the scratch folder and the null device."""
    attributes = struct.pack("=Q", _ALL_RIGHTS)
    descriptor = _syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path in readable:
            _allow(descriptor, path, _READ_FILE | _READ_DIR if path.is_dir() else _READ_FILE)
        _allow(descriptor, Path(os.devnull), _READ_FILE | _WRITE_FILE)
        if scratch:
            rights = _READ_DIR | _READ_FILE | _WRITE_FILE | _MAKE_FILE | _REMOVE_FILE
            _allow(descriptor, scratch, rights)
        yield descriptor
    finally:
        os.close(descriptor)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    target = os.open(path, os.O_PATH)
    try:
        _syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, target), 0)
    finally:
        os.close(target)


def _syscall(*arguments: int | bytes) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(f"the kernel refused Landlock: {os.strerror(ctypes.get_errno())}")
    return result
