"""The notebook's side of a timing worker. The worker may crash or hang; the next request starts another."""

import atexit
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import torch

from toolkit.autotune.jobs import NOT_RUN, Job, Outcome
from toolkit.autotune.measure.worker import Worker
from toolkit.errors import ToolkitError
from toolkit.processes import Child
from toolkit.processes.failures import ChildCrashed

# A worker reports a launch that hangs by itself. This is for when it cannot even do that.
_SILENCE_S = 600
# Starting a worker takes seconds, and the next tuning often follows, so an idle one is kept this long.
_IDLE_S = 60
_idle: dict[object, tuple[Child, threading.Timer]] = {}


class Link(Protocol):
    """A way to reach a GPU's worker."""

    device: torch.device | None  # the GPU, where it is one of this process's own

    def call(self, *request: Any) -> tuple[Outcome, bool]:
        """The answer, and whether the worker was replaced, and so has lost its jobs."""

    def close(self, abruptly: bool) -> None: ...


class LocalLink:
    """A worker in a child of this process. It starts at once, so that its imports overlap other work."""

    def __init__(self, index: int) -> None:
        self.device: torch.device | None = torch.device("cuda", index)
        self._start = partial(Child, partial(Worker.start, index), spawn=True, quiet=True)
        self._key = (index, os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._lock = threading.Lock()
        self._child, self._is_closed = _take_idle(self._key) or self._start(), False
        self._environment: dict[str, str] = {}

    def call(self, *request: Any) -> tuple[Outcome, bool]:
        child = self._child
        if (environment := dict(os.environ)) != self._environment:  # Inductor sets variables as it compiles
            try:
                child.ask(("adopt_environment", environment), _SILENCE_S)
            except ToolkitError as error:
                raise ToolkitError(f"The worker that times on the GPU did not start. {error}") from None
            self._environment = environment
        try:
            outcome, is_lost = child.ask(request, _SILENCE_S)
        except ChildCrashed as error:
            outcome, is_lost = Outcome("timeout" if error.timed_out else "crashed", " ".join(str(error).split())), True
        except ToolkitError as error:  # a handle to the notebook's memory that cannot be opened there
            outcome, is_lost = Outcome("crashed", str(error).splitlines()[0]), False
        if is_lost:
            child.close()
            with self._lock:
                if not self._is_closed:
                    self._child, self._environment = self._start(), {}
        return outcome, is_lost

    def close(self, abruptly: bool) -> None:
        with self._lock:
            self._is_closed = True
        if abruptly:
            self._child.kill()  # the request under way then closes it
        elif not (self._environment and self.call("close")[1]):
            _end_idle(self._key)
            expiry = threading.Timer(_IDLE_S, _end_idle, [self._key])
            expiry.daemon = True
            _idle[self._key] = self._child, expiry
            expiry.start()


def end_idle_workers() -> None:
    for key in list(_idle):
        _end_idle(key)


def _take_idle(key: object) -> Child | None:
    if (entry := _idle.pop(key, None)) is None:
        return None
    child, expiry = entry
    expiry.cancel()
    return child if child.is_alive else None


def _end_idle(key: object) -> None:
    if child := _take_idle(key):
        child.close()


atexit.register(end_idle_workers)
os.register_at_fork(after_in_child=_idle.clear)


class Timer:
    """Requests to one GPU, one after another. A job's arguments travel when its first request does."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.open_jobs: set[str] = set()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="toolkit-time")
        self._last: Future[Outcome] | None = None
        self._shares_memory = link.device is not None
        self._limit: tuple[Any, ...] | None = None  # a worker that replaces a lost one is told of it
        self._closed = False

    def ask(self, *request: Any) -> "Future[Outcome]":
        """A request about the GPU itself."""
        return self._submit(lambda: self._call(*request))

    def submit(self, request: str, job: Job, *args: Any) -> "Future[Outcome]":
        """A request to the job's TrialRunner."""

        def work() -> Outcome:
            if job.key not in self.open_jobs and (opened := self._open(job)).status:
                return Outcome(opened.status, f"its arguments could not be put on the GPU: {opened.reason}", NOT_RUN)
            return self._call(request, job.key, *args)

        return self._submit(work)

    def close_jobs(self) -> None:
        """Returns once their memory is free."""
        self.ask("close").result()
        self.open_jobs = set()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.link.close(abruptly=self._last is not None and not self._last.done())
            self._thread.shutdown(cancel_futures=True)

    def _submit(self, work: Callable[[], Outcome]) -> "Future[Outcome]":
        self._last = self._thread.submit(work)
        return self._last

    def _open(self, job: Job) -> Outcome:
        if self._shares_memory:
            try:
                opened = self._call("open", job.for_process(self.link.device))
            except RuntimeError as error:
                opened = Outcome("crashed", str(error))
            self._shares_memory = opened.status != "crashed"  # some sandboxes and allocators have no CUDA handles
        if not self._shares_memory:
            opened = self._call("open", job.for_process(None))
        self.open_jobs = opened.value or set()
        return opened

    def _call(self, *request: Any) -> Outcome:
        outcome, is_lost = self.link.call(*request)
        if request[0] in ("limit_memory", "close"):
            self._limit = request if request[0] == "limit_memory" else None
        if is_lost:
            self.open_jobs = set()
            if self._limit and not self._closed:
                self.link.call(*self._limit)
        return outcome
