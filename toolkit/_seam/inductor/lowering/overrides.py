"""Replacing Inductor's lowering of an existing op, so that no cache serves what an earlier one made."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._library.custom_ops import CustomOpDef

from toolkit._seam.dynamo import eviction, frames
from toolkit._seam.inductor.lowering import cache_keys, dispatch

# overload -> what puts Inductor's tables back
_active: dict[Any, list[Callable[[], Any]]] = {}


def overloads(op: Any) -> list[Any] | None:
    """The overloads that `op` stands for, or None if it is no op. A packet's out= variants are left out."""
    if isinstance(op, CustomOpDef):
        return [op._opoverload]
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    if isinstance(op, torch._ops.OpOverloadPacket):
        every = [getattr(op, name) for name in op.overloads()]
        dispatched = [each for each in every if torch._C._dispatch_has_kernel(each.name())]
        return [each for each in dispatched if not any(arg.is_out for arg in each._schema.arguments)]
    return None


def why_unreachable(overload: Any) -> str | None:
    """Why Inductor never sees this op, whatever is registered for it."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if overload.has_kernel_for_dispatch_key(composite) or torch._C.DispatchKey.Autograd in overload.py_kernels:
        return "PyTorch rewrites it into other ops before Inductor runs"
    if overload.namespace == "aten" and overload._schema.is_mutable:
        return "PyTorch turns an in-place op into its out-of-place form before Inductor runs"
    return None


def install(overload: Any, lower: Callable[..., Any]) -> None:
    """Make `lower` the lowering of `overload`. Graphs that hold the op are never served from the disk caches."""
    cache_keys.extend(_keep_out_of_caches)
    decomposes = overload in decomposition.select_decomp_table()
    if overload not in _active:
        _active[overload] = _withdraw(overload)
    lowering.lowerings[overload] = dispatch.with_short_errors(lower)
    _forget_compiled(overload, decomposes)


def remove(overload: Any) -> None:
    """Give `overload` back to Inductor."""
    del lowering.lowerings[overload]
    for step in _active.pop(overload):
        step()
    _forget_compiled(overload, decomposes=False)


def _forget_compiled(overload: Any, decomposes: bool) -> None:
    decomposition.fast_random_decomps.cache_clear()
    eviction.forget_compiled(overload, decomposes)


def _withdraw(overload: Any) -> list[Callable[[], Any]]:
    """Take the op out of every table that would decompose it, call it eagerly or constrain its inputs."""
    undo: list[Callable[[], Any]] = []
    tables = [lowering.lowerings, lowering._maybe_layout_constraints, getattr(lowering, "user_lowerings", {})]
    for table in [*tables, decomposition.decompositions, decomposition.extra_random_decomps]:
        if overload in table:
            undo.append(functools.partial(table.__setitem__, overload, table.pop(overload)))
    for members in (lowering.fallbacks, lowering.needs_realized_inputs):
        if overload in members:
            members.discard(overload)
            undo.append(functools.partial(members.add, overload))
    lowering._maybe_layout_constraints[overload] = None
    return [functools.partial(lowering._maybe_layout_constraints.pop, overload, None), *undo]


def _is_torchs_own(target: Any) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).startswith(("aten.", "prims."))
    return (getattr(target, "__module__", None) or "").partition(".")[0] in ("torch", "_operator", "builtins", "math")


def _keep_out_of_caches(graph: cache_keys.Keyed) -> list[str] | None:
    """A key is made before the lowering runs, and nothing short of running it tells which values it reads."""
    targets = [node.target for node in graph.calls]
    used = [overload for overload in _active if any(target is overload for target in targets)]
    for overload in used:
        frames.note_use(overload)
    if graph.is_dynamos:
        # Any call in this graph may turn into an ATen op, and a foreign one into any op at all.
        has_subclass = any(hasattr(each, "__tensor_flatten__") for each in graph.inputs)
        is_open = has_subclass or not all(map(_is_torchs_own, targets))
        used = [overload for overload in _active if is_open or _is_torchs_own(overload)]
    return None if used else []
