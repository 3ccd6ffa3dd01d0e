import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import toolkit as tk
from toolkit.autotune.search.store import Store
from toolkit.records.tuning import Trial

SAMPLES = Path(__file__).parent.parent / "samples"


def test_two_processes_share_a_new_store(tmp_path):
    script = """
import sys
sys.modules["toolkit.autotune"] = package = type(sys)("toolkit.autotune")  # spares each the import of torch
package.__path__ = [sys.argv[3]]
from toolkit.autotune.search.store import Store
from toolkit.records.tuning import Trial
store = Store(sys.argv[1])
for block in range(300):
    store.add("search", "plan", Trial({"BLOCK": block, "who": sys.argv[2]}, "compiled"))
"""
    path, package = tmp_path / "trials.sqlite", Path(tk.__file__).parent / "autotune"
    writers = [subprocess.Popen([sys.executable, "-W", "error", "-c", script, path, who, package]) for who in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    with closing(Store(path)) as store:
        assert len(store.trials("search")) == 600 and store.trials("another") == []


def test_a_store_needs_no_shared_memory_even_if_it_was_made_with_a_write_ahead_log(tmp_path):
    """A network file system cannot hold the memory-mapped index of such a log."""
    path = shutil.copy(SAMPLES / "trials.v1.sqlite", tmp_path / "trials.sqlite")
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA journal_mode = WAL").fetchone() == ("wal",)
    with closing(Store(path)) as store:
        store.add("search", "plan", Trial({"BLOCK": 1}, "compiled"))
        assert [file.name for file in tmp_path.iterdir()] == ["trials.sqlite"] and store.trials("sample")


def test_a_default_store_that_cannot_be_opened_ends_no_tuning(tmp_path, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(tmp_path))
    (tmp_path / "trials.sqlite").mkdir()
    with pytest.warns(tk.errors.ToolkitWarning, match="trials are not kept"), closing(Store(True)) as store:
        store.add("search", "plan", Trial({"BLOCK": 1}, "compiled"))
        assert len(store.trials("search")) == 1


def test_text_stays_text(tmp_path):
    hostile = "'); DROP TABLE trials; --"
    with closing(Store(tmp_path / "t.sqlite")) as store:
        store.add(hostile, hostile, Trial({hostile: hostile}, "crashed", reason=hostile))
        assert store.trials(hostile) == [
            (hostile, Trial({hostile: hostile}, "crashed", reason=hostile, from_store=True))
        ]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TABLE theirs (a)", "another program's database"),
        ("PRAGMA application_id = 0x544B5452; PRAGMA user_version = 2", "version 2"),
        (None, "cannot be a store"),
    ],
)
def test_a_foreign_newer_or_damaged_store_is_named_and_left_alone(tmp_path, sql, message):
    path = tmp_path / "other.db"
    if sql:
        with closing(sqlite3.connect(path)) as database:
            database.executescript(sql)
    else:
        path.write_text("not a database " * 100)
    before = path.read_bytes()
    with pytest.raises(tk.ToolkitError, match=f"other.db.*{message}"):
        Store(path)
    assert path.read_bytes() == before


def test_a_store_of_version_1_opens(tmp_path):
    with closing(Store(shutil.copy(SAMPLES / "trials.v1.sqlite", tmp_path))) as store:
        ((_, trial),) = store.trials("sample")
    assert (trial.config, trial.status, trial.registers) == ({"BLOCK": 1024, "num_warps": 4}, "compiled", 22)
