"""Every trial, written to SQLite as it ends, so that a search goes on where another stopped."""

import contextlib
import json
import os
import sqlite3
import warnings
from dataclasses import replace
from pathlib import Path

from toolkit.autotune.space import identity
from toolkit.errors import FileError, ToolkitWarning
from toolkit.paths import cache_dir
from toolkit.records import codec
from toolkit.records.tuning import Trial

APPLICATION_ID = 0x544B5452  # "TKTR"
VERSION = 1
_WAIT_S = 30


class Store:
    """Trials by search: a digest of the kernel, its arguments, the GPU and the versions. Processes can share one."""

    def __init__(self, place: str | os.PathLike[str] | bool) -> None:
        if not isinstance(place, (str, os.PathLike, bool)):
            raise FileError(f"store={place!r:.40} is no place for trials. Pass a path, True or False.")
        self.path = cache_dir() / "trials.sqlite" if place is True else place and Path(place).expanduser()
        try:
            self._open(self.path or ":memory:")
        except sqlite3.Error as error:
            problem = f"{self.path} cannot be a store of trials: {error}. Pass another store=."
            if place is not True or not isinstance(error, sqlite3.OperationalError):
                raise FileError(problem) from None
            # Some network file systems have no locks. The user named no store, so the tuning goes on without one.
            warnings.warn(f"{problem} This tuning's trials are not kept.", ToolkitWarning, stacklevel=1)
            self._open(":memory:")

    def _open(self, path: str | os.PathLike[str]) -> None:
        self._database = sqlite3.connect(path, timeout=_WAIT_S, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self._database.close()
            raise

    def _prepare(self) -> None:
        run = self._database.execute
        run("BEGIN IMMEDIATE")
        owner, version = (run(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
        if not owner and not run("SELECT 1 FROM sqlite_master").fetchone():
            run("CREATE TABLE trials (search TEXT, plan TEXT, config TEXT, trial TEXT, UNIQUE (search, config))")
            run(f"PRAGMA application_id = {APPLICATION_ID}")
            run(f"PRAGMA user_version = {VERSION}")
        elif owner != APPLICATION_ID:
            raise FileError(f"{self.path} is another program's database, and is left as it is. Pass another store=.")
        elif version > VERSION:
            raise FileError(
                f"{self.path} is a store of version {version}, and this toolkit reads up to {VERSION}. Upgrade."
            )
        run("COMMIT")
        # A write-ahead log needs shared memory, which a network file system lacks. Earlier versions used one, and
        # while another process has such a store open it stays as it is.
        with contextlib.suppress(sqlite3.OperationalError):
            run("PRAGMA journal_mode = DELETE")
        # A trial can be run again, and a flush to a file server would hold up the search.
        run("PRAGMA synchronous = OFF")

    def trials(self, search: str) -> list[tuple[str, Trial]]:
        """What is known of a search, oldest first, each with its plan. A row that cannot be read is tried again."""
        try:
            rows = self._database.execute(
                "SELECT plan, trial FROM trials WHERE search = ? ORDER BY rowid", [search]
            ).fetchall()
        except sqlite3.Error as error:
            raise FileError(f"{self.path} is damaged: {error}. Delete it, or pass another store=.") from None
        found = []
        for plan, text in rows:
            with contextlib.suppress(ValueError, TypeError):
                found.append((plan, replace(codec.decode(Trial, json.loads(text)), from_store=True)))
        return found

    def add(self, search: str, plan: str, trial: Trial) -> None:
        """`plan` is a digest of the space and strategy. A full disk must not end a search, so it only warns."""
        row = [search, plan, identity(trial.config), json.dumps(codec.encode(trial))]
        try:
            self._database.execute("INSERT OR REPLACE INTO trials VALUES (?, ?, ?, ?)", row)
        except sqlite3.Error as error:
            warnings.warn(f"Trials are not being stored in {self.path}: {error}.", ToolkitWarning, stacklevel=1)

    def close(self) -> None:
        self._database.close()
