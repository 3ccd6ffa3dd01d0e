"""Run one Triton kernel on CPU tensors, in this process. Nothing is patched, and no access leaves its tensor."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from toolkit._seam.triton.interpreter import Fault, binding, walker
from toolkit._seam.triton.interpreter.builder import ProgramBuilder
from toolkit.emulator.errors import EmulationError, OutOfBounds
from toolkit.emulator.memory import Memory, StrayAccess
from toolkit.emulator.operations import OPERATIONS
from toolkit.emulator.scheduler import ProgramId, Scheduler
from toolkit.emulator.tape import Tape
from toolkit.emulator.values import Numerics, address_of
from toolkit.errors import ToolkitError, ToolkitWarning
from toolkit.records.target import MAX_GRID
from toolkit.triton_configs import config_dict

_STRAY_VALUES = "Outside the tensor's storage it gives NaN or -1 here, so the results show whether the kernel uses it"


def run_generated(
    kernel: Any,
    args: Sequence[Any],
    config: Any = None,
    *,
    bounds: str = "tensor",
    numerics: Numerics | None = None,
) -> None:
    """Run one of Inductor's kernels on the arguments of the wrapper's `kernel.run(...)`.

    `config` is a `triton.Config`, or a dict that overrides entries of the kernel's first candidate.

    >>> run_generated(kernel, (x, out, x.numel()), {"XBLOCK": 128})
    """
    if config is None or isinstance(config, Mapping):
        candidates = kernel.configs or [launcher.config for launcher in kernel.launchers]
        config = {**config_dict(candidates[0]), **(config or {})}
    execute(binding.of_generated(kernel, config, tuple(args)), bounds, numerics)


def run_jit(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """What `kernel[grid](*args, **kwargs)` does on a GPU, for a hand-written `@triton.jit` kernel.

    >>> run_jit(add_kernel, (4,), x, y, out, 1000, BLOCK=256)
    """
    execute(binding.of_jit(kernel, grid, args, kwargs, arch=90))


def execute(launch: binding.BoundLaunch, bounds: str = "tensor", numerics: Numerics | None = None) -> None:
    """Run every program of a launch."""
    tensors = dict(binding.tensors(launch))
    for name, tensor in tensors.items():
        if tensor.device.type != "cpu":
            raise EmulationError(f"The argument {name} of {launch.name} is on {tensor.device}. Emulate on CPU tensors.")
    grid = checked_grid(launch)
    stray_loads: dict[Any, str] = {}  # the first at each line
    running: dict[int, Callable[[], tuple[ProgramId, walker.Place]]] = {}  # each worker has a thread of its own

    def note_stray_load(problem: str) -> None:
        program, place = running[threading.get_ident()]()
        if place not in stray_loads:
            stray_loads[place] = _message(f"{problem}. {_STRAY_VALUES}", launch, program, place)

    memory = Memory(tensors.items(), bounds == "storage", note_stray_load if bounds == "warn" else None)
    operations = {**OPERATIONS, "inline_asm": (numerics or Numerics()).inline_asm}

    def worker(programs: Iterator[ProgramId]) -> None:
        builder, changes = ProgramBuilder(operations, memory, grid, launch.arch), -1

        def yield_if_spinning(now: list[Any], before: list[Any]) -> None:
            nonlocal changes
            if changes == memory.changes and not tape.catching_up and _same(now, before):
                tape.abandon()
                scheduler.wait(memory.changes)
            changes = memory.changes

        def walk() -> None:
            _check_arguments(launch)
            stack.call(launch.function, binding.arguments(launch, stack))

        tape = Tape(builder, lambda: stack.place)
        stack: walker.CallStack = walker.CallStack(tape, yield_if_spinning)
        running[threading.get_ident()] = lambda: (program, tape.replaying_at or stack.place)
        with np.errstate(all="ignore"):
            for program in programs:
                builder.set_grid_idx(*program)
                try:
                    tape.run(walk)
                except Exception as error:
                    raise _located(error, launch, program, tape.replaying_at or stack.place) from None

    scheduler = Scheduler(grid, worker)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the front end's deprecation notices, once for every walk
            scheduler.run()
    finally:
        for message in stray_loads.values():
            warnings.warn(message, ToolkitWarning, stacklevel=3)


def checked_grid(launch: binding.BoundLaunch) -> ProgramId:
    sizes = launch.grid
    if not (isinstance(sizes, (tuple, list)) and 1 <= len(sizes) <= 3 and all(hasattr(n, "__index__") for n in sizes)):
        raise ToolkitError(f"The grid of {launch.name} is {sizes!r:.60}. Give a tuple of one to three integers.")
    x, y, z = grid = (*map(int, sizes), 1, 1)[:3]
    if not all(0 <= size <= limit for size, limit in zip(grid, MAX_GRID, strict=True)):
        raise EmulationError(f"The grid {grid} of {launch.name} is past a GPU's limit of {MAX_GRID}.")
    return x, y, z


def _check_arguments(launch: binding.BoundLaunch) -> None:
    for name, value in launch.values.items():
        kind, is_tensor = str(launch.types.get(name)), isinstance(value, torch.Tensor)
        if kind.startswith("*") and isinstance(value, (int, float)):
            raise Fault(f"the argument {name} should be a tensor, but is {value!r}")
        if value is not None and (integer := re.fullmatch(r"([iu])(8|16|32|64)", kind)):
            number, signed = value.item() if is_tensor else value, integer[1] == "i"
            if abs(number + 0.5) > 2 ** (int(integer[2]) - signed):
                dtype = f"{'int' if signed else 'uint'}{integer[2]}"
                raise Fault(f"the argument {name} is {number}, which does not fit its type {dtype}")
        promised = name in launch.multiples_of_16 and (is_tensor or isinstance(value, int))
        if promised and (address_of(value) if is_tensor else value) % 16:
            what = "the address of " * is_tensor
            raise Fault(f"the kernel was generated on the promise that {what}{name} is a multiple of 16, and it is not")


def _same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(
        a is b or (isinstance(a, np.ndarray) and a.tobytes() == b.tobytes()) for a, b in zip(now, before, strict=True)
    )


def _located(error: Exception, launch: binding.BoundLaunch, program: ProgramId, place: walker.Place) -> EmulationError:
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, (Fault, ToolkitError)):
        cause = cause.__cause__  # the front end wraps what a built-in raises
    problem = getattr(cause, "error_message", None) or str(cause)
    if not isinstance(cause, (Fault, ToolkitError)):
        problem = f"Triton's front end stopped with {type(cause).__name__}: {problem:.300}"
    kind = OutOfBounds if isinstance(cause, StrayAccess) else EmulationError
    return kind(_message(problem, launch, program, place))


def _message(problem: str, launch: binding.BoundLaunch, program: ProgramId, place: walker.Place) -> str:
    calls = walker.describe(place)
    lines = [f"  {name}, line {line}: {text:.200}" for name, line, text in calls[:1] + calls[1:][-1:]]
    ending = "" if "\n" in problem or problem.endswith(".") else "."
    return "\n".join([f"In program {program} of the kernel {launch.name}, {problem}{ending}", *lines])
