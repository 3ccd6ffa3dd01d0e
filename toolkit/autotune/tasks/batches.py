"""Which of a model's kernels are worth tuning, and which of those fit on the GPU together."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from toolkit.autotune.tasks.recording import LaunchedKernel
from toolkit.autotune.tasks.task import Task
from toolkit.kernels.generated import GeneratedKernel

_EVENT_US = 3.0  # what two events add to the time of a launch between them
_COVERED = 0.97  # of all that is at stake
_COMPILE_S_A_KERNEL = 6.0  # on one core, for the fewest trials that are of use
# A worker holds a job's arguments as they start, as they should end, and as a launch leaves them.
COPIES = 3.3


def set_stakes(
    launched: Iterable[LaunchedKernel], times: Sequence[tuple[GeneratedKernel, float]], bytes_per_us: float
) -> None:
    """Even a kernel at the copy rate may gain a few percent."""
    total_us: Counter[str] = Counter()
    for kernel, time_us in times:
        total_us[kernel.key] += max(time_us - _EVENT_US, 1.0)  # type: ignore[assignment]
    for one in launched:
        if time_us := total_us[one.kernel.key]:
            one.stake_us = max(time_us - one.launches * one.bytes_moved / bytes_per_us, 0.02 * time_us)


def worth_tuning(tasks: Sequence[Task], core_seconds: float) -> list[Task]:
    """Those with most at stake, as far as the budget reaches."""
    ranked = sorted(tasks, key=lambda task: -task.weight_us)
    sums = list(accumulate(task.weight_us for task in ranked))
    needed = sum(total < _COVERED * sums[-1] for total in sums) + 1
    return ranked[: int(min(needed, max(8, core_seconds / _COMPILE_S_A_KERNEL)))]


def batched(tasks: Sequence[Task], sizes: dict[str, int], room: float) -> list[list[Task]]:
    """Each task joins the first batch that has room for it. One that fits in none is a batch of its own."""
    batches: list[list[Task]] = []
    for task in tasks:
        for batch in batches:
            if COPIES * sum(sizes[each.about.key] for each in (*batch, task)) <= room:
                batch.append(task)
                break
        else:
            batches.append([task])
    return batches
