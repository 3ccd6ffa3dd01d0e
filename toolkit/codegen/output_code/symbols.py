"""Sizes and indices, from the syntax of generated code to sympy."""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy

_LARGEST = 1 << 64


class UnknownSize(Exception):
    """The file does not say what a size was."""


def _quotient(a: Any, b: Any) -> Any:
    return a // b if a.is_number and b.is_number else sympy.Function("FloorDiv")(a, b)


def _remainder(a: Any, b: Any) -> Any:
    return a % b if a.is_number and b.is_number else sympy.Function("Mod")(a, b)


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv},
    **{ast.FloorDiv: _quotient, ast.Mod: _remainder},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "div_floor_integer": operator.floordiv,
    "max": max,
    "min": min,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": int,
    "int": int,
    "float": float,
}


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True)


def expression(node: ast.expr, named: Callable[[ast.expr], Any]) -> Any:
    """`named` gives the value of what is no arithmetic. Where it gives None, only the parts' symbols are kept."""
    match node:
        case ast.Constant(value=int(number)):
            return sympy.Integer(number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -expression(operand, named)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](expression(left, named), expression(right, named))
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))) if 0 <= power <= 8:
            return expression(left, named) ** power
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args) if name in _FUNCTIONS:
            return sympy.Function(name)(*(expression(arg, named) for arg in args))
    if isinstance(value := named(node), sympy.Expr):
        return value
    parts = (named(part) for part in ast.walk(node) if isinstance(part, ast.Name))
    inside = {each for part in parts if isinstance(part, sympy.Expr) for each in part.free_symbols}
    return sympy.Function("f")(*sorted(inside, key=str)) if inside else symbol(ast.unparse(node))


class RecordedSizes:
    """What `accesses.describe` asks of Inductor, answered from the example inputs at the end of a wrapper."""

    def __init__(self) -> None:
        self.values: dict[Any, int] = {}
        self.buffers: dict[str, int] = {}

    def value(self, size: Any) -> int | None:
        try:
            return self.hint(size)
        except UnknownSize:
            return None

    def hint(self, size: Any) -> int:
        try:
            return int(self._number(size))
        except (KeyError, TypeError, ArithmeticError):
            raise UnknownSize from None

    def _number(self, size: Any) -> Any:
        if isinstance(size, int) or size.is_Rational:
            return size
        if size.is_Symbol:
            return self.values[size]
        parts = [self._number(part) for part in size.args]
        combine = sympy.Add if size.is_Add else sympy.Mul if size.is_Mul else None
        if size.is_Pow and abs(parts[1]) <= 64:
            combine = sympy.Pow
        if abs(number := (combine or _FUNCTIONS[size.func.__name__])(*parts)) > _LARGEST:
            raise OverflowError
        return number

    def is_multiple(self, size: Any, factor: int) -> bool:
        terms = sympy.Add.make_args(sympy.expand(size))
        return all(term.as_coeff_Mul()[0] % factor == 0 for term in terms)

    def show(self, size: Any) -> str:
        if sympy.sympify(size, strict=True).is_number:
            return str(size)
        return f"{size} ({'not in the file' if (value := self.value(size)) is None else f'now {value}'})"

    def buffer_bytes(self, name: str) -> int:
        return self.buffers[name]
