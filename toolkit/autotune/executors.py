"""Where trials run: on this machine's cores and GPUs, or on a Ray cluster."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from toolkit import ranks
from toolkit.autotune.jobs import Launchable, Outcome
from toolkit.autotune.measure import compiling
from toolkit.autotune.measure.timers import LocalLink, Timer
from toolkit.errors import ToolkitError
from toolkit.kernels import building
from toolkit.processes import cores


class Workers(Protocol):
    """The workers of one tuning. `timers[0]` is the GPU on which finalists are ranked."""

    slots: int
    timers: list[Timer]

    def compile(self, candidate: Launchable) -> "Future[Outcome]": ...

    def stop_compiling(self) -> None:
        """Drop the compilations under way, so that they do not disturb the last timings."""

    def close(self) -> None:
        """May be called twice."""


class Executor(Protocol):
    """What `executor=` takes."""

    def start(self, home: torch.device | None) -> Workers:
        """Workers for a tuning on the GPU `home`, or for one that only compiles."""


@dataclass(frozen=True)
class LocalExecutor:
    """This machine. By default, all of its cores, and all of its GPUs that are of the same model as the arguments'.

    In a job of several ranks, each takes its own GPU alone, and all tune a function together.
    With `together=False`, one rank tunes a function that has no collectives by itself.

    >>> tk.tune(fn, x, executor=LocalExecutor(workers=4, gpus=[0]))
    """

    workers: int | None = None
    gpus: Sequence[int] | None = None
    together: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None and not (isinstance(self.workers, int) and 1 <= self.workers <= 1024):
            raise ToolkitError(f"workers={self.workers!r} is not a number of processes. Pass 1 to 1024.")

    def start(self, home: torch.device | None) -> Workers:
        indices = []
        if home is not None:
            present = range(torch.cuda.device_count())
            if absent := [index for index in self.gpus or () if index not in present]:
                raise ToolkitError(f"There is no GPU {absent[0]!r}: this machine has {len(present)}. Change gpus=.")
            others = list(self.gpus if self.gpus is not None else () if ranks.count() > 1 else present)
            if home.index in others:
                others.remove(home.index)
            model = torch.cuda.get_device_name(home)
            indices = [home.index, *(index for index in others if torch.cuda.get_device_name(index) == model)]
        return LocalWorkers(self.workers or cores(), [Timer(LocalLink(index)) for index in indices])


class LocalWorkers:
    """Compiles in this machine's build pool."""

    def __init__(self, slots: int, timers: list[Timer]) -> None:
        self.slots, self.timers = slots, timers
        self._pool = building.BuildPool(slots)

    def compile(self, candidate: Launchable) -> "Future[Outcome]":
        return self._pool.submit(partial(compiling.build, candidate), _failed_build)

    def stop_compiling(self) -> None:
        self._pool.close()

    def close(self) -> None:
        self._pool.close()
        for timer in self.timers:
            timer.close()


def _failed_build(error: ToolkitError) -> Outcome:
    if getattr(error, "timed_out", False):
        return Outcome("timeout", f"still compiling after {building.TIMEOUT_S} s")
    return Outcome("compile-error", compiling.COMPILER_CRASHED)
