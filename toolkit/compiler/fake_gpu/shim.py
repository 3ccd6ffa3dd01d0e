"""The CUDA device guard that autograd needs on a fake GPU, which Python cannot provide."""

import ctypes
import os
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from toolkit import machine
from toolkit._seam import fake_gpu
from toolkit.digests import digest
from toolkit.errors import SeamError
from toolkit.paths import cache_dir, naming_cache_errors

_TORCH = Path(torch.__file__).parent


def build_shim() -> Path:
    """Compile shim.cpp for this torch, once: it takes a few seconds."""
    source = Path(fake_gpu.__file__).with_name("shim.cpp")
    library = cache_dir("shim") / f"{digest(source.read_text(), str(_TORCH), str(torch.__version__))}.so"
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
