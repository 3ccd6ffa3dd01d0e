"""Programs run one after another. One that spins, waiting for another, is suspended while the others run."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

from toolkit._seam.triton.interpreter import Fault

MAX_WAITING = 1024

ProgramId = tuple[int, int, int]


class _Stop(BaseException):
    """Unwinds the waiting programs after one has failed."""


class Scheduler:
    """Calls `worker(programs)`, which runs the programs that it draws. Only one worker runs at any time."""

    def __init__(self, grid: ProgramId, worker: Callable[[Iterator[ProgramId]], None]) -> None:
        self._worker, self._grid, self._started = worker, grid, 0
        self._waiting: deque[threading.Semaphore] = deque()
        self._threads: list[threading.Thread] = []
        self._failure: BaseException | None = None
        self._idle_turns, self._progress = 0, -1

    def run(self) -> None:
        try:
            self._work()
            for thread in self._threads:  # the list may grow meanwhile
                thread.join()
        except BaseException as error:  # an interrupt: the others stop at their next turn
            self._failure = error
        if self._failure is not None:
            raise self._failure

    def wait(self, progress: int) -> None:
        """Let the others run. `progress` is a count that grows whenever memory changes."""
        x, y, z = self._grid
        more = self._started < x * y * z
        self._idle_turns = 0 if more or progress != self._progress else self._idle_turns + 1
        self._progress = progress
        if self._idle_turns > 2 * len(self._waiting) + 2:
            raise Fault("this loop never ends: its variables stay the same, and no program changes what it reads")
        if len(self._waiting) >= MAX_WAITING:
            raise Fault(f"more than {MAX_WAITING} programs wait in this loop at once, which is the emulator's limit")
        self._waiting.append(turn := threading.Semaphore(0))
        if more:
            self._threads.append(threading.Thread(target=self._work, daemon=True))
            self._threads[-1].start()
        else:
            self._waiting.popleft().release()
        turn.acquire()
        if self._failure is not None:
            raise _Stop

    def _programs(self) -> Iterator[ProgramId]:
        x, y, z = self._grid
        while self._started < x * y * z and self._failure is None:
            self._started += 1
            rest, i = divmod(self._started - 1, x)
            yield i, rest % y, rest // y

    def _work(self) -> None:
        try:
            self._worker(self._programs())
        except BaseException as error:
            self._failure = self._failure or error
        self._idle_turns = 0
        if self._waiting:
            self._waiting.popleft().release()
