"""Checking what a hand-written lowering returned against what the op's fake promised."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import OpsValue, V
from torch.utils._pytree import tree_leaves

from toolkit._seam.inductor.lowering import loops, sizes
from toolkit.errors import ToolkitError

_GIVE_BOOL = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "signbit", "toolkit_check"}


def promised(overload: Any, args: Any, kwargs: Any) -> list[Any]:
    """The fake's outputs for the call being lowered."""
    node = V.graph.current_node
    if node is not None and node.target is overload and "val" in node.meta and not loops.is_inlined():
        return tree_leaves(node.meta["val"])

    def as_fake(arg: Any) -> Any:
        described = loops.describe(arg)
        return (
            torch.empty(described[0], dtype=described[1], device=described[2]) if described else sizes.from_sympy(arg)
        )

    with V.fake_mode:
        fake_args, fake_kwargs = torch.utils._pytree.tree_map(as_fake, (args, kwargs))
        return tree_leaves(overload(*fake_args, **fake_kwargs))


def mismatch(result: Any, expected: list[Any]) -> str | None:
    """How a lowering's result differs from the fake's, if it does."""
    outputs = tree_leaves(result)
    if len(outputs) != len(expected):
        return f"It returns {len(outputs)} output(s), but the op has {len(expected)}."
    for output, fake in zip(outputs, expected, strict=True):
        if not isinstance(fake, torch.Tensor):
            continue
        if not isinstance(output, ir.TensorBox):
            return f"It returns {type(output).__name__}, not a tensor. Return what Pointwise.create or its kin gives."
        shape, wanted = list(output.get_size()), [sizes.to_sympy(size) for size in fake.shape]
        if len(shape) != len(wanted) or not all(map(_may_be_equal, shape, wanted)):
            return (
                f"It gives shape {tuple(shape)}, but the op's fake says {tuple(wanted)}. Does it broadcast its inputs?"
            )
        if output.get_dtype() != fake.dtype:
            return f"It gives {output.get_dtype()}, but the op's fake says {fake.dtype}. Convert with to_dtype."
        if _computes_floats(output) and not fake.dtype.is_floating_point:
            return f"It declares {fake.dtype}, but computes a float. Convert the element with ops.to_dtype."
    return None


def _may_be_equal(a: Any, b: Any) -> bool:
    """Equal now, which a guard then keeps true. Sizes that depend on data cannot be compared."""
    return bool(V.graph.sizevars.guard_or_true(sympy.Eq(a, b)))


class _FloatTracker(DefaultHandler):
    """Runs an element function. A value is "float", "exact", or "unknown" where Inductor's backends differ."""

    def _default(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dtype = next((each for each in (*args, kwargs.get("dtype")) if isinstance(each, torch.dtype)), None)
        if name == "load":
            dtype = V.graph.get_dtype(args[0])
        if name in ("frexp", "scan", "sort"):
            return ("unknown",) * (2 if name == "frexp" else len(args[0]))
        if name in _GIVE_BOOL or name.startswith("logical_"):
            return "exact"
        if dtype is not None:
            return "float" if dtype.is_floating_point else "exact"
        if name == "masked":
            return getattr(body := args[1](), "value", body)
        operands = args[1:] if name == "where" else args
        return (
            "float"
            if any(isinstance(x, float) or (isinstance(x, str) and x == "float") for x in operands)
            else "unknown"
        )

    def indirect_indexing(self, *args: Any, **kwargs: Any) -> sympy.Symbol:
        return sympy.Symbol("indirect0", integer=True, nonnegative=True)


def _computes_floats(box: Any) -> bool:
    loop = getattr(box.data, "data", None)
    if not isinstance(loop, ir.Pointwise):
        return False
    with V.set_ops_handler(_FloatTracker()), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        element = loop.inner_fn(*loop.inner_fn_args())
    if element is None:
        raise ToolkitError("Its element function returns None. Is a `return` missing?")
    return getattr(element, "value", element) == "float"


@contextmanager
def no_branching_on_values(is_users: Callable[[str], bool]) -> Iterator[None]:
    """Inductor's values are always true, so `v if v > 0 else 0` would silently give `v`."""

    def refuse(value: Any) -> bool:
        if is_users(sys._getframe(1).f_code.co_filename):
            raise ToolkitError(
                "Python cannot branch on one of Inductor's values. Write ops.where(c, a, b) for `if`, ops.maximum or "
                "ops.minimum for max and min, and ops.logical_and for `and`."
            )
        return True

    with mock.patch.object(OpsValue, "__bool__", refuse, create=True):
        yield


def bound_arguments(overload: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """With the schema's defaults filled in: a graph leaves out an argument that equals its default."""
    filled_args, filled_kwargs = torch._library.utils.fill_defaults(overload._schema, args, kwargs)
    return list(filled_args), dict(filled_kwargs)
