"""The builder that Triton's front end calls, connected to the emulator's operations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder

OPERATION_PREFIX = "create_"
# The operations whose result may differ between two programs even where their operands do not.
EFFECTS = ("program_id", "load", "store", "atomic", "descriptor_", "print")

_ATOMICS = {"ADD": "add", "FADD": "fadd", "AND": "and", "OR": "or", "XOR": "xor"}
_ATOMICS |= {"MIN": "minsi", "MAX": "maxsi", "UMIN": "minui", "UMAX": "maxui"}


class _AsmResults(tuple[Any, ...]):
    def get_result(self, index: int) -> Any:
        return self[index]


class ProgramBuilder(InterpreterBuilder):
    """Runs each operation of one program as the function of its name in `operations`, or on `memory`.

    The methods here turn the front end's arguments into plain ones. They drop cache hints and memory orders.
    """

    def __init__(self, operations: Mapping[str, Callable[..., Any]], memory: Any, grid: Any, arch: int | str) -> None:
        super().__init__()
        self.operations, self.memory = operations, memory
        for name, operation in operations.items():
            if OPERATION_PREFIX + name not in vars(ProgramBuilder):
                setattr(self, OPERATION_PREFIX + name, operation)
        for bits in (8, 16, 32, 64):
            for name in (f"get_int{bits}", f"get_uint{bits}"):
                setattr(self, name, partial(operations["constant"], dtype=getattr(tl, f"int{bits}")))
        self.get_bf16 = partial(operations["constant"], dtype=tl.bfloat16)
        self.get_null_value = partial(operations["constant"], 0)
        self.get_all_ones_value = partial(operations["constant"], -1)
        precisions = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
        self.backend, default, arch = ("hip", "ieee", arch) if isinstance(arch, str) else ("cuda", "tf32", f"sm{arch}")
        self.options: Any = replace(self.options, debug=True, sanitize_overflow=False, arch=arch)
        self.options = replace(self.options, allowed_dot_input_precisions=precisions)
        self.options = replace(self.options, default_dot_input_precision=default)
        self.set_grid_dim(*grid)

    def create_fp_to_fp(self, x: Any, dtype: Any, rounding: Any = None) -> Any:
        return self.operations["fp_to_fp"](x, dtype, "rz" if rounding is not None and rounding.name == "RTZ" else "rn")

    def create_clampf(self, x: Any, low: Any, high: Any, nans: Any) -> Any:
        if nans.name == "NONE":
            return self.create_minnumf(self.create_maxnumf(x, low), high)
        return self.create_minimumf(self.create_maximumf(x, low), high)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
        return self.operations["dot"](a, b, total, tf32=precision.name == "TF32")

    def create_extern_elementwise(self, library: str, path: str, symbol: str, xs: Any, dtype: Any, pure: bool) -> Any:
        return self.operations["extern_elementwise"](symbol, xs, dtype.scalar)

    def create_inline_asm(self, text: str, constraints: str, xs: Any, dtypes: Any, pure: bool, pack: int) -> Any:
        return _AsmResults(self.operations["inline_asm"](text, constraints, xs, [each.scalar for each in dtypes], pack))

    def create_assert(self, condition: Any, message: str) -> None:
        self.create_require(condition, f"an assertion failed: {message}")

    def create_assume(self, condition: Any) -> None:
        self.create_require(condition, "this tl.assume is false, so a GPU may compute anything")

    def create_grid_dependency_wait(self) -> None:
        """Launches never overlap here, so there is nothing to wait for."""

    create_grid_dependency_launch_dependents = create_grid_dependency_wait

    def create_masked_load(self, pointer: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        return self.memory.load(pointer, mask, other)

    def create_masked_store(self, pointer: Any, value: Any, mask: Any, *_: Any) -> None:
        self.memory.store(pointer, value, mask)

    def create_atomic_rmw(self, kind: Any, pointer: Any, value: Any, mask: Any, *_: Any) -> Any:
        combine = (lambda old, new: new) if kind.name == "XCHG" else self.operations[_ATOMICS[kind.name]]
        return self.memory.update(pointer, mask, combine, value)

    def create_atomic_cas(self, pointer: Any, expected: Any, value: Any, *_: Any) -> Any:
        return self.memory.update(pointer, None, self.operations["swap_if_equal"], expected, value)

    def create_atomic_poll(self, pointer: Any, expected: Any, timeout_ns: Any, *_: Any) -> Any:
        """No other program runs meanwhile, so a poll that fails once would fail for ever."""
        matched = self.create_icmpEQ(self.memory.load(pointer, None, None), expected)
        if isinstance(timeout_ns, ir.value):  # the front end passes an empty one for no timeout
            self.create_require(matched, "tl.atomic_poll waits for a later program. Wait in a while loop instead")
        return matched

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: Any, offsets: Any) -> None:
        pointer, mask = descriptor.materialize_pointers(offsets)
        signless = {"MIN": "minui", "MAX": "maxui"} if not descriptor.signed else {}
        floating = {"ADD": "fadd", "MIN": "minnumf", "MAX": "maxnumf"} if value.dtype.is_floating() else {}
        self.memory.update(pointer, mask, self.operations[(_ATOMICS | signless | floating)[kind.name]], value)

    def create_make_tensor_descriptor(self, *args: Any) -> Any:
        descriptor = super().create_make_tensor_descriptor(*args)
        descriptor.signed = args[4]
        return descriptor
