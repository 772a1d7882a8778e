"""A temporary folder for content that came in memory, and that would be too much to keep there."""

import atexit
import hashlib
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from groupwise.errors import UsageError

_PREFIX = "groupwise-spool-"
_LOCK, _READY = ".lock", ".ready"

_making = threading.Lock()
_folder: Path | None = None


def spooled(content: bytes, suffix: str) -> str:
    """Return the path of a file that has this content, and that lasts until the process ends."""
    try:
        path = _own_folder() / f"{hashlib.sha256(content).hexdigest()[:32]}{suffix}"
        if not path.exists():
            draft = path.with_suffix(f".{threading.get_ident()}")
            draft.write_bytes(content)
            draft.replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot keep the images in {tempfile.gettempdir()}: {error.strerror}. Make room, or "
            "name another folder in TMPDIR."
        ) from error
    return str(path)


def is_spooled(path: str) -> bool:
    """Return whether the file will go when this process, or another of the job's, ends."""
    return os.path.basename(os.path.dirname(path)).startswith(_PREFIX)


def _own_folder() -> Path:
    global _folder
    with _making:
        if _folder is None:
            folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
            lock = FileLock(folder / _LOCK, thread_local=False)
            lock.acquire()
            (folder / _READY).touch()
            atexit.register(_remove, folder, lock, os.getpid())
            _folder = folder
            _sweep(folder)
        return _folder


def _remove(folder: Path, lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child inherits the exit handlers.
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _sweep(own: Path) -> None:
    """Remove the folders of processes that were killed, which no longer hold their locks."""
    for folder in own.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or is another user's.
            is_ours = not folder.is_symlink() and folder.stat().st_uid == own.stat().st_uid
            if is_ours and folder != own and (folder / _READY).exists():
                with FileLock(folder / _LOCK, blocking=False):
                    shutil.rmtree(folder, ignore_errors=True)
