"""Running the cases of a check in a child, where one that crashes or hangs costs only itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from toolkit._seam.patching import Patches
from toolkit.compiler.places import InChild, hide_the_gpu
from toolkit.errors import ToolkitError
from toolkit.processes import isolated_map, transport
from toolkit.processes.failures import ChildCrashed

T = TypeVar("T")


def each(
    jobs: Sequence[Callable[[], T]],
    timeout_s: float,
    where: InChild | None = None,
    setup: Callable[[Patches], object] = lambda patches: None,
) -> list[T | ToolkitError]:
    """Each job's result or error. With no `where`, nothing is compiled."""

    def packed(job: Callable[[], T]) -> transport.Packed:
        return transport.pack(job())

    if where is None:
        results = isolated_map(packed, jobs, workers=1, timeout_s=timeout_s, setup=hide_the_gpu)
    else:
        results = where.map([partial(packed, job) for job in jobs], timeout_s, setup)
    return [_as_note(one, timeout_s) if isinstance(one, ToolkitError) else one.unpack() for one in results]


def _as_note(error: ToolkitError, timeout_s: float) -> ToolkitError:
    """A crash in the words of a report, which is about the op."""
    if not isinstance(error, ChildCrashed):
        return error
    how = str(error).split(";")[0].replace("The child process", "it crashed: its process")
    last = "".join(f" ({line.strip()})" for line in str(error).splitlines()[1:][-1:])
    return ChildCrashed(f"it did not end in {timeout_s:g} s" if error.timed_out else how + last)
