"""Triton's cache of compiled kernels."""

from importlib import import_module
from pathlib import Path
from typing import Any

from triton.backends.nvidia import compiler
from triton.runtime import cache


def export_files(compiled: Any) -> tuple[str, dict[str, bytes]]:
    """A compiled kernel's entry in Triton's cache, for a machine that shares no disk with this one."""
    return compiled.hash, {name: Path(path).read_bytes() for name, path in compiled.metadata_group.items()}


def import_files(key: str, files: dict[str, bytes]) -> None:
    """Put an exported entry in this machine's cache, so that compiling the same kernel finds it."""
    manager = cache.get_cache_manager(key)
    paths = {name: manager.put(content, name) for name, content in files.items()}
    manager.put_group(next(name for name in files if name.endswith(".json")), paths)


def warm_up() -> None:
    """Do now what every first compilation does, such as hashing Triton's library. It does not touch CUDA."""
    import_module("triton.compiler.code_generator")
    cache.triton_key()


def follow_environment() -> None:
    """Make the cache keys name the ptxas that the environment picks now. Triton remembers the first one's version.

    A worker that times finds the binaries of those that build only if their keys agree.
    """
    compiler.get_ptxas_version.cache_clear()
