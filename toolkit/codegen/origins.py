"""Which line of Python is behind a graph node, and whose lowering took it."""

import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from toolkit._seam.inductor.watching.names import op_name
from toolkit.codegen.work import work_of_node
from toolkit.records.kernel import Origin
from toolkit.user_code import GRADIENT_SUM, TOOLKIT, TORCH, file_label, frames_of, module_of, place_of


def origin_of(node: fx.Node, op: Any, prefix: str, extern_call: str, lowering: Any) -> Origin:
    """`prefix` names the node's subgraph. `extern_call` is what the wrapper calls for it, if anything."""
    whole = node.meta.get("original_aten")
    same = whole is None or getattr(whole, "overloadpacket", whole) is getattr(op, "overloadpacket", op)
    return Origin(
        prefix + node.name,
        op_name(op),
        None if same else op_name(whole),
        place_of(frames_of(_written_as(node))),
        tuple(prefix + source.name for source in _producers(node)),
        "extern" if extern_call else "lowered",
        extern_call or _author(lowering),
        module_of(_written_as(node)),
        work_of_node(node, bool(extern_call)),
    )


def _written_as(node: fx.Node) -> fx.Node:
    """Inductor fuses a sum of two gradients into the matmul that makes one, and keeps only what it knew of the sum."""
    if node.target is torch.ops.aten.addmm.default and GRADIENT_SUM in (node.meta.get("stack_trace") or ""):
        factors: Any = node.args[1:3]
        return next((factor for factor in factors if factor.target is torch.ops.aten.permute.default), factors[0])
    return node


def _producers(node: fx.Node) -> list[fx.Node]:
    return [p for n in node.all_input_nodes for p in (_producers(n) if n.target is operator.getitem else [n])]


def _author(lowering: Any) -> str:
    """Whose lowering: Inductor's, the toolkit's, or the user's function, which Inductor's helpers may have wrapped."""
    level, author = [lowering], "Inductor"
    for _ in range(5):
        functions = [f for f in level if inspect.isfunction(f)]
        for function in functions:
            file = function.__code__.co_filename
            if not file.startswith((TORCH, TOOLKIT)):
                return f"{function.__name__} ({file_label(file)}, line {function.__code__.co_firstlineno})"
            if file.startswith(TOOLKIT):
                author = "toolkit"
        if any(type(value).__module__.startswith("toolkit.") for value in level):
            author = "toolkit"
        level = [value for function in functions for value in _held_by(function)]
    return author


def _held_by(function: Any) -> Iterable[Any]:
    yield getattr(function, "__wrapped__", None)  # tk.register reaches the user's function through an object
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that was never assigned
            continue
