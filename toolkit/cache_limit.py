"""The size limit of the toolkit's cache folder. Compiled code is dropped, oldest first, while no process uses any."""

import atexit
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from toolkit.errors import ToolkitError

DEFAULT_GB = 5.0
_DAY_S = 24 * 3600
# What compiling makes again. Trials, results, and whatever else a user keeps in the folder are not among it.
_COMPILED = ("kernels/*", "triton/*", "inductor/??/*", "inductor-on-gpu/??/*")
_DIGEST = re.compile(r"[A-Za-z0-9]{32}")
_locks: dict[Path, IO[str]] = {}


def use(folder: Path) -> None:
    """Hold a shared lock on the folder until this process ends. The last process to end trims it.

    Since a process may be killed, one that starts alone trims it too, if none has for a day.
    """
    path, limit = folder / "in-use.lock", limit_bytes()
    if folder in _locks and path.exists():
        return
    # With no locks, as on Windows and some network file systems, nothing tells what is in use, so all is kept.
    with suppress(OSError, ImportError):
        import fcntl

        lock = _locks[folder] = path.open("a+")
        atexit.register(lock.close)  # handlers run in reverse, so after the trimming below
        if time.time() - path.stat().st_mtime > _DAY_S:
            _trim_if_alone(lock, limit, os.getpid())
        fcntl.flock(lock, fcntl.LOCK_SH)
        atexit.register(_trim_if_alone, lock, limit, os.getpid())


def limit_bytes() -> float:
    given = os.environ.get("TOOLKIT_CACHE_GB") or str(DEFAULT_GB)
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise ToolkitError(f"TOOLKIT_CACHE_GB is {given!r:.40}. Set it to a number of gigabytes, or to inf for no limit.")


def _trim_if_alone(lock: IO[str], limit: float, process: int) -> None:
    import fcntl

    with suppress(OSError):
        if os.getpid() == process:  # a fork shares its parent's lock
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):  # else the folder was made anew
                _trim(Path(lock.name).parent, limit)
                os.utime(lock.name)


def _trim(folder: Path, limit: float) -> None:
    entries = sorted(_entries(folder))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in entries:
        if excess <= 0:
            return
        with suppress(OSError):  # another user's
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            excess -= size


def _entries(folder: Path) -> Iterator[tuple[float, int, Path]]:
    """(when it was last read or written, bytes, path). The files of one Triton kernel go together."""
    for pattern in _COMPILED:
        if (folder / pattern.partition("/")[0]).is_symlink():  # perhaps to a cache that other programs use
            continue
        for path in folder.glob(pattern):
            if _DIGEST.match(path.name):
                with suppress(OSError):
                    files = [each.lstat() for each in (path.iterdir() if path.is_dir() else [path])]
                    used = max((max(each.st_atime, each.st_mtime) for each in files), default=0)
                    yield used, sum(each.st_size for each in files), path
