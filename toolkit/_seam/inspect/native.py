"""The two things that a child needs from torch's C++ side, which Python cannot reach."""

import ctypes
import functools
import hashlib
import mmap
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from toolkit import machine
from toolkit._seam.inspect import elf
from toolkit.errors import SeamError
from toolkit.paths import cache_dir, naming_cache_errors

_TORCH = Path(torch.__file__).parent
_ANCHOR = "_ZN5torch8autograd6Engine30initialize_device_threads_poolEv"
_BAD_FORK_FLAG = "_ZN5torch8autograd12_GLOBAL__N_1L20in_bad_autograd_forkE"


def build_shim() -> Path:
    """Compile shim.cpp for this torch, once: it takes a few seconds."""
    source = Path(__file__).with_name("shim.cpp")
    key = hashlib.sha256(source.read_bytes() + f"{_TORCH} {torch.__version__}".encode()).hexdigest()[:16]
    library = cache_dir("shim") / f"{key}.so"
    if library.exists():
        return library
    machine.require("Generating GPU kernels for a target", "compiler")
    with naming_cache_errors(), FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".part")
            command = [str(machine.compiler()), "-std=c++20", "-shared", "-fPIC", str(source), "-o", str(draft)]
            command += [f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            run = subprocess.run(command, capture_output=True, text=True)
            if run.returncode:
                raise SeamError(f"{command[0]} cannot build {source.name}; it needs C++20.\n{run.stderr[-600:]}")
            os.replace(draft, library)
    return library


def install_shim(is_amd: bool, cudnn_version: int) -> None:
    """Give this process a CUDA device guard that touches no driver. It cannot be undone."""
    ctypes.CDLL(str(build_shim())).install(ctypes.c_bool(is_amd), ctypes.c_long(cudnn_version))


def allow_autograd_after_fork() -> None:
    """Let a forked child run backward passes on its own thread.

    On a machine with a card, the first backward starts worker threads, and from then on autograd refuses to run in
    any fork, where they are gone. With multithreading off it never needs them, so the refusal's flag is cleared.
    """
    torch.autograd.set_multithreading_enabled(False)
    if (address := bad_fork_flag_address()) is not None:
        ctypes.c_bool.from_address(address).value = False


@functools.cache
def bad_fork_flag_address() -> int | None:
    """The flag is not exported, so it is found in the library's symbol table. None if that was stripped."""
    path = _TORCH / "lib" / "libtorch_cpu.so"
    if not path.exists():
        return None
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        anchor, flag = elf.symbol_values(image, _ANCHOR, _BAD_FORK_FLAG)
    if anchor is None or flag is None:
        return None
    loaded = ctypes.cast(getattr(ctypes.CDLL(str(path)), _ANCHOR), ctypes.c_void_p).value or 0
    return loaded - anchor + flag
