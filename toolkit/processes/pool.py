"""Work in forked children: one job, a list of jobs, or a stream of them. No process outlives its pool."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from toolkit.errors import ToolkitError
from toolkit.processes.child import Child, Handler

T = TypeVar("T")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


def isolated(work: Callable[[], T], *, timeout_s: float | None = None, serve: Handler | None = None) -> T:
    """`work()` in a fork. See `Child` for what comes back."""
    with Child(lambda: lambda _: work(), serve=serve) as child:
        return child.ask(None, timeout_s)


def isolated_map(
    work: Callable[[Any], T],
    items: Sequence[Any],
    *,
    workers: int | None = None,
    timeout_s: float | None = None,
    setup: Callable[[], object] = lambda: None,
    serve: Handler | None = None,
) -> list[T | ToolkitError]:
    """`work(item)` for each item, by default on all cores. An item that fails or crashes has its error in its place."""

    def start() -> Handler:
        setup()
        return lambda index: work(items[index])

    with Pool(start, workers or cores(), timeout_s, serve=serve) as pool:
        futures = [pool.submit(index) for index in range(len(items))]
        return [future.result() for future in futures]


class Pool:
    """Up to `workers` children, forked as they are needed. One that crashes or overruns fails its own request alone."""

    def __init__(self, start: Callable[[], Handler], workers: int, timeout_s: float | None, **settings: Any) -> None:
        self._start, self._timeout_s, self._settings = start, timeout_s, settings
        self._children: list[Child] = []
        self._idle: list[Child] = []
        self._vacancies = threading.Semaphore(workers)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="toolkit-pool")

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(self, request: Any, failed: Callable[[ToolkitError], Any] = lambda error: error) -> "Future[Any]":
        """Waits until a child is free. The future holds the child's answer, or else `failed(error)`."""
        self._vacancies.acquire()
        if self._idle:
            child = self._idle.pop()
        else:  # forked by the calling thread, which then holds no lock that the child will need
            child = Child(self._start, **self._settings)
            self._children.append(child)
        return self._threads.submit(self._ask, child, request, failed)

    def close(self) -> None:
        """Drop the work under way. May be called twice."""
        for child in self._children:
            child.kill()
        self._threads.shutdown()
        while self._children:
            self._children.pop(0).close()

    def _ask(self, child: Child, request: Any, failed: Callable[[ToolkitError], Any]) -> Any:
        try:
            return child.ask(request, self._timeout_s)
        except ToolkitError as error:
            return failed(error)
        finally:
            if child.is_alive:
                self._idle.append(child)
            self._vacancies.release()
