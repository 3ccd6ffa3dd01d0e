"""The eager form of a program: each expression is one torch call on all elements at once."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from toolkit.lowering import dtypes, ir
from toolkit.lowering.contractions import Matmul, as_matmul
from toolkit.lowering.errors import BoundsError, DefinitionError, Line, placed
from toolkit.lowering.ir import Array, Expr, Program
from toolkit.lowering.loops import doubling_steps
from toolkit.lowering.randomness import philox
from toolkit.memory import BITS

# A reduction is evaluated in slices of about this many elements, so that a matmul's worth of products is never held.
MAX_REDUCTION_ELEMENTS = 1 << 24
Ranges = dict[Expr, range]

_SPECIAL: dict[str, Callable[..., torch.Tensor]] = {
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "trunc_remainder": torch.fmod,
    "masked": torch.where,
}
_REDUCERS = {"max": torch.amax, "min": torch.amin}
_steps: WeakKeyDictionary[Array, list[list[Array]]] = WeakKeyDictionary()
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def run(program: Program, args: Sequence[Any], device: torch.device) -> list[torch.Tensor]:
    """The program's outputs. They may be views, and narrow floats may still be float32."""
    evaluator = _Evaluator(program.name, device)
    order = ir.arrays(program.outputs)
    last_reader = {load.data.array: array for array in order for load in ir.loads(array)}
    for array in order:
        evaluator.results[array] = (
            [_as_stored(args[program.inputs.index(array)])] if array.kind == "input" else evaluator.array(array)
        )
        for source in [each for each, reader in last_reader.items() if reader is array and each not in program.outputs]:
            del evaluator.results[source]
    return [evaluator.results[output][0] for output in program.outputs]


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in dtypes.CODES else tensor


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """torch cannot index or select the wide unsigned types on every device, but it can their bits."""
    return tensor.view(BITS[tensor.itemsize]) if tensor.dtype in _UNSIGNED else tensor


