"""Sizes as Inductor writes them, in sympy, and what the graph being lowered knows of them."""

from typing import Any

import sympy
from torch._inductor.virtualized import V
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv, Max, Min, ModularIndexing

__all__ = ["FloorDiv", "Max", "Min", "ModularIndexing"]

# Inductor's name for each operation that a float formula of sizes, such as 1 / n, may have.
FLOAT_OPERATIONS = {
    sympy.Add: "add",
    sympy.Mul: "mul",
    functions.IntTrueDiv: "truediv",
    functions.FloatTrueDiv: "truediv",
    functions.FloatPow: "pow",
    functions.OpaqueUnaryFn_sqrt: "sqrt",
    functions.ToFloat: "identity",
}


def from_sympy(value: Any) -> Any:
    """An argument of a lowering as a definition takes it. Branching on a SymInt adds a guard to the graph."""
    if not isinstance(value, sympy.Expr):
        return value
    if value.is_Integer:
        return int(value)
    return V.graph.sizevars.shape_env.create_symintnode(value, hint=None) if value.is_integer else guarded_float(value)


def guarded_float(formula: sympy.Expr) -> float:
    """The value that a float formula of sizes has now. The graph is compiled again if it changes."""
    return float(formula if formula.is_number else V.graph.sizevars.shape_env.evaluate_expr(formula))


def is_known(relation: Any) -> bool:
    """Whether `relation` holds for every size that this graph may be run with."""
    return bool(V.graph.sizevars.statically_known_true(relation))
