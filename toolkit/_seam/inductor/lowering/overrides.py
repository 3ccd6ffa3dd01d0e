"""Replacing Inductor's lowering of an existing op, and reading what the replacement computes."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import decomposition, ir, lowering
from torch._inductor.ops_handler import DefaultHandler
from torch._inductor.virtualized import OpsValue, V
from torch.utils._pytree import tree_map

from toolkit._seam.inductor.lowering import loops, sizes

_GIVE_BOOL = {"eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "signbit", "toolkit_check"}


def why_unreachable(overload: Any) -> str | None:
    """Why Inductor never sees this op, whatever is registered for it."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if overload.has_kernel_for_dispatch_key(composite) or torch._C.DispatchKey.Autograd in overload.py_kernels:
        return "PyTorch rewrites it into other ops before Inductor runs"
    if overload.namespace == "aten" and overload._schema.is_mutable:
        return "PyTorch turns an in-place op into its out-of-place form before Inductor runs"
    return None


def is_decomposed(overload: Any) -> bool:
    """Whether Inductor replaces the op by others before it lowers a graph."""
    return overload in decomposition.select_decomp_table()


def withdraw(overload: Any) -> ExitStack:
    """Take the op out of every table that would lower it, decompose it, call it eagerly or constrain its inputs.

    Closing the result removes any lowering that the op was given since, and puts the tables back.
    """
    undo = ExitStack()
    undo.callback(decomposition.fast_random_decomps.cache_clear)
    tables = [lowering.lowerings, lowering._maybe_layout_constraints]
    tables += [decomposition.decompositions, decomposition.extra_random_decomps]
    keeps_users_lowerings_apart = torch.__version__ >= "2.14" or hasattr(lowering, "user_lowerings")
    for table in [*tables, lowering.user_lowerings] if keeps_users_lowerings_apart else tables:
        if overload in table:
            undo.callback(table.update, {overload: table.pop(overload)})
    for members in (lowering.fallbacks, lowering.needs_realized_inputs):
        if overload in members:
            members.discard(overload)
            undo.callback(members.add, overload)
    undo.callback(lowering.lowerings.pop, overload)
    undo.callback(lowering._maybe_layout_constraints.pop, overload, None)
    lowering._maybe_layout_constraints[overload] = None
    decomposition.fast_random_decomps.cache_clear()
    return undo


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
