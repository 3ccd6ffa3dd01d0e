"""Where the toolkit keeps files of its own, and what to say when a cache folder cannot be used."""

import errno
import getpass
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit import cache_limit
from toolkit.errors import FileError

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)] + ["File size limit exceeded"]
_NO_ACCESS = [os.strerror(code) for code in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)]
_PROBE_BYTES = 1 << 20
_OWNERS = {
    "TOOLKIT_CACHE_DIR": "The toolkit's cache folder",
    "TORCHINDUCTOR_CACHE_DIR": "Inductor's cache folder",
    "TRITON_CACHE_DIR": "Triton's cache folder",
    "TMPDIR": "The folder for temporary files",
}


def cache_dir(*parts: str) -> Path:
    """A folder for files that can be made again: under $TOOLKIT_CACHE_DIR, else the user's cache folder."""
    root = _folder("TOOLKIT_CACHE_DIR")
    folder = _made(root.joinpath(*parts), "TOOLKIT_CACHE_DIR")
    cache_limit.use(root)
    return folder


def make_inductor_cache_dir() -> None:
    """Importing Dynamo makes this folder, and an import that fails there leaves torch half imported."""
    _made(_folder("TORCHINDUCTOR_CACHE_DIR"), "TORCHINDUCTOR_CACHE_DIR")


@contextmanager
def naming_cache_errors() -> Iterator[None]:
    """Around code that writes to a cache folder: an error that the folder caused is replaced by one that names it."""
    try:
        yield
    except Exception as error:
        if storage := storage_error(str(error)):
            raise storage from None
        raise


def storage_error(message: str) -> FileError | None:
    """The error to raise in place of `message`, a compiler's or an OSError's, if a cache folder is its cause."""
    no_room = next((reason for reason in _NO_ROOM if reason in message), None)
    if not no_room and not any(reason in message for reason in _NO_ACCESS):
        return None
    folders = {variable: _folder(variable) for variable in _OWNERS}
    paths = [Path(path) for path in re.findall(r"(?<![\w.])/[^\s'\":]+", message)]
    # Making a folder can fail at one of its parents.
    named = [v for v, own in folders.items() if any(p.is_relative_to(own) or own.is_relative_to(p) for p in paths)]
    for variable in [*named, *folders] if no_room else named:
        if problem := _problem(folders[variable], variable):
            return problem
    # A compiler deletes what it could not finish, which can leave room for the probe.
    if no_room and (caches := [variable for variable in named if variable != "TMPDIR"]):
        fullest = min(caches, key=lambda variable: shutil.disk_usage(folders[variable]).free)
        return _unusable(folders[fullest], fullest, "is full", no_room)
    return None


def _folder(variable: str) -> Path:
    """With no variable set, the folder that its owner falls back on."""
    if given := os.environ.get(variable):
        return Path(given).absolute()
    if variable == "TOOLKIT_CACHE_DIR":
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "inductor-toolkit")
    if variable == "TORCHINDUCTOR_CACHE_DIR":
        return Path(tempfile.gettempdir(), f"torchinductor_{_user()}")
    if variable == "TRITON_CACHE_DIR":
        return _folder("TORCHINDUCTOR_CACHE_DIR") / "triton"
    return Path(tempfile.gettempdir())


def _user() -> str:
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid_{os.getuid()}"


def _made(folder: Path, variable: str) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable(folder, variable, "cannot be made", error.strerror) from None
    return folder


def _problem(folder: Path, variable: str) -> FileError | None:
    try:
        with tempfile.TemporaryFile(dir=_made(folder, variable)) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
    except FileError as error:
        return error
    except OSError as error:
        state = "is full" if error.strerror in _NO_ROOM else "cannot be written"
        return _unusable(folder, variable, state, error.strerror)
    return None


def _unusable(folder: Path, variable: str, state: str, reason: str | None) -> FileError:
    # The toolkit's child processes keep Inductor's and Triton's files inside its own folder.
    if folder.is_relative_to(_folder("TOOLKIT_CACHE_DIR")):
        variable = "TOOLKIT_CACHE_DIR"
    first = "Free some space there, or set" if reason in _NO_ROOM else "Set"
    return FileError(
        f"{_OWNERS[variable]}, {folder}, {state}: {reason}. {first} {variable} to a folder that you can write."
    )
