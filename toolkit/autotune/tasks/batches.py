"""Which of a model's kernels are worth tuning, and which of those fit on the GPU together."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from toolkit.autotune.tasks.recording import LaunchedKernel
from toolkit.autotune.tasks.task import Task
from toolkit.kernels.generated import GeneratedKernel

_EVENT_US = 3.0  # what two events add to the time of a launch between them
_COVERED = 0.97  # of all that is at stake
_ALONE = 0.03  # the share of it that is worth a batch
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


def batched(
    tasks: Sequence[Task], sizes: Mapping[str, int], most_bytes: float, core_seconds: float
) -> list[list[Task]]:
    """The tasks with most at stake, as far as the budget reaches, each in the first batch that has room for it.

    One that fits in none takes seconds to set up, and is a batch of its own if it has enough at stake.
    """
    total_us = sum(task.weight_us for task in tasks)
    ranked = [task for task in tasks if sizes[task.about.key] <= most_bytes or task.weight_us >= _ALONE * total_us]
    ranked.sort(key=lambda task: -task.weight_us)
    needed = sum(so_far < _COVERED * total_us for so_far in accumulate(task.weight_us for task in ranked)) + 1
    batches: list[list[Task]] = []
    for task in ranked[: int(min(needed, max(8, core_seconds / _COMPILE_S_A_KERNEL)))]:
        fits = (batch for batch in batches if sum(sizes[each.about.key] for each in (*batch, task)) <= most_bytes)
        if (batch := next(fits, None)) is None:
            batches.append(batch := [])
        batch.append(task)
    weights = [sum(task.weight_us for task in batch) for batch in batches]
    return [
        batch for batch, weight in zip(batches, weights, strict=True) if weight >= min(_ALONE * total_us, *weights[:1])
    ]
