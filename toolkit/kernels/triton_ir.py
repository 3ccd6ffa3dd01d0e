"""The kernel's function in a TTIR or TTGIR listing, as a tree of operations."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

_OPERATION = re.compile(r'(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_VALUE = re.compile(r"%[\w.$#-]+")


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
