"""A digest of a traced program. It covers every value that the trace used, by whatever route the value came."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from toolkit import digests
from toolkit.lowering import ir, tracing
from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Array, Expr, Program
from toolkit.lowering.values import Value, as_value

_PACKAGE = Path(__file__).parent.parent


@functools.cache
def _toolkit_digest() -> str:
    """A new toolkit may lower the same program differently."""
    files = sorted([*_PACKAGE.glob("lowering/*.py"), *_PACKAGE.glob("_seam/inductor/lowering/*.py")])
    return digests.digest(*(file.read_bytes() for file in files))


def digest(*parts: object) -> str:
    """A digest of plain data, for this version of the toolkit."""
    return digests.digest(_toolkit_digest(), *parts)


def fingerprint(program: Program) -> str:
    """The same for programs that compute the same values and gradients in the same steps, in any process."""
    listing = _Listing()
    for array in ir.arrays([*filter(None, program.inputs), *program.outputs]):
        data = [*map(listing.exprs, array.data)] if array.kind == "scan" else array.kind != "scatter" and array.data
        listing.add(array, array.kind, array.shape, array.dtypes, listing.exprs(array.axes + array.exprs), data)
    return digest(listing.rows, [listing.numbers[output] for output in program.outputs], program.layout_of)


class _Listing:
    """A row of plain data for each array and expression, which refers to the others by their row numbers."""

    def __init__(self) -> None:
        self.numbers: dict[Array | Expr, int] = {}
        self.rows: list[tuple[Any, ...]] = []

    def add(self, item: Array | Expr, *row: Any) -> None:
        self.numbers[item] = len(self.rows)
        self.rows.append(row)

    def exprs(self, roots: Iterable[Expr]) -> list[int]:
        roots = list(roots)
        for expr in ir.walk(roots):
            if expr not in self.numbers:
                operands = [self.numbers[arg] for arg in expr.args]
                self.add(expr, expr.op, expr.dtype, operands, self._data(expr), len(expr.scope))
        return [self.numbers[root] for root in roots]

    def _data(self, expr: Expr) -> Any:
        """What an expression holds, without the user's line, which does not change the result."""
        match expr.op:
            case "load":
                return self.numbers[expr.data.array], expr.data.part, expr.data.safe
            case "divisor":
                return None
            case "check":
                return expr.data[0]
            case "asm":
                return expr.data.call, [*map(self.exprs, expr.data.expansion or ())]
            case "custom":
                return self._rule(expr)
        return expr.data

    def _rule(self, custom: Expr) -> Any:
        """A gradient's rule is a function, so it is traced too."""
        slots = [Value(Expr("slot", (), arg.dtype, strength=arg.strength)) for arg in custom.args]

        def terms() -> list[Expr | None]:
            return [None if term is None else as_value(term).expr for term in custom.data(*slots)]

        try:
            found = tracing.run("a gradient", terms)
        except DefinitionError:
            return None  # the backward reports this, if it is ever needed
        return self.exprs(slot.expr for slot in slots), [term and self.exprs([term]) for term in found]
