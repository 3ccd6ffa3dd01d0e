"""What a hand-written lowering computes, and what the op's fake promised."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import OpsValue, V
from torch.utils._pytree import tree_map

from toolkit._seam.inductor.lowering import loops, sizes

_GIVE_BOOL = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "signbit", "toolkit_check"}


def fake_outputs(overload: Any, args: Any, kwargs: Any) -> Any:
    """What the op's fake gives for a lowering's arguments."""

    def as_fake(arg: Any) -> Any:
        if (described := loops.describe(arg)) is None:
            return sizes.from_sympy(arg)
        return torch.empty(described[0], dtype=described[1], device=described[2])

    with V.fake_mode:
        fake_args, fake_kwargs = tree_map(as_fake, (args, kwargs))
        return overload(*fake_args, **fake_kwargs)


def is_tensor(output: Any) -> bool:
    """Whether Inductor takes this for a lowering's tensor result."""
    return isinstance(output, ir.TensorBox)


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
        has_float = any(isinstance(x, float) or (isinstance(x, str) and x == "float") for x in operands)
        return "float" if has_float else "unknown"

    def indirect_indexing(self, *args: Any, **kwargs: Any) -> sympy.Symbol:
        return sympy.Symbol("indirect0", integer=True, nonnegative=True)


def element_kind(box: Any) -> str | None:
    """What a tensor's element function gives: "float", "exact", "unknown", or None if it returns nothing."""
    if not isinstance(loop := getattr(box.data, "data", None), ir.Pointwise):  # an input holds no loop
        return "unknown"
    with V.set_ops_handler(_FloatTracker()), mock.patch.object(ir.FlexibleLayout, "allow_indexing", True):
        element = loop.inner_fn(*loop.inner_fn_args())
    return element.value if isinstance(element, OpsValue) else element


def truth_of_values(test: Callable[[Any], bool]) -> Any:
    """A context in which `test` is the `__bool__` of Inductor's scalar values, which are otherwise always true."""
    return mock.patch.object(OpsValue, "__bool__", test, create=True)
