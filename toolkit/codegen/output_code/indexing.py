"""The index of each load and store in a generated kernel, read back from its text."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

import sympy

from toolkit._seam.inductor.watching.sizes import BufferIndex, LoopVariable
from toolkit.codegen.output_code.symbols import RecordedSizes, expression, symbol
from toolkit.kernels.source import KernelSource, simple_statements

_AXIS = r"([xyz]|r\d_)"


def indices_of(
    source: KernelSource, given: Mapping[str, Any], sizes: RecordedSizes
) -> Iterator[tuple[int, str, BufferIndex]]:
    """(line of the module, pointer, index) for each access whose index is in Inductor's own variables.

    `given` has the size arguments by name. The index has no `itemsize` yet.
    """
    named = dict(given)
    lengths: dict[str, Any] = {}
    loops: dict[Any, LoopVariable] = {}
    varies_along: dict[str, set[str]] = {}

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return symbol(name) if symbol(name) in loops or name.startswith("tmp") else named.get(name)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="tl"), attr="broadcast_to"), args=[inner, _]):
                return expression(inner, value)
            case ast.Call(func=ast.Attribute(value=ast.Name(id="tl"), attr="full"), args=[_, inner, *_]):
                return expression(inner, value)
            case ast.Call(func=ast.Attribute(value=inner, attr="to" | "broadcast_to")):
                return expression(inner, value)
        return None

    for statement, _ in simple_statements(source.function):
        for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
            match call.args:
                case [ast.BinOp(left=ast.Name(id=pointer), op=ast.Add(), right=node), *_] if "ptr" in pointer:
                    offset = expression(node, value)
                    own = {s: loops[s] for s in sorted(offset.free_symbols, key=str) if s in loops}
                    loaded = {s for s in offset.free_symbols if s.name.startswith("tmp")}
                    if offset.free_symbols <= {*own, *loaded, *sizes.values}:
                        along = {axis for s in loaded for axis in varies_along.get(s.name, ())}
                        gathered = {axis for axis in lengths if loaded and (axis[0] != "r" or axis in along)}
                        numbers = {axis: sizes.hint(length) for axis, length in lengths.items()}
                        yield call.lineno, pointer, BufferIndex(offset, own, loaded, numbers, gathered, 0)
        if not isinstance(statement, ast.Assign):
            continue
        for name in (n.id for n in ast.walk(statement.targets[0]) if isinstance(n, ast.Name)):
            used = [n.id for n in ast.walk(statement.value) if isinstance(n, ast.Name)]
            varies_along[name] = {axis for each in used for axis in varies_along.get(each, ())}
            if ast.unparse(statement.value).endswith(", None]"):  # a reduction's result
                varies_along[name] = {axis for axis in varies_along[name] if axis[0] != "r"}
            if "numel" in name:
                named[name] = expression(statement.value, value)
            elif found := re.fullmatch(f"{_AXIS}index", name):
                lengths[found[1]] = named.get(f"{found[1]}numel", symbol(name))
            elif (found := re.fullmatch(f"{_AXIS}mask", name)) and isinstance(statement.value, ast.Compare):
                lengths[found[1]] = expression(statement.value.comparators[0], value)  # as a combined kernel has it
            elif (found := re.fullmatch(rf"{_AXIS}\d+", name)) and found[1] in lengths:
                loops[symbol(name)] = _loop(found[1], statement.value, lengths[found[1]], value)
                varies_along[name] = {found[1]}


def _loop(axis: str, node: ast.expr, whole: Any, value: Any) -> LoopVariable:
    """From `xindex // divisor % length`, where either part may be missing."""
    length, divisor = None, sympy.Integer(1)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod):
        length, node = expression(node.right, value), node.left
    match node:
        case ast.BinOp(op=ast.FloorDiv(), right=by) | ast.Call(args=[_, by]):
            divisor = expression(by, value)
    return LoopVariable(axis, sympy.cancel(whole / divisor) if length is None else length, divisor)
