"""Finding 32-bit offsets that wrap, from a kernel's IR, its sizes and its grid.

The kernel's integer arithmetic is run for a few programs, and for the first and last iterations of its loops. Each
value is computed twice: as the GPU does, and as if 32-bit integers had 64 bits. An access wraps where the two differ.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from toolkit.codegen import building
from toolkit.kernels import triton_ir
from toolkit.kernels.triton_ir import Operation
from toolkit.records.kernel import KernelRecord

INT32_MAX = 2**31 - 1
MAX_STEPS = 200_000  # bounds the time that deeply nested loops take


@dataclass(frozen=True)
class Wrap:
    """An access whose offset into `argument` should be `offset`. `program` is None where that depends on data."""

    argument: str
    line: int | None
    offset: int
    program: tuple[int, ...] | None


@dataclass(frozen=True)
class _Value:
    """Integers, or offsets from the pointer parameter `base`. Unless `known`, a term that depends on data is left out.

    `scaled_in` holds the widths of the products that may carry the value far: 32 for one of data, 64 for any.
    """

    actual: Any = 0
    intended: Any = 0
    known: bool = False
    base: str = ""
    scaled_in: frozenset[int] = frozenset()


_UNKNOWN = _Value()


def _quotient(a: Any, b: Any) -> Any:
    return np.abs(a) // np.abs(b) * np.sign(a) * np.sign(b)


_LINEAR: dict[str, Callable[..., Any]] = {"addi": np.add, "addptr": np.add, "subi": np.subtract, "muli": np.multiply}
_OTHER: dict[str, Callable[..., Any]] = {
    **{"divsi": _quotient, "remsi": np.fmod, "minsi": np.minimum, "maxsi": np.maximum, "select": np.where},
    **{"andi": np.bitwise_and, "ori": np.bitwise_or, "xori": np.bitwise_xor},
    **{"shli": np.left_shift, "shrsi": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "slt": np.less, "sle": np.less_equal},
    **{"sgt": np.greater, "sge": np.greater_equal},
}
_UNCHANGED = ("splat", "broadcast", "extsi", "convert_layout")  # NumPy broadcasts by itself
_MASK_AT = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2, "tt.atomic_cas": 3}


def wrapping(kernel: KernelRecord) -> list[Wrap]:
    """The first access to each argument that wraps, in a compiled kernel whose grid is known."""
    if kernel.binary is None or kernel.grid is None or 0 in kernel.grid:
        return []
    stage = "ttir" if "ttir" in kernel.binary.stages else "ttgir"  # Gluon starts at TTGIR
    listing = kernel.binary.stages[stage]
    parameters, body = triton_ir.parse(listing)
    walk = _Walk(kernel, kernel.grid, building.source_lines(kernel, stage, listing))
    given = {name: _number(size) for name, size in kernel.sizes.items()}
    given |= {a.name: _Value(known=True, base=a.name) for a in kernel.arguments if a.role == "pointer"}
    with np.errstate(all="ignore"):
        for walk.program in _programs(kernel.grid):
            walk.values = {each.value: given.get(each.name, _UNKNOWN) for each in parameters}
            walk.function(body)
    return list(walk.found.values())


def _programs(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The grid's corners, and some programs before the last, since a mask may leave that one idle."""
    corners = itertools.product(*((size - 1, 0) for size in grid))
    inner = (tuple(int((size - 1) * share) for size in grid) for share in (0.999, 0.9, 0.75, 0.5))
    return list(dict.fromkeys([*corners, *inner]))


def _number(value: Any) -> _Value:
    return _Value(np.int64(value), np.int64(value), known=True)


def _wrapped(value: Any, bits: int) -> Any:
    value = np.asarray(value, np.int64)
    return value & 1 if bits == 1 else value << (64 - bits) >> (64 - bits)


