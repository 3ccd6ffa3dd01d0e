"""Several processes on one GPU: they compile side by side, and time one at a time."""

import fcntl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from toolkit.patching import Patches
from toolkit.paths import cache_dir


class Turns(ExitStack):
    """Inside the block, a process shares the GPU with the others.

    `time.monotonic` stands still while it waits for its turn, so the others use up none of a tuning's budgets.
    """

    def __enter__(self) -> Self:
        self._everything, self._timing = (
            self.enter_context(open(cache_dir("benchmarks") / name, "w"))  # noqa: SIM115
            for name in ("gpu.lock", "timing.lock")
        )
        self._depth, self._threads, self._monotonic = 0, threading.RLock(), time.monotonic
        self._now: Callable[[], float] = time.monotonic
        self.enter_context(Patches()).set(time, monotonic=lambda: self._now())
        self.share_the_gpu()
        return self

    def share_the_gpu(self) -> None:
        fcntl.flock(self._everything, fcntl.LOCK_SH)

    def have_the_gpu_alone(self) -> None:
        """Waits until each of the others has ended, or waits here too. It lasts until the GPU is shared again."""
        torch.cuda.empty_cache()
        fcntl.flock(self._everything, fcntl.LOCK_EX)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """No two processes are inside this block at once. Another may still be compiling, and run a first step."""
        with self._threads:
            if not self._depth:
                torch.cuda.empty_cache()
                self._wait()
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
                    fcntl.flock(self._timing, fcntl.LOCK_UN)

    def one_at_a_time(self, patches: Patches, owner: Any, *names: str) -> None:
        """Each call of these functions takes a turn."""

        def in_turn(original: Any, *args: Any, **kwargs: Any) -> Any:
            with self.turn():
                return original(*args, **kwargs)

        for name in names:
            patches.around(owner, name)(in_turn)

    def _wait(self) -> None:
        stopped = self._now()
        self._now = lambda: stopped
        fcntl.flock(self._timing, fcntl.LOCK_EX)
        behind_s = self._monotonic() - stopped
        self._now = lambda: self._monotonic() - behind_s
