"""Sizes as Inductor writes them, in sympy, and what the graph being lowered knows of them."""

from typing import Any

import sympy
import torch
from torch._inductor.virtualized import V
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing

__all__ = [
    "FloorDiv",
    "Max",
    "Min",
    "ModularIndexing",
    "float_operation",
    "from_sympy",
    "is_known",
    "pinned",
    "to_sympy",
]

_FLOAT_OPERATIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    functions.IntTrueDiv: "truediv",
    functions.FloatTrueDiv: "truediv",
    functions.FloatPow: "pow",
    functions.OpaqueUnaryFn_sqrt: "sqrt",
    functions.ToFloat: "identity",
}


def to_sympy(number: Any) -> sympy.Expr:
    """A Python or symbolic number as Inductor takes it."""
    return number.node.expr if isinstance(number, (torch.SymInt, torch.SymFloat)) else sympy.sympify(number)


def from_sympy(value: Any) -> Any:
    """An argument of a lowering as a definition takes it. Branching on a SymInt adds a guard to the graph."""
    if not isinstance(value, sympy.Expr):
        return value
    if value.is_Integer:
        return int(value)
    return V.graph.sizevars.shape_env.create_symintnode(value, hint=None) if value.is_integer else pinned(value)


def pinned(formula: sympy.Expr) -> float:
    """The value that a float formula of sizes has now. The graph is compiled again if it changes."""
    return float(formula if formula.is_number else V.graph.sizevars.shape_env.evaluate_expr(formula))


def float_operation(formula: sympy.Expr) -> str | None:
    """Inductor's name for the outermost operation of a float formula of sizes, such as 1 / n."""
    return _FLOAT_OPERATIONS.get(formula.func)


def is_known(relation: Any) -> bool:
    """Whether `relation` holds for every size that this graph may be run with."""
    return bool(V.graph.sizevars.statically_known_true(relation))