def _apply(function: Callable[..., Any], operands: Sequence[_Value], bits: int) -> _Value:
    return _Value(
        _wrapped(function(*(value.actual for value in operands)), bits),
        _wrapped(function(*(value.intended for value in operands)), 64 if bits == 32 else bits),
        all(value.known for value in operands),
        operands[0].base,
        frozenset().union(*(value.scaled_in for value in operands)),
    )


def _may_hold(condition: _Value) -> Any:
    """Where a mask or a branch's condition can be true. `andi` keeps what is known of one that depends on data."""
    return (condition.actual | condition.intended) != 0 if condition is not _UNKNOWN else np.True_


class _Walk:
    def __init__(self, kernel: KernelRecord, grid: tuple[int, ...], lines: list[int | None]) -> None:
        self.grid, self.lines = grid, lines
        self.elements = {argument.name: argument.elements for argument in kernel.arguments}
        self.program: tuple[int, ...] = ()
        self.values: dict[str, _Value] = {}
        self.found: dict[str, Wrap] = {}
        self.steps = 0

    def function(self, body: list[Operation]) -> None:
        """An early `return` splits the body into blocks, which Triton lists in the order in which they can run."""
        reached: set[str] = set()
        running = True
        for op in body:
            if op.name == "^":
                running = re.split(r"[(:]", op.text)[0] in reached
                self.values |= dict.fromkeys(op.operands, _UNKNOWN)
            elif running and op.name in ("cf.br", "cf.cond_br"):
                labels = re.findall(r"\^\w+", op.text)
                reached.update(self._branches(op, labels) if op.name == "cf.cond_br" else labels)
            elif running:
                self._region([op])

    def _get(self, name: str) -> _Value:
        return self.values.get(name, _UNKNOWN)

    def _branches(self, op: Operation, both: list[Any]) -> list[Any]:
        condition = self._get(op.operands[0])
        if condition.known and condition.actual == condition.intended:
            return both[:1] if condition.actual else both[1:]
        return both if _may_hold(condition) else both[1:]

    def _region(self, body: list[Operation]) -> list[_Value]:
        """Run the operations, and return what they yield."""
        for op in body:
            self.steps += 1
            if op.name == "scf.yield":
                return [self._get(name) for name in op.operands]
            results = self._results(op) if self.steps < MAX_STEPS else []
            self.values |= dict.fromkeys(op.results, _UNKNOWN) | dict(zip(op.results, results, strict=False))
        return []

    def _results(self, op: Operation) -> list[_Value]:
        if op.name == "scf.for":
            return self._loop(op)
        if op.name == "scf.if":
            yielded = [self._region(region) for region in self._branches(op, op.regions)]
            return yielded[0] if len(yielded) == 1 else []
        if op.name == "scf.while":
            self.values |= dict.fromkeys(op.carried, _UNKNOWN)
            for region in op.regions:
                self._region(region)
        elif op.name == "^":
            self.values |= dict.fromkeys(op.operands, _UNKNOWN)
        elif op.name in _MASK_AT:
            self._access(op)
        elif op.results:
            return [self._compute(op, [self._get(name) for name in op.operands])]
        return []

    def _compute(self, op: Operation, operands: list[_Value]) -> _Value:
        name, bits = op.name.partition(".")[2], op.bits
        if name in _UNCHANGED:
            return operands[0]
        if name == "expand_dims":
            axis, value = int(re.findall(r"axis = (\d+)", op.text)[0]), operands[0]
            if not np.ndim(value.actual):
                return value
            return replace(
                value, actual=np.expand_dims(value.actual, axis), intended=np.expand_dims(value.intended, axis)
            )
        if name == "constant" and (found := re.match(r" (?:dense<)?(-?\d+|true|false)>?( :|$)", op.text)):
            return _number({"true": 1, "false": 0}.get(found[1]) if found[1].isalpha() else int(found[1]))
        if not bits:
            return _UNKNOWN
        if name in ("get_program_id", "get_num_programs"):
            return _number((self.program if name == "get_program_id" else self.grid)["xyz".index(op.text.split()[0])])
        if name == "make_range":
            return _number(np.arange(*(int(re.findall(rf"{end} = (-?\d+)", op.text)[0]) for end in ("start", "end"))))
        if name == "trunci" and bits > 1:
            return _apply(np.asarray, operands, bits)
        if name == "extui" and np.all(operands[0].actual >= 0):
            return operands[0]
        if name in _LINEAR and bits > 1:
            result = _apply(_LINEAR[name], operands, 64 if name == "addptr" else bits)
            far = bits == 64 or (not result.known and any(np.any(value.intended > 1) for value in operands))
            return replace(result, scaled_in=result.scaled_in | {bits}) if name == "muli" and far else result
        if name == "andi" and bits == 1:
            maybe = _Value(1, 1)
            return _apply(np.bitwise_and, [maybe if value is _UNKNOWN else value for value in operands], 1)
        if name == "cmpi":
            name, bits = op.text.split(",")[0].strip(), 1
        if name in _OTHER and all(value.known and not value.base for value in operands):
            return _apply(_OTHER[name], operands, bits)
        return _UNKNOWN

    def _loop(self, op: Operation) -> list[_Value]:
        """Run the first two iterations and the last. A value that each one adds the same to is carried forward."""
        counter, (start, stop, step) = op.operands[0], map(self._get, op.operands[1:4])
        names, initial = op.operands[4::2], [self._get(name) for name in op.operands[5::2]]
        body = op.regions[0]

        def iteration(count: int | None, carried: list[_Value]) -> list[_Value]:
            at = _UNKNOWN if count is None else _apply(lambda a, b: a + count * b, [start, step], 64)
            self.values |= {counter: at, **dict(zip(names, carried, strict=True))}
            return self._region(body) or [_UNKNOWN] * len(names)

        if not (start.known and stop.known and step.known and step.intended > 0):
            iteration(None, initial)
            return []
        trips = len(range(int(start.intended), int(stop.intended), int(step.intended)))
        states = [initial]
        for count in range(trips if trips <= 3 else 2):
            states.append(iteration(count, states[-1]))
        if trips <= 3:
            return states[-1]
        makers = {result: inner for inner in body for result in inner.results}
        updates = [makers.get(name) for name in body[-1].operands] if names else []
        last = [_after(trips - 1, *each) for each in zip(names, updates, *states, strict=True)]
        return iteration(trips - 1, last)

    def _access(self, op: Operation) -> None:
        pointer, mask_at = self._get(op.operands[0]), _MASK_AT[op.name]
        if not pointer.base or pointer.base in self.found:
            return
        active = _may_hold(self._get(op.operands[mask_at]) if mask_at < len(op.operands) else _UNKNOWN)
        actual, intended, elements = pointer.actual, pointer.intended, self.elements[pointer.base]
        # An offset that wraps on purpose, as a hash does, ends inside the tensor where the unwrapped one would not.
        harmful = (actual < 0) | (actual >= elements) | ((intended > INT32_MAX) & (intended < elements))
        wraps = active & (actual != intended) & harmful
        if np.any(wraps):
            offsets = np.broadcast_to(intended, np.shape(wraps))[wraps]
            self.found[pointer.base] = Wrap(pointer.base, self.lines[op.row], int(offsets.max()), self.program)
        elif pointer.scaled_in == {32} and elements - 1 > INT32_MAX and np.any(active):
            self.found[pointer.base] = Wrap(pointer.base, self.lines[op.row], elements - 1, None)


def _after(count: int, name: str, update: Operation | None, first: _Value, second: _Value, third: _Value) -> _Value:
    """A loop's carried value after `count` iterations, from its values before the first three."""
    if update is None or update.name not in ("arith.addi", "tt.addptr") or name not in update.operands:
        return _UNKNOWN
    if not np.all(second.intended - first.intended == third.intended - second.intended):
        return _UNKNOWN
    return _apply(lambda a, b: a + count * (b - a), [first, second], 64 if first.base else update.bits)
