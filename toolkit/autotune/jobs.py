"""What passes between the search and its workers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch.multiprocessing import reductions

from toolkit import memory
from toolkit.records.tuning import DEFAULT, Config, Status


class CompilableKernel(Protocol):
    """A kernel that can be pickled, compiled with no GPU, and launched."""

    def compile(self, config: Config) -> Any: ...

    def launcher(self, config: Config, device: int) -> Callable[..., object]: ...


# What compiles each trial again, by kernel key, variant and the config's identity.
TrialKernels = dict[tuple[str, str, str], CompilableKernel]


@dataclass(frozen=True)
class Launchable:
    """Something to launch. `files` is its entry in Triton's cache, where another machine compiled it."""

    program: CompilableKernel
    config: Config
    variant: str = DEFAULT
    approximate: bool = False
    files: tuple[str, dict[str, bytes]] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Outcome:
    """How a step went. `status` is None while nothing is wrong."""

    status: Status | None = None
    reason: str = ""
    value: Any = None


# The value of a failure that says nothing about the candidate.
NOT_RUN = "not run"


@dataclass(frozen=True)
class View:
    """A tensor argument, as a place in one of the job's buffers."""

    name: str
    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        """Counts a broadcast element once."""
        return self.dtype.itemsize * math.prod(memory.distinct_shape(self.shape, self.stride))

    def of(self, raw: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        typed = flat(raw, dtype or self.dtype)
        return typed.as_strided(self.shape, self.stride, typed.storage_offset() + self.offset)


def flat(raw: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As many whole elements as the bytes hold."""
    return raw[: raw.numel() // dtype.itemsize * dtype.itemsize].view(dtype)


@dataclass(frozen=True)
class Buffer:
    """A storage's bytes as a launch found them. `live` is the user's own memory, lent if the GPU is short of room."""

    content: Any
    live: Any = None


@dataclass(frozen=True)
class Job:
    """One kernel's real arguments, and how its outputs are judged.

    `scratch` arguments are not compared, `zeroed` ones start from zero, `reference` is the user's pickled function
    with its keywords, `twin` the kernel in float64, and `slack` the error that an approximate variant may add.
    """

    key: str
    args: tuple[Any, ...]
    buffers: tuple[Buffer, ...]
    scratch: tuple[str, ...] = ()
    zeroed: tuple[str, ...] = ()
    tolerance: float | None = None
    timeout_s: float = 5.0
    reference: bytes | None = None
    twin: Launchable | None = None
    slack: float = 0.0

    @property
    def views(self) -> list[View]:
        return [arg for arg in self.args if isinstance(arg, View)]

    def for_process(self, device: torch.device | None) -> "Job":
        """A job that can be pickled. Memory on the process's own GPU goes as a handle, and the rest as bytes."""
        size = sum(buffer.content.numel() for buffer in self.buffers)
        short = device is not None and memory.free_bytes(device) < size + memory.WORKER_BYTES

        def sent(buffer: Buffer) -> Buffer:
            content = buffer.content
            lend = short and buffer.live is not None and buffer.live.device == device
            shared = content.is_cuda and content.device == device
            return Buffer(_Handle(content) if shared else content.cpu().numpy(), _Handle(buffer.live) if lend else None)

        return replace(self, buffers=tuple(map(sent, self.buffers)))


class _Handle:
    """Unpickles as the same memory on the GPU."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def __reduce__(self) -> Any:
        return reductions.reduce_tensor(self.tensor)


def describe(
    named: Iterable[tuple[str, Any]], keep: Callable[[torch.Tensor], Buffer]
) -> tuple[tuple[Any, ...], tuple[Buffer, ...]]:
    """Arguments with Views for their tensors, and a Buffer from `keep` for each storage."""
    places: dict[int, int] = {}
    args: list[Any] = []
    buffers: list[Buffer] = []
    for name, value in named:
        if isinstance(value, torch.Tensor):
            raw = memory.storage_bytes(value)
            if raw.data_ptr() not in places:
                places[raw.data_ptr()] = len(buffers)
                buffers.append(keep(raw))
            shape, offset = tuple(value.shape), int(value.storage_offset())
            value = View(name, places[raw.data_ptr()], value.dtype, shape, value.stride(), offset)
        args.append(value)
    return tuple(args), tuple(buffers)
