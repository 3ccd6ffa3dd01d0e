"""The cache folder keeps to its limit, and loses nothing that is in use or that compiling does not bring back."""

import os
import subprocess
import sys
import time

import pytest
import torch

import toolkit as tk
from toolkit import cache_limit, paths

USE = "from toolkit import paths; paths.cache_dir(); print(flush=True); input()"
KEPT = "trials.sqlite", "benchmarks/gpt2_tuning.json", "kernels/mine.py", "triton/python/setup.py"


def put(path, days_old):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    os.utime(path, (time.time() - days_old * 86400,) * 2)
    return path


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Four entries, oldest first, in a folder with room for two."""
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TOOLKIT_CACHE_GB", "2.5e-6")
    for name in KEPT:
        put(tmp_path / name, 100)
    names = (
        f"triton/{'A' * 52}/k.cubin",
        f"inductor/ab/c{'a' * 51}.py",
        f"kernels/k{'0' * 32}.py",
        f"triton/{'B' * 52}/k",
    )
    return [put(tmp_path / name, 9 - age) for age, name in enumerate(names)]


def start():
    process = subprocess.Popen([sys.executable, "-c", USE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline()
    return process


def test_the_last_process_to_end_drops_the_oldest(compiled, tmp_path):
    first, second = start(), start()
    first.communicate("\n")
    assert all(path.exists() for path in compiled)
    second.communicate("\n")
    assert [path.exists() for path in compiled] == [False, False, True, True] and not compiled[0].parent.exists()
    assert all((tmp_path / name).exists() for name in KEPT)


def test_after_a_killed_process_the_next_one_drops_them(compiled, tmp_path):
    put(tmp_path / "in-use.lock", 2)
    paths.cache_dir()
    assert [path.exists() for path in compiled] == [False, False, True, True]


@pytest.mark.contract
def test_all_that_a_compilation_leaves_counts():
    tk.inspect(torch.sin, torch.ones(8), target="h100").kernels[0].ptx  # noqa: B018
    folder = paths.cache_dir()
    counted = {path.relative_to(folder).parts[0] for _, _, path in cache_limit._entries(folder)}
    assert counted >= {"kernels", "triton", "inductor"}


@pytest.mark.parametrize("limit", ["5GB", "-1", "nan"])
def test_a_bad_limit(limit, monkeypatch):
    monkeypatch.setenv("TOOLKIT_CACHE_GB", limit)
    with pytest.raises(tk.ToolkitError, match="number of gigabytes"):
        paths.cache_dir()
