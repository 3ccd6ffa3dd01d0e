"""The one pool that compiles kernels to binaries. It runs on all cores, in children: Triton's compiler can abort."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from toolkit._seam.triton import cache
from toolkit.errors import ToolkitError
from toolkit.processes import Pool, cores

T = TypeVar("T")
TIMEOUT_S = 120


class BuildPool(Pool):
    """`submit(job)` calls `job()`, which has to pickle, in a worker. A job that crashes or hangs fails alone."""

    def __init__(self, workers: int, timeout_s: float | None = TIMEOUT_S) -> None:
        cache.warm_up()
        super().__init__(_start_worker, workers, timeout_s, quiet=True)


def build_all(jobs: Sequence[Callable[[], T]]) -> list[T | ToolkitError]:
    """Each job's result or error, with no time limit."""
    with BuildPool(cores(), timeout_s=None) as pool:
        futures: list[Future[Any]] = [pool.submit(job) for job in jobs]
        return [future.result() for future in futures]


def _start_worker() -> Callable[[Callable[[], T]], T]:
    cache.follow_environment()
    os.nice(5)  # the process that times must never wait for a core
    return lambda job: job()
