"""Replacing Inductor's lowering of an existing op."""

from contextlib import ExitStack
from typing import Any

import torch
from torch._inductor import decomposition, lowering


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
