"""The expression IR that a definition is traced into. Every form of an op is derived from it.

An `Expr` is one element's worth of loop-free arithmetic. An `Array` runs expressions over its axes, and other
expressions load from it. Nothing is ever changed once made, and `serial` puts both in dependency order.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from toolkit.lowering.dtypes import Strength
from toolkit.lowering.errors import Line

Size = Any  # an int, or a torch.SymInt under dynamic shapes
Shape = tuple[Size, ...]
_serials = itertools.count()


class Primitive(NamedTuple):
    """How operands are promoted, and Inductor's name for the operation on booleans."""

    kind: Literal["float", "same", "bits", "compare", "test"]
    arity: int
    on_bool: str | None = None


_FLOAT_UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "sigmoid erf erfc erfinv lgamma floor ceil round trunc"
)

PRIMITIVES = {
    **{name: Primitive("float", 1) for name in _FLOAT_UNARY.split()},
    **{name: Primitive("float", 2) for name in ("atan2", "hypot", "copysign", "pow", "fmod", "true_divide")},
    **{name: Primitive("compare", 2) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: Primitive("test", 1) for name in ("isnan", "isinf")},
    "trunc_divide": Primitive("bits", 2),
    "trunc_remainder": Primitive("bits", 2),
    "add": Primitive("same", 2, "logical_or"),
    "sub": Primitive("same", 2),
    "mul": Primitive("same", 2, "logical_and"),
    "neg": Primitive("same", 1),
    "abs": Primitive("same", 1),
    "minimum": Primitive("same", 2, "logical_and"),
    "maximum": Primitive("same", 2, "logical_or"),
    "bitwise_and": Primitive("bits", 2, "logical_and"),
    "bitwise_or": Primitive("bits", 2, "logical_or"),
    "bitwise_xor": Primitive("bits", 2, "logical_xor"),
    "bitwise_not": Primitive("bits", 1, "logical_not"),
    "bitwise_left_shift": Primitive("bits", 2),
    "bitwise_right_shift": Primitive("bits", 2),
}


@dataclass(eq=False, repr=False)
class Expr:
    """One scalar operation. `op` names a primitive, or one of these:

    ======== ======================= ==========================================================
    op       args                    data
    ======== ======================= ==========================================================
    axis                             its length
    const                            a Python or symbolic number
    slot                             None (a parameter of a scan's combiner)
    load     mask, *indices          a `Read`
    cast     value                   whether to round, when the new dtype is a narrow float
    bitcast  value
    masked   condition, body, other
    divisor  mask, value             the user's line (value, once it is known not to be zero)
    check    mask, condition         (the message, the user's line); it is the condition
    asm      *operands               a `BoundAsm`; the value is a tuple
    philox   seed, counter           None; the value is a tuple of four random words
    item     asm or philox           which output
    where    condition, a, b         "floor_divide" or "remainder", if it ends that integer operation
    custom   value, *inputs          the rule that replaces the derivative of value
    ======== ======================= ==========================================================
    """

    op: str
    args: tuple["Expr", ...]
    dtype: torch.dtype
    data: Any = None
    strength: Strength = Strength.TENSOR
    scope: tuple["Expr", ...] = ()  # the conditions of the `ops.masked` calls around it
    serial: int = field(init=False, default_factory=_serials.__next__)
    free: frozenset["Expr"] = field(init=False)  # the axes and slots that it depends on

    def __post_init__(self) -> None:
        own = [self] if self.op in ("axis", "slot") else []
        self.free = frozenset(own).union(*(arg.free for arg in self.args))


