"""Tuning on several ranks. A function with collectives must run equally often on each, so they decide as one.

Whatever decides whether the whole function runs again goes through `agreed`, `largest` or `slowest`. Outside
`together`, those return what they are given.
"""

import contextlib
import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from toolkit._seam.distributed import shared_store
from toolkit.errors import ToolkitError
from toolkit.records.timing import Timing

T = TypeVar("T")
ARRIVAL_S, PATIENCE_S = 120.0, 3600.0


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_first() -> bool:
    """Whether this rank searches for all, or is not tuning with any other."""
    return _Meeting.current is None or dist.get_rank() == 0


class _Meeting:
    """The exchanges of one tuning, which every rank makes in the same order."""

    held = 0
    current: "_Meeting | None" = None

    def __init__(self) -> None:
        self.store, self.exchanges = shared_store(f"toolkit/{_Meeting.held}"), 0

    def gather(self, value: T, timeout_s: float = PATIENCE_S) -> list[T]:
        self.exchanges += 1
        keys = [f"{self.exchanges}/{rank}" for rank in range(count())]
        self.store.set(keys[dist.get_rank()], pickle.dumps(value))  # type: ignore[arg-type]
        if not self.wait(lambda: self.store.check(keys), timeout_s):
            absent = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
            self.store.delete_key(keys[dist.get_rank()])
            raise ToolkitError(
                f"Rank {absent[0] if absent else 0} did not join this tuning within {timeout_s:g} s. Call tk.tune on "
                "every rank, or pass executor=LocalExecutor(together=False) for a function with no collectives."
            )
        return [pickle.loads(self.store.get(key)) for key in keys]

    def wait(self, is_ready: Callable[[], bool], timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not is_ready():
            if self.store.check(["failure"]):
                raise ToolkitError(self.store.get("failure").decode())
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True


@contextlib.contextmanager
def together(wanted: bool = True) -> Iterator[None]:
    """Every rank enters this. An error on one is an error on the others, at their next exchange."""
    if not wanted or count() == 1 or _Meeting.current:
        yield
        return
    meeting = _Meeting()
    meeting.gather(None, ARRIVAL_S)
    _Meeting.current, _Meeting.held = meeting, _Meeting.held + 1
    try:
        yield
        meeting.store.add("ended", 1)
        if dist.get_rank() == 0:  # the store may live in this process, which may end next
            meeting.wait(lambda: meeting.store.add("ended", 0) == count(), ARRIVAL_S)
    except BaseException as error:
        meeting.store.compare_set("failure", "", f"Rank {dist.get_rank()} stopped tuning, with {error!r:.300}")
        raise
    finally:
        _Meeting.current = None


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """For work with no collectives, of which each rank may do another amount."""
    meeting, _Meeting.current = _Meeting.current, None
    try:
        yield
    finally:
        _Meeting.current = meeting


def _gather(value: T) -> list[T]:
    """Ranks that have parted, as when one alone ran out of memory, get an error here in the place of a wrong answer."""
    if _Meeting.current is None:
        return [value]
    places, values = zip(*_Meeting.current.gather((sys._getframe(2).f_code.co_qualname, value)), strict=True)
    if len(set(places)) > 1:
        raise ToolkitError(
            f"The ranks have taken different paths through the tuning ({', '.join(places):.200}). Give each the same "
            "function, options and shapes, and enough memory."
        )
    return list(values)


def agreed(value: T) -> T:
    """The first rank's value."""
    return _gather(value if is_first() else None)[0]  # type: ignore[return-value]


@contextlib.contextmanager
def leading() -> Iterator[Callable[[Any], Any]]:
    """The first rank works apart. With what this gives, it tells the others, which are `following`, when to join in."""
    announce = functools.partial(_announce, _Meeting.current)
    with apart():
        yield announce
    announce(None)


def following() -> Iterator[Any]:
    """What the first rank announces, until it has ended its work."""
    return iter(functools.partial(_announce, _Meeting.current, None), None)


def _announce(meeting: _Meeting | None, message: Any) -> Any:
    return meeting.gather(("an announcement", message))[0][1] if meeting else message


def largest(value: T, key: Callable[[T], Any] = lambda value: value) -> T:
    """Of all ranks' values. For a condition, that is whether it holds on any."""
    return max(_gather(value), key=key)


def slowest(timings: Sequence[Timing]) -> list[Timing]:
    """Each time from the rank on which it was longest, since a step waits for that one."""
    return [max(each, key=lambda timing: timing.median_us) for each in zip(*_gather(list(timings)), strict=True)]
