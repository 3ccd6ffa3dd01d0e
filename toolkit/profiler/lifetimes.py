"""When each storage of a step is allocated, written and freed.

Inductor's wrappers really run, so this follows their buffer plan, and autograd's saved tensors between them.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from toolkit.codegen.work import operand_of
from toolkit.records.profile import OUTSIDE, Allocation, Role, Site, StepCall
from toolkit.records.work import Operand

_BLOCK_BYTES = 512  # the caching allocator rounds each request up to this


@dataclass
class Lifetime:
    """`role` and `site` are known from the start only for a storage from before the step.

    `contents` has a (call, tensor) for each value that the storage has held, as Inductor reuses its buffers.
    `writers` are the calls that made the present one.
    """

    bytes: int
    on_gpu: bool
    start: int
    contents: list[tuple[int, Operand]]
    role: Role | None = None
    site: Site = field(default_factory=Site)
    writers: tuple[int, ...] = ()
    end: int | None = None
    is_gradient: bool = False


class Lifetimes:
    """`now` is the place of the call that is running, or else of the next one.

    `from_before` has the ids of the storages that the step found there.
    """

    def __init__(self) -> None:
        self.now = 0
        self.from_before: set[int] = set()
        self._all: list[Lifetime] = []
        self._alive: dict[int, Lifetime] = {}
        self._watchers: list[weakref.ref] = []

    def find(self, tensor: Tensor) -> Lifetime | None:
        return self._alive.get(id(tensor.untyped_storage()))

    def existing(self, tensor: Tensor, on_gpu: bool, role: Role = "input", site: Site | None = None) -> Lifetime:
        """The storage behind a tensor that is read. One that is new here is from before the step."""
        if (known := self.find(tensor)) is None:
            known = self.made(tensor, on_gpu)
            known.start, known.role, known.site, known.writers = 0, role, site or Site(), (OUTSIDE,)
            self.from_before.add(id(tensor.untyped_storage()))
        return known

    def made(self, tensor: Tensor, on_gpu: bool) -> Lifetime:
        """The storage behind a result. One that is new here was allocated just now."""
        if (known := self.find(tensor)) is None:
            storage, content = tensor.untyped_storage(), operand_of("", tensor)
            key = id(storage)
            known = self._alive[key] = Lifetime(storage.nbytes(), on_gpu, self.now, [(self.now, content)])
            self._all.append(known)
            self._watchers.append(weakref.ref(storage, lambda _: setattr(self._alive.pop(key), "end", self.now)))
        return known

    def write(self, storage: Lifetime, operand: Operand, reads_it: bool) -> None:
        """A call that writes a part, as for `cat`, or updates in place, adds to what the storage holds."""
        if operand.bytes < storage.bytes and storage.writers:
            storage.writers += (self.now,)
            return
        storage.writers = (*storage.writers, self.now) if reads_it else (self.now,)
        if storage.role is None:
            storage.contents = [each for each in storage.contents if each[0] < self.now] + [(self.now, operand)]

    def stop(self) -> None:
        self._watchers.clear()

    def allocations(self, calls: Sequence[StepCall]) -> Iterator[Allocation]:
        """One for each value of each storage on the GPU."""
        for storage in self._all:
            size = -(-storage.bytes // _BLOCK_BYTES) * _BLOCK_BYTES
            end = len(calls) if storage.end is None else storage.end
            starts = [storage.start, *(at for at, _ in storage.contents[1:])]
            for start, stop, (at, content) in zip(starts, [*starts[1:], end], storage.contents, strict=True):
                if size and storage.on_gpu and start < stop:
                    site = storage.site if storage.role else calls[at].site
                    found = Allocation(size, start, stop, "temporary", site, content.dtype, content.shape)
                    yield replace(found, role=storage.role or _role(found, calls, storage.is_gradient and stop == end))


def _role(found: Allocation, calls: Sequence[StepCall], is_gradient: bool) -> Role:
    if is_gradient:
        return "gradient"
    saved = found.site.phase == "forward" and calls[found.end - 1].site.phase != "forward"
    return "activation" if saved else "temporary"
