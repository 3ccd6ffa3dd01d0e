"""Reading a kernel's TTIR or TTGIR: its tree of operations, and the tensors that it reads and writes."""

import re
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

_OPERATION = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w.$#-]+")

_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_STORES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter")
_UPDATES = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_ESCAPES = ("tt.ptr_to_int", "tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")


@dataclass
class Operation:
    """`text` follows the name, and `row` counts lines of the listing from 0. A label is an operation named "^".

    `operands` are all the values that `text` names, so they include what a loop or a label declares.
    """

    name: str
    results: list[str]
    operands: list[str]
    text: str
    row: int
    regions: list[list["Operation"]] = field(default_factory=list)

    @property
    def bits(self) -> int:
        """The width of the integers in the last type that it names, or 0 if that holds none."""
        found = re.search(r"(?:[ x<])i(\d+)(?:, #.*)?>?$", self.text)
        return int(found[1]) if found else 0

    @property
    def carried(self) -> dict[str, str]:
        """The values that a loop declares, each with the one that it starts from."""
        pairs = re.findall(r"(%[\w.$-]+) = (%[\w.$#-]+)", self.text)
        return dict(pairs[1:] if self.name == "scf.for" else pairs)  # a `for` declares its counter first


class IrParameter(NamedTuple):
    """`value` is its name in the IR, and `name` its name in Python, if the listing has debug info."""

    value: str
    type: str
    name: str


def parse(listing: str) -> tuple[list[IrParameter], list[Operation]]:
    """The public function's parameters and body."""
    lines = listing.splitlines()
    start = next(row for row, line in enumerate(lines) if "tt.func public" in line)
    parameters = [IrParameter(*each) for each in re.findall(r'(%[\w.$-]+): (\S+)(?:[^%]*?loc\("(\w+)")?', lines[start])]
    body: list[Operation] = []
    open_regions = [body]
    for row, line in enumerate(lines[start + 1 :], start + 1):
        line = re.sub(r" loc\(#loc\d*\)$", "", line.strip())
        if line.startswith("}"):
            open_regions.pop()
            if not open_regions:
                break
        elif line.startswith("^"):
            open_regions[-1].append(Operation("^", [], _VALUE.findall(line), line, row))
        elif found := _OPERATION.match(line):
            results = _results(found[1] or "")
            open_regions[-1].append(Operation(found[2], results, _VALUE.findall(found[3]), found[3], row))
        if line.endswith("{"):
            region: list[Operation] = []
            open_regions[-1][-1].regions.append(region)
            open_regions.append(region)
    return parameters, body


def _results(text: str) -> list[str]:
    """`%a:2` declares `%a#0` and `%a#1`."""
    names = []
    for name, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", text):
        names += [f"{name}#{i}" for i in range(int(count))] if count else [name]
    return names


@dataclass(frozen=True)
class PointerUses:
    """The places, among a kernel's tensor arguments, of those that it may read and those that it may write."""

    reads: frozenset[int]
    writes: frozenset[int]


def pointer_uses(ttir: str, tensors: int) -> PointerUses:
    """Follows each pointer parameter through the TTIR. One that cannot be followed counts as read and written."""
    everything = frozenset(range(tensors))
    parameters, body = parse(ttir)
    pointers = [each.value for each in parameters if each.type.startswith(("!tt.ptr", "!tt.tensordesc"))]
    if len(pointers) != tensors:
        return PointerUses(everything, everything)
    origins = {name: frozenset([place]) for place, name in enumerate(pointers)}
    reads: set[int] = set()
    writes: set[int] = set()

    def follow(operation: Operation) -> None:
        operands = [origins.get(name, frozenset()) for name in operation.operands]
        used = frozenset().union(*operands)
        if operation.name in _LOADS + _STORES + _UPDATES + _ESCAPES:
            touched = used if operation.name in _ESCAPES else operands[0] or everything
            reads.update(() if operation.name in _STORES else touched)
            writes.update(() if operation.name in _LOADS else touched)
            used = frozenset()
        carried = {inner: origins.get(outer, frozenset()) for inner, outer in operation.carried.items()}
        while True:  # an iteration may hand the next one another tensor, as when two buffers are swapped
            origins.update(carried)
            for inner in chain.from_iterable(operation.regions):
                follow(inner)
            yielded = zip(carried.items(), operation.regions[-1][-1].operands if carried else (), strict=False)
            grown = {name: own and own | (origins.get(value) or everything) for (name, own), value in yielded}
            if carried | grown == carried:
                break
            carried |= grown
        origins.update(dict.fromkeys(operation.results, used.union(*carried.values())))

    for operation in body:
        follow(operation)
    return PointerUses(frozenset(reads), frozenset(writes))
