"""What a timing worker does: it holds kernels' arguments on one GPU, and answers requests about them."""

import os
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch

from toolkit import memory
from toolkit._seam.triton import cache, driver
from toolkit.autotune.jobs import Job, Outcome
from toolkit.autotune.measure.buffers import CopiesDamaged
from toolkit.autotune.measure.gpu import Gpu, LaunchTimedOut
from toolkit.autotune.measure.trials import TrialRunner

_OUT_OF_RESOURCES = ("OutOfResources", "out of resource", "too many resources")


class Worker:
    """Call it with a request: the name of a method, of its own or of a job's TrialRunner, and the arguments."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.runners: dict[str, TrialRunner] = {}
        self._is_borrowing = False
        self._limit: ExitStack | None = None

    @classmethod
    def start(cls, index: int) -> "Worker":
        """In a new process."""
        cache.warm_up()
        driver.allocate_with_torch()
        torch.cuda.set_device(index)
        return cls(Gpu(torch.device("cuda", index)))

    def __call__(self, request: tuple[Any, ...]) -> tuple[Outcome, bool]:
        """The outcome, and whether this worker has to be replaced."""
        name, *args = request
        try:
            owner = self.runners[args.pop(0)] if name in ("learn", "check", "trial", "final") else self
            return getattr(owner, name)(*args), False
        except LaunchTimedOut as error:
            return Outcome("timeout", str(error)), True
        except CopiesDamaged:
            return Outcome("out-of-bounds", "stores far outside its arguments"), True
        except Exception as error:
            reason = " ".join(str(error).split("\n")[0].split())[:300] or type(error).__name__
            is_short = isinstance(error, torch.OutOfMemoryError) or any(words in reason for words in _OUT_OF_RESOURCES)
            return Outcome("resources" if is_short else "crashed", reason), _has_lost_its_context()

    def adopt_environment(self, environment: dict[str, str]) -> Outcome:
        """A worker outlives one tuning, and follows each caller's cache folders and compiler settings."""
        own = {name: os.environ[name] for name in ("PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
        os.environ.clear()
        os.environ.update(environment | own)
        cache.follow_environment()
        return Outcome()

    def gpu_name(self) -> Outcome:
        return Outcome(value=torch.cuda.get_device_name())

    def import_inductor(self) -> Outcome:
        """Takes as long again as importing torch. A hand-written kernel needs none of it."""
        import_module("toolkit.kernels.generated")
        return Outcome()

    def copy_rate(self) -> Outcome:
        return Outcome(value=self.gpu.copy_bytes_per_us())

    def peak_bytes(self) -> Outcome:
        """The most that it has allocated since it was last asked."""
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return Outcome(value=peak)

    def limit_memory(self, size: int) -> Outcome:
        """Until `close`. Whoever sets a limit opens no more jobs than fit in it."""
        self._limit = self._limit or ExitStack()
        self._limit.enter_context(memory.limited(self.gpu.device, size))
        return Outcome()

    def open(self, job: Job) -> Outcome:
        """Returns the keys of the jobs that are open now: the oldest make room for a new one."""
        size = sum(len(buffer.content) for buffer in job.buffers)
        needed = 3 * size if self._limit else 8 * size + memory.WORKER_BYTES
        borrows = any(buffer.live is not None for buffer in job.buffers)
        # Two jobs must not work in the same lent memory, so one that borrows has the GPU to itself.
        while self.runners and (borrows or self._is_borrowing or memory.free_bytes(self.gpu.device) < needed):
            del self.runners[next(iter(self.runners))]
            torch.cuda.empty_cache()
        self.runners[job.key], self._is_borrowing = TrialRunner(job, self.gpu), borrows
        torch.cuda.synchronize()
        return Outcome(value=set(self.runners))

    def close(self) -> Outcome:
        self.runners.clear()
        if self._limit:
            self._limit.close()
        self._limit, self._is_borrowing = None, False
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return Outcome()


def _has_lost_its_context() -> bool:
    try:
        torch.cuda.synchronize()
    except Exception:  # some errors end a CUDA context for good
        return True
    return False
