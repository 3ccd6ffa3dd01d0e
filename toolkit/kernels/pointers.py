"""Which of its tensors a compiled kernel reads, and which it writes."""

from dataclasses import dataclass
from itertools import chain

from toolkit.kernels.triton_ir import Operation, parse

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
