"""A private copy of one kernel's arguments, in which a launch can be judged. It knows nothing of Triton or timing."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from toolkit import memory
from toolkit.autotune.jobs import Job, Outcome, View, flat
from toolkit.numerics import closeness, distances

GUARD_BYTES = 64 << 10
_GUARD = 0x5A


class CopiesDamaged(Exception):
    """A stray write reached the copies by which launches are judged."""


@dataclass(frozen=True)
class Coverage:
    """How many elements a launch changed, and how many of its write-only outputs it left poisoned."""

    touched: int
    unwritten: int
    unwritten_in: str


def _poison(dtype: torch.dtype) -> int:
    """All ones is NaN in every float format. As an integer it is a likely result, so those get 0xA5 bytes."""
    return -1 if dtype.is_floating_point else int.from_bytes(b"\xa5" * dtype.itemsize, "little", signed=True)


def _checksum(raw: torch.Tensor) -> torch.Tensor:
    whole = raw.numel() // 8 * 8
    return raw[:whole].view(torch.int64).sum() + raw[whole:].sum()


class GuardedBuffers:
    """Each buffer has a working copy between two guard zones, a copy of how it started, and what is expected of it."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.device = job, device
        self.work: list[torch.Tensor] = []
        self._guards: list[torch.Tensor] = []
        self._owners: dict[int, View] = {view.buffer: view for view in reversed(job.views)}
        for buffer in job.buffers:
            size = len(buffer.content)
            if buffer.live is not None:
                self.work.append(buffer.live)
                self._guards.append(buffer.live.new_empty(0))
                continue
            padded = torch.full((size + 2 * GUARD_BYTES,), _GUARD, dtype=torch.uint8, device=device)
            self.work.append(padded[GUARD_BYTES : GUARD_BYTES + size])
            self._guards.append(padded.as_strided((2, GUARD_BYTES), (GUARD_BYTES + size, 1)))
        self.start = [
            self._keep(work.copy_(torch.as_tensor(b.content))) for work, b in zip(self.work, job.buffers, strict=True)
        ]
        self.args = tuple(arg.of(self.work[arg.buffer]) if isinstance(arg, View) else arg for arg in job.args)
        self.written: set[int] = set()
        self.expected: dict[int, torch.Tensor] = {}
        self._poisoned: list[View] = []
        self._noise: dict[int, float] = {}
        self._typical: dict[int, float] = {}
        self._start_sums = self._sums(self.work)
        self._kept_sums: list[int] = []

    def _keep(self, raw: torch.Tensor) -> torch.Tensor:
        tight = raw.is_cuda and memory.free_bytes(self.device) < 2 * raw.numel() + memory.WORKER_BYTES // 2
        if not tight:
            return raw.clone()
        return raw.cpu() if (pinned := memory.pinned_copy(raw, raw.dtype)) is None else pinned

    def _sums(self, buffers: Collection[torch.Tensor]) -> list[int]:
        sums = [_checksum(raw) for raw in buffers if raw.device == self.device]
        return torch.stack(sums).tolist() if sums else []

    def learn(self, launch: Callable[[], object], reads: Collection[int], writes: Collection[int]) -> Outcome:
        """Take `launch` as right. `reads` and `writes` are places among the tensor arguments. Returns its Coverage."""
        views = self.job.views
        self.expected, self._poisoned, self.written = {}, [], set(range(len(self.work)))
        self.reset()
        launch()
        if (fault := self._stray_write()).status:
            return fault
        self.written = {views[place].buffer for place in writes} | self._changed()
        self.written |= {view.buffer for view in views if view.name in self.job.zeroed}
        self._owners |= {views[place].buffer: views[place] for place in writes}
        compared = {view.buffer for view in views if view.buffer in self.written and view.name not in self.job.scratch}
        self.expected = {buffer: self._keep(self.work[buffer]) for buffer in sorted(compared)}
        unread = compared - {views[place].buffer for place in reads}
        poisoned = [
            views[p] for p in sorted(writes) if views[p].buffer in unread and views[p].name not in self.job.zeroed
        ]
        # The second run shows how far atomics move a result, and whether the poison is really never read.
        for attempt in (poisoned, []):
            self._poisoned = attempt
            self.reset()
            launch()
            self._noise = {buffer: self._largest_change(buffer) for buffer in compared}
            if all(map(math.isfinite, self._noise.values())):
                break
        else:
            return Outcome("wrong", "two launches on the same arguments disagree on which values are finite")
        for buffer in compared:
            self.expected[buffer].copy_(self.work[buffer])
            self._typical[buffer] = distances.typical_size(self._typed(self.work[buffer], buffer))
        self._kept_sums = self._sums([*self.start, *self.expected.values()])
        return Outcome(value=self._coverage())

    def reset(self, only: Collection[int] | None = None) -> None:
        """Put the written buffers back as they started, with poison in the outputs that are never read."""
        chosen = self.written if only is None else only
        for buffer in chosen:
            self.work[buffer].copy_(self.start[buffer])
        for view in self.job.views:
            if view.buffer in chosen and view.name in self.job.zeroed:
                self._bits(view).zero_()
            elif view.buffer in chosen and view in self._poisoned:
                self._bits(view).fill_(_poison(view.dtype))

    @property
    def accumulated(self) -> set[int]:
        """The buffers whose contents before a launch can change what it does."""
        return self.written - {view.buffer for view in self._poisoned}

    @property
    def reset_between_timings(self) -> set[int]:
        """Floats that would have to come from the host are left as they are: that takes 100 times the launch."""
        is_far = [start.device != self.device for start in self.start]
        return {each for each in self.accumulated if not (is_far[each] and self._owners[each].dtype.is_floating_point)}

    def judge(self, launch: Callable[[], object], tolerance: float = 0.0) -> Outcome:
        """Launch once on fresh buffers, and compare. Floats get at least `tolerance`."""
        self.reset()
        launch()
        if self._sums([*self.start, *self.expected.values()]) != self._kept_sums:
            raise CopiesDamaged
        if (fault := self._stray_write()).status:
            return fault
        if inputs := self._changed() - self.written:
            self.reset(inputs)
            return Outcome("wrong", f"writes to {self._owners[min(inputs)].name}, which the reference only reads")
        for buffer in self.expected:
            if reason := self._difference(buffer, tolerance):
                return Outcome("wrong", reason)
        return Outcome()

    def _changed(self) -> set[int]:
        sums = zip(self._sums(self.work), self._start_sums, strict=True)
        return {buffer for buffer, (now, before) in enumerate(sums) if now != before}

    def _stray_write(self) -> Outcome:
        hits = torch.stack([(guard != _GUARD).any() for guard in self._guards]).tolist()
        if not any(hits):
            return Outcome()
        for guard in self._guards:
            guard.fill_(_GUARD)
        self.reset(range(len(self.work)))
        return Outcome("out-of-bounds", f"stores outside the memory of {self._owners[hits.index(True)].name}")

    def _bits(self, view: View) -> torch.Tensor:
        return view.of(self.work[view.buffer], memory.BITS[view.dtype.itemsize])

    def _typed(self, raw: torch.Tensor, buffer: int) -> torch.Tensor:
        dtype = self._owners[buffer].dtype
        return flat(raw, dtype if dtype.is_floating_point else memory.BITS[dtype.itemsize])

    def _pairs(self, buffer: int, other: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return memory.piece_pairs(self._typed(self.work[buffer], buffer), self._typed(other, buffer))

    def _largest_change(self, buffer: int) -> float:
        dtype = self._owners[buffer].dtype
        if not dtype.is_floating_point or memory.same_bytes(self.work[buffer], self.expected[buffer]):
            return 0.0
        largest = torch.zeros((), device=self.device, dtype=torch.float64)
        pieces = zip(self._pairs(buffer, self.expected[buffer]), self._pairs(buffer, self.start[buffer]), strict=True)
        for (got, expected), (_, start) in pieces:
            now, first, before = (values.view(memory.BITS[dtype.itemsize]) for values in (got, expected, start))
            same = (now == first) | ((now == _poison(dtype)) & (first == before))  # or written by neither run
            change = torch.where(same, 0, distances.widen(got) - distances.widen(expected)).abs()
            if change.numel():
                largest = torch.maximum(largest, change.nan_to_num(nan=math.inf, posinf=math.inf).max())
        return float(largest)

    def _unwritten(self, view: View) -> int:
        return int(sum((piece == _poison(view.dtype)).sum() for piece in memory.pieces(self._bits(view))))

    def _coverage(self) -> Coverage:
        left = {view.name: self._unwritten(view) for view in self._poisoned}
        touched = sum(math.prod(view.shape) - left[view.name] for view in self._poisoned)
        for buffer in self.expected.keys() & self.accumulated:
            bits = memory.BITS[self._owners[buffer].dtype.itemsize]
            touched += int(
                sum((a.view(bits) != b.view(bits)).sum() for a, b in self._pairs(buffer, self.start[buffer]))
            )
        return Coverage(touched, sum(left.values()), max(left, key=left.__getitem__, default=""))

    def _difference(self, buffer: int, tolerance: float) -> str:
        view, expected = self._owners[buffer], self.expected[buffer]
        if expected.device == self.device and memory.same_bytes(self.work[buffer], expected):
            return ""
        given = self.job.tolerance
        relative = max(closeness.tolerances(view.dtype).reordered if given is None else given, tolerance)
        wrong = torch.zeros((), device=self.device, dtype=torch.int64)
        for got, wanted in self._pairs(buffer, expected):
            if view.dtype.is_floating_point:
                got, wanted = distances.widen(got), distances.widen(wanted)
                typical, noise = self._typical[buffer], self._noise[buffer]
                absolute = closeness.allowed_between_configs(view.dtype, relative, typical, noise)
                wrong += (~torch.isclose(got, wanted, relative, absolute, equal_nan=True)).sum()
            else:
                wrong += (got != wanted).sum()
        if not int(wrong):
            return ""
        left = self._unwritten(view) if view in self._poisoned else 0
        if 0 < left <= int(wrong):
            return f"leaves {left:,} of the {math.prod(view.shape):,} elements of {view.name} unwritten"
        return f"{int(wrong):,} of the {math.prod(view.shape):,} elements of {view.name} differ from the reference"
