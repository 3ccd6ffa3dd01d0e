"""Which of its tensors a compiled kernel reads, and which it writes."""

import re
from dataclasses import dataclass

_VALUE = re.compile(r"%[\w.$-]+")
_STEP = re.compile(r'\s*(?:(%[^=]*?) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
_CARRIED = re.compile(r"(%[\w.$-]+) = (%[\w.$-]+)")
_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_STORES = ("tt.store", "tt.descriptor_store", "tt.descriptor_scatter")
_UPDATES = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_ESCAPES = ("tt.ptr_to_int", "tt.call", "tt.elementwise_inline_asm", "tt.extern_elementwise")


@dataclass(frozen=True)
class PointerUses:
    """The places, among a kernel's tensor arguments, of those that it may read and those that it may write."""

    reads: frozenset[int]
    writes: frozenset[int]


def pointer_uses(ttir: str, tensors: int) -> PointerUses:
    """Follows each pointer parameter through the TTIR. One that cannot be followed counts as read and written."""
    everything = frozenset(range(tensors))
    header, _, body = ttir.partition("tt.func public")[2].partition("\n")
    parameters = re.findall(r"(%[\w.$-]+): !tt\.(?:ptr|tensordesc)", header)
    if len(parameters) != tensors:
        return PointerUses(everything, everything)
    origins = {name: frozenset([place]) for place, name in enumerate(parameters)}
    reads: frozenset[int] = frozenset()
    writes: frozenset[int] = frozenset()
    for line in body.split("tt.func ")[0].splitlines():
        if not (step := _STEP.match(line)):
            continue
        results, operation, rest = step.groups()
        operands = [origins.get(name, frozenset()) for name in _VALUE.findall(rest)]
        used = frozenset().union(*operands)
        if operation in _LOADS + _STORES + _UPDATES + _ESCAPES:
            touched = used if operation in _ESCAPES else operands[0] or everything
            reads |= frozenset() if operation in _STORES else touched
            writes |= frozenset() if operation in _LOADS else touched
            used = frozenset()
        for inner, outer in _CARRIED.findall(rest):
            origins[inner] = origins.get(outer, frozenset())
        for name in _VALUE.findall(results or ""):
            origins[name] = used
    return PointerUses(reads, writes)
