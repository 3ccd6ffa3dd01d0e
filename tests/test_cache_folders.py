"""A cache folder that is full or cannot be made is named, with the variable that moves it."""

import resource
from contextlib import contextmanager

import pytest
import torch

import toolkit as tk
from tests.codegen import handwritten
from toolkit import paths
from toolkit.errors import FileError
from toolkit.processes import failures


@contextmanager
def no_room():
    """No file may grow past 2 KB, here and in every process that starts meanwhile."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def inspect(target):
    return tk.inspect(lambda x: x.sin(), torch.ones(8), target=target)


@pytest.fixture
def under_a_file(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "cache"


@pytest.mark.parametrize("target", ["h100", "cpu"])
@pytest.mark.parametrize("variable", ["TOOLKIT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"])
def test_a_folder_that_cannot_be_made(variable, target, under_a_file, monkeypatch):
    monkeypatch.setenv(variable, str(under_a_file))
    with pytest.raises(FileError, match=f"cache folder, {under_a_file}.* cannot be made.*Set {variable}"):
        inspect(target)


@pytest.mark.parametrize("target", ["h100", "cpu"])
def test_a_full_folder_is_not_the_compilers_fault(target, tmp_path, monkeypatch):
    from toolkit._seam.inductor import setup

    setup.warm_up()
    monkeypatch.setenv("TOOLKIT_CACHE_DIR", str(tmp_path))
    with pytest.raises(FileError, match=f"{tmp_path}.* is full.*TOOLKIT_CACHE_DIR") as caught, no_room():
        inspect(target)
    assert "++" not in str(caught.value)


def test_tritons_folder_is_named(under_a_file, monkeypatch):
    from triton.runtime.cache import FileCacheManager

    monkeypatch.setenv("TRITON_CACHE_DIR", str(under_a_file))
    with pytest.raises(OSError) as caught:
        FileCacheManager("key")
    assert "Triton's cache folder" in str(failures.shorten(caught.value))


def test_a_tuning_names_tritons_folder(under_a_file, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(under_a_file))
    x, settings = torch.ones(64), {"grid": (1,), "space": {"BLOCK": [64]}, "store": False, "progress": False}
    tuning = tk.tune(handwritten.scale, x, x.clone(), 64, target="h100", **settings)
    assert "Triton's cache folder" in tuning.record.kernels[0].trials[0].reason


def test_a_compiler_that_ran_out_of_room_and_cleaned_up():
    library = paths.cache_dir("shim") / "a.so"
    assert "is full" in str(paths.storage_error(f"ld: {library}: final link failed: No space left on device"))


def test_a_users_own_missing_file_blames_no_cache(tmp_path):
    with pytest.raises(OSError) as caught:
        (tmp_path / "weights.pt").read_bytes()
    assert str(failures.shorten(caught.value)).startswith("FileNotFoundError")
