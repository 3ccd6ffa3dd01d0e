"""What torch needs around a fork."""

import contextlib
import ctypes
import functools
import mmap
import sys
from pathlib import Path
from typing import Any

import torch

from toolkit import elf

_ANCHOR = "_ZN5torch8autograd6Engine30initialize_device_threads_poolEv"
_BAD_FORK_FLAG = "_ZN5torch8autograd12_GLOBAL__N_1L20in_bad_autograd_forkE"


def no_compilation_under_way() -> contextlib.AbstractContextManager[Any]:
    """Waits for other threads to finish compiling. A fork would find Dynamo's lock held by a thread that it lacks."""
    _bad_fork_flag_address()  # looked up once, rather than in every child
    convert_frame = sys.modules.get("torch._dynamo.convert_frame")
    return convert_frame.compile_lock if convert_frame else contextlib.nullcontext()


def allow_autograd() -> None:
    """Let a forked child run backward passes on its own thread.

    On a machine with a GPU, the first backward starts worker threads, and from then on autograd refuses to run in
    any fork, where they are gone. With multithreading off it never needs them, so the refusal's flag is cleared.
    """
    torch.autograd.set_multithreading_enabled(False)
    if (address := _bad_fork_flag_address()) is not None:
        ctypes.c_bool.from_address(address).value = False


@functools.cache
def _bad_fork_flag_address() -> int | None:
    """The flag is not exported, so it is found in the library's symbol table. None if that was stripped."""
    path = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    if not path.exists():
        return None
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        anchor, flag = elf.symbol_values(image, _ANCHOR, _BAD_FORK_FLAG)
    if anchor is None or flag is None:
        return None
    loaded = ctypes.cast(getattr(ctypes.CDLL(str(path)), _ANCHOR), ctypes.c_void_p).value or 0
    return loaded - anchor + flag
