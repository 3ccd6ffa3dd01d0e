"""Several processes on one GPU: they compile side by side, and time one at a time."""

import fcntl
from contextlib import ExitStack
from typing import Any, Self

import torch

from toolkit.patching import Patches
from toolkit.paths import cache_dir


class Turns(ExitStack):
    """Inside the block, a process shares the GPU with the others."""

    def __enter__(self) -> Self:
        self._everything, self._timing = (
            self.enter_context(open(cache_dir("benchmarks") / name, "w"))  # noqa: SIM115
            for name in ("gpu.lock", "timing.lock")
        )
        self._depth = 0
        self.share_the_gpu()
        return self

    def share_the_gpu(self) -> None:
        fcntl.flock(self._everything, fcntl.LOCK_SH)

    def have_the_gpu_alone(self) -> None:
        """Waits until each of the others has ended, or waits here too. It lasts until the GPU is shared again."""
        torch.cuda.empty_cache()
        fcntl.flock(self._everything, fcntl.LOCK_EX)

    def one_at_a_time(self, patches: Patches, owner: Any, *names: str) -> None:
        """No two processes are inside these functions at once. Another may still be compiling, and run a first step."""

        def in_turn(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._depth:
                torch.cuda.empty_cache()
                fcntl.flock(self._timing, fcntl.LOCK_EX)
            self._depth += 1
            try:
                return original(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth:
                    torch.cuda.synchronize()
                    torch.cuda.empty_cache()
                    fcntl.flock(self._timing, fcntl.LOCK_UN)

        for name in names:
            patches.around(owner, name)(in_turn)