@dataclass(eq=False, repr=False)
class Array:
    """A tensor, or for a scan or a sort several of one shape. Its expressions depend on no axis but its own.

    ======= ===================== ====================== ===========================
    kind    axes                  exprs                  data
    ======= ===================== ====================== ===========================
    input
    map     one a dimension       the element            "scan", if it shows a scan
    reshape the source's          the source's element
    reduce  kept, then reduced    the element            "sum", "max" and so on
    scan    the last is scanned   an element a part      a `Combiner`
    sort    the last is sorted    the key                whether it descends
    scatter the source's          mask, value, *indices  the user's line
    ======= ===================== ====================== ===========================
    """

    kind: Literal["input", "map", "reshape", "reduce", "scan", "sort", "scatter"]
    shape: Shape
    dtypes: tuple[torch.dtype, ...]
    axes: tuple[Expr, ...] = ()
    exprs: tuple[Expr, ...] = ()
    data: Any = None
    label: str = "an intermediate"
    serial: int = field(init=False, default_factory=_serials.__next__)


class Read(NamedTuple):
    """What a load reads. `safe` says, by dimension, that the index is in range by construction."""

    array: Array
    part: int
    safe: tuple[bool, ...]
    line: Line | None


class Combiner(NamedTuple):
    """A scan's operator: `results` in terms of the slots `earlier` and `later`."""

    earlier: tuple[Expr, ...]
    later: tuple[Expr, ...]
    results: tuple[Expr, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A definition, traced for one set of shapes, dtypes and scalars. `inputs` has None where no tensor is."""

    name: str
    inputs: tuple[Array | None, ...]
    outputs: tuple[Array, ...]  # each is a map
    layout_of: int | None = None  # the input whose memory layout the outputs follow; otherwise they are contiguous
    is_random: bool = False

    @cached_property
    def assembly(self) -> list[Expr]:
        """Each use of inline assembly."""
        found = arrays(self.outputs)
        roots = [expr for array in found for expr in array.exprs + (array.data.results if array.kind == "scan" else ())]
        return [expr for expr in walk(roots) if expr.op == "asm"]


Item = TypeVar("Item", Expr, Array)


def in_order(items: Iterable[Item]) -> list[Item]:
    """Oldest first, which is dependency order."""
    return sorted(items, key=lambda item: item.serial)


def walk(roots: Iterable[Item], sources: Callable[[Any], Iterable[Item]] = lambda expr: expr.args) -> list[Item]:
    """`roots` and all that they are computed from, in dependency order. An unrolled loop is too deep to recurse."""
    seen, stack = set(), list(roots)
    while stack:
        if (item := stack.pop()) not in seen:
            seen.add(item)
            stack += sources(item)
    return in_order(seen)


def loads(array: Array) -> list[Expr]:
    """The loads that computing `array` makes."""
    return [expr for expr in walk(array.exprs) if expr.op == "load"]


def arrays(roots: Iterable[Array]) -> list[Array]:
    """`roots` and all that they load from, in dependency order."""
    return walk(roots, lambda array: [load.data.array for load in loads(array)])


def rewrite(roots: Iterable[Expr], replaced: dict[Expr, Expr]) -> tuple[Expr, ...]:
    """`roots` with the substitutions in `replaced`, which gains an entry for each expression that is rebuilt."""
    roots = tuple(roots)
    nodes = walk(roots)
    for expr in walk([*nodes, *{condition for node in nodes for condition in node.scope}]):
        if expr not in replaced and any(arg in replaced for arg in (*expr.args, *expr.scope)) and expr.op != "axis":
            args, scope = (tuple(replaced.get(e, e) for e in group) for group in (expr.args, expr.scope))
            replaced[expr] = Expr(expr.op, args, expr.dtype, expr.data, expr.strength, scope)
    return tuple(replaced.get(root, root) for root in roots)


def is_true(expr: Expr) -> bool:
    """Whether this is the mask that lets everything through."""
    return expr.op == "const" and expr.data is True


def axis(length: Size) -> Expr:
    """A new index that runs from 0 up to `length`."""
    return Expr("axis", (), torch.int64, length)


def lengths(axes: Iterable[Expr]) -> Shape:
    """The shape that these axes span."""
    return tuple(each.data for each in axes)