class _Evaluator:
    """Every tensor has a dimension for each axis of the array at hand, of length 1 if it does not vary along it."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, device
        self.results: dict[Array, list[torch.Tensor]] = {}

    def array(self, array: Array) -> list[torch.Tensor]:
        ranges = {axis: range(axis.data) for axis in array.axes}
        if array.kind == "map":
            return self.evaluate(array.exprs, ranges)
        if array.kind == "reshape":
            return [self.evaluate(array.exprs, ranges)[0].reshape(array.shape)]
        if array.kind == "sort":
            [key] = self.evaluate(array.exprs, ranges)
            return list(key.sort(stable=True, descending=array.data))
        if (matmul := as_matmul(array)) is not None:
            return [self.matmul(array, matmul)]
        if array.kind == "reduce":
            return [self.reduce(array, ranges)]
        if array.kind == "scatter":
            return [self.scatter(array, ranges)]
        done: list[Array] = []
        if array not in _steps:
            _steps[array] = doubling_steps(array)
        for step in _steps[array]:
            self.results.update({part: self.array(part) for part in step})
            for part in done:
                del self.results[part]
            done = step
        return [self.results.pop(part)[0] for part in done]

    def matmul(self, array: Array, matmul: Matmul) -> torch.Tensor:
        left, right = (
            self.results[read.data.array][read.data.part].to(read.dtype).permute(order).reshape(shape)
            for read, order, shape in matmul.operands()
        )
        shape, order = matmul.result(array)
        with torch.autocast(self.device.type, enabled=False):
            return (left.to(array.dtypes[0]) @ right.to(array.dtypes[0])).view(shape).permute(order)

    def reduce(self, array: Array, ranges: Ranges) -> torch.Tensor:
        kept = len(array.shape)
        if math.prod(map(len, ranges.values())) > MAX_REDUCTION_ELEMENTS:
            for dim, axis in enumerate(array.axes[:kept]):
                if middle := len(ranges[axis]) // 2:
                    halves = ranges[axis][:middle], ranges[axis][middle:]
                    return torch.cat([self.reduce(array, {**ranges, axis: half}) for half in halves], dim)
        [body] = self.evaluate(array.exprs, ranges)
        reducer = _REDUCERS.get(array.data) or getattr(torch, array.data)
        return reducer(body.to(dtypes.wide(body.dtype)).flatten(kept), kept)

    def scatter(self, array: Array, ranges: Ranges) -> torch.Tensor:
        mask, value, *indices = self.evaluate(array.exprs, ranges)
        total = torch.zeros(array.shape, dtype=dtypes.wide(value.dtype), device=self.device)
        position = torch.zeros_like(mask, dtype=torch.int64)
        for dim, (index, size) in enumerate(zip(indices, array.shape, strict=True)):
            position = position * size + self.in_range(index, mask, array, dim, array.data)
        if total.numel():
            total.view(-1).index_add_(0, position.flatten(), torch.where(mask, value.to(total.dtype), 0).flatten())
        return total

    def evaluate(self, roots: Sequence[Expr], ranges: Ranges) -> list[torch.Tensor]:
        shape = tuple(map(len, ranges.values()))
        if 0 in shape:
            return [torch.zeros(shape, dtype=dtypes.stored(root.dtype), device=self.device) for root in roots]
        order = ir.walk(roots)
        values: dict[Expr, Any] = {}
        uses = Counter([*roots, *(arg for expr in order for arg in expr.args)])
        for expr in order:
            values[expr] = self.expr(expr, [values[arg] for arg in expr.args], ranges)
            for arg in expr.args:
                uses[arg] -= 1
                if not uses[arg]:
                    del values[arg]
        return [values[root].expand(shape) for root in roots]

    def expr(self, expr: Expr, args: list[Any], ranges: Ranges) -> Any:
        match expr.op:
            case "const":
                return torch.full((1,) * len(ranges), expr.data, dtype=dtypes.wide(expr.dtype), device=self.device)
            case "axis":
                positions = torch.arange(ranges[expr].start, ranges[expr].stop, device=self.device)
                return positions.view([-1 if axis is expr else 1 for axis in ranges])
            case "load":
                return self.load(expr, args[0], args[1:], ranges)
            case "cast":
                return args[0].to(expr.dtype if expr.data else dtypes.wide(expr.dtype))
            case "bitcast":
                return args[0].to(dtypes.stored(expr.args[0].dtype)).view(dtypes.stored(expr.dtype))
            case "divisor":
                if self.any(args[0] & (args[1] == 0)):
                    advice = "An integer is divided by zero. Guard the division with ops.masked."
                    raise DefinitionError(placed(self.name, expr.data, advice))
                return torch.where(args[1] == 0, 1, args[1])
            case "check":
                if self.any(args[0] & ~args[1]):
                    raise BoundsError(placed(self.name, expr.data[1], expr.data[0]))
                return args[1]
            case "asm":
                return expr.data.run(self.name, args)
            case "philox":
                return philox(*args)
            case "item":
                return args[0][expr.data]
            case "custom":
                return args[0]
        operands = [_bits(arg.to(dtypes.wide(arg.dtype))) for arg in args]
        result = (_SPECIAL.get(expr.op) or getattr(torch, expr.op))(*operands)
        return result.view(expr.dtype) if expr.dtype in _UNSIGNED else result

    def load(self, expr: Expr, mask: torch.Tensor, indices: list[torch.Tensor], ranges: Ranges) -> torch.Tensor:
        array, part, safe, line = expr.data
        source, at = self.results[array][part], expr.args[1:]
        axes = [index for index in at if index.op == "axis"]
        if all(safe) and len(set(axes)) == len(axes):  # a view will do
            view = source[tuple(slice(ranges[i].start, ranges[i].stop) if i.op == "axis" else i.data for i in at)]
            view = view.permute([axes.index(axis) for axis in ranges if axis in axes])
            return view[tuple(slice(None) if axis in axes else None for axis in ranges)]
        indices = [i if safe[dim] else self.in_range(i, mask, array, dim, line) for dim, i in enumerate(indices)]
        if not source.numel():
            return source.new_zeros((1,) * len(ranges))
        return _bits(source)[tuple(indices)].view(source.dtype)

    def in_range(self, index: torch.Tensor, mask: torch.Tensor, array: Array, dim: int, line: Line | None) -> Any:
        size = array.shape[dim]
        outside = mask & ((index < -size) | (index >= size))
        if self.any(outside):
            first = index.expand(outside.shape)[outside][0].item()
            message = (
                f"index {first} is out of range for dimension {dim} of {array.label}, which has size {size}. "
                "Check the indices or offsets, or guard the access with ops.masked."
            )
            raise BoundsError(placed(self.name, line, message))
        return torch.where(index < 0, index + size, index).clamp(0, max(size - 1, 0))

    def any(self, flags: torch.Tensor) -> bool:
        # Reading a flag back waits for the GPU, which a CUDA graph cannot record.
        return not (flags.is_cuda and torch.cuda.is_current_stream_capturing()) and bool(flags.any())
