"""The interpreter's operations on memory, sent through bounds checks in place of raw addresses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from toolkit._seam.triton.interpreter.arithmetic import ArithmeticBuilder
from toolkit._seam.triton.interpreter.values import Array, Handle, Memory, Numerics, storage, unsigned

# The operations whose result may differ between two programs even where their operands do not.
EFFECTS = ("program_id", "load", "store", "atomic", "descriptor_", "print")

_UPDATES = {"ADD": "add", "FADD": "fadd", "AND": "and", "OR": "or", "XOR": "xor"}
_UPDATES |= {"MIN": "minsi", "MAX": "maxsi", "UMIN": "minui", "UMAX": "maxui"}


class Builder(ArithmeticBuilder):
    """Runs one operation of one program. Cache hints and memory orders mean nothing here, and are dropped."""

    def __init__(self, numerics: Numerics, memory: Memory, grid: tuple[int, int, int], arch: str) -> None:
        super().__init__(numerics)
        self.memory = memory
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        default = "ieee" if arch.startswith("gfx") else "tf32"
        self.options: Any = replace(self.options, debug=True, sanitize_overflow=False, arch=arch)
        self.options = replace(self.options, allowed_dot_input_precisions=precisions)
        self.options = replace(self.options, default_dot_input_precision=default)
        self.set_grid_dim(*grid)

    def create_load(self, pointer: Handle, *_: Any) -> Handle:
        return self.create_masked_load(pointer, None, None)

    def create_store(self, pointer: Handle, value: Handle, *_: Any) -> None:
        self.create_masked_store(pointer, value, None)

    def create_masked_load(self, pointer: Handle, mask: Any, other: Handle | None, *_: Any, **__: Any) -> Handle:
        def load(addresses: Array, active: Array | None) -> Array:
            return self.memory.load(addresses, storage(pointer.dtype.element_ty), pointer.dtype.arguments)

        return self._read(pointer, mask, other, load)

    def create_masked_store(self, pointer: Handle, value: Handle, mask: Any, *_: Any) -> None:
        active = _active(pointer, mask)
        values = _lanes(value.data, pointer, active)
        self.memory.store(_lanes(pointer.data, pointer, active), values, pointer.dtype.arguments)

    def create_atomic_rmw(self, operation: Any, pointer: Handle, value: Handle, mask: Any, *_: Any) -> Handle:
        return self._combine(operation.name, pointer, value, mask)

    def create_atomic_cas(self, pointer: Handle, expected: Handle, value: Handle, *_: Any) -> Handle:
        def swap(old: Array, wanted: Array, new: Array) -> Array:
            return np.where(unsigned(old) == unsigned(wanted), new, old)

        return self._atomic(pointer, None, swap, expected, value)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: Handle, offsets: list[Handle]) -> None:
        pointer, mask = descriptor.materialize_pointers(offsets)
        floating = {"ADD": "FADD", "MIN": "minnumf", "MAX": "maxnumf"} if value.dtype.is_floating() else {}
        signless = {"MIN": "UMIN", "MAX": "UMAX"} if not descriptor.signed else {}
        self._combine({**signless, **floating}.get(kind.name, kind.name), pointer, value, mask)

    def create_make_tensor_descriptor(self, *args: Any) -> Any:
        descriptor = super().create_make_tensor_descriptor(*args)
        descriptor.signed = args[4]
        return descriptor

    def _combine(self, operation: str, pointer: Handle, value: Handle, mask: Any) -> Handle:
        def combine(old: Array, new: Array) -> Array:
            if operation == "XCHG":
                return new
            method = getattr(self, f"create_{_UPDATES.get(operation, operation)}")
            return method(Handle(old, value.dtype), Handle(new, value.dtype)).data

        return self._atomic(pointer, mask, combine, value)

    def _atomic(self, pointer: Handle, mask: Any, function: Callable[..., Array], *operands: Handle) -> Handle:
        def update(addresses: Array, active: Array | None) -> Array:
            values = [_lanes(operand.data, pointer, active) for operand in operands]

            def new(old: Array, lanes: Array) -> Array:
                return function(old, *(value[lanes] for value in values))

            return self.memory.update(addresses, values[0].dtype, pointer.dtype.arguments, new)

        return self._read(pointer, mask, None, update)

    def _read(self, pointer: Handle, mask: Any, other: Handle | None, fetch: Callable[..., Array]) -> Handle:
        active, dtype = _active(pointer, mask), pointer.dtype.element_ty
        values = fetch(_lanes(pointer.data, pointer, active), active)
        if active is None:
            return Handle(values.reshape(pointer.data.shape), dtype)
        result = np.zeros(pointer.data.shape, values.dtype)  # as on a GPU, where there is no `other`
        if other is not None:
            result[...] = other.data
        result[active] = values
        return Handle(result, dtype)


def _active(pointer: Handle, mask: Any) -> Array | None:
    """The mask as an array, or None where it lets everything through."""
    data = None if mask is None else mask if isinstance(mask, np.ndarray) else mask.data
    return None if data is None or data.all() else np.broadcast_to(data, pointer.data.shape)


def _lanes(data: Array, pointer: Handle, active: Array | None) -> Array:
    if data.shape != pointer.data.shape:
        data = np.broadcast_to(data, pointer.data.shape)
    return data.ravel() if active is None else data[active]
