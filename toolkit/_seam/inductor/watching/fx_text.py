"""FX graphs as text: a node a line, with nothing that changes from run to run, so that two texts diff well."""

import re
from typing import Any

import torch
from torch import fx
from torch.utils._dtype_abbrs import dtype_abbrs

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def op_name(target: Any) -> str:
    """'aten.add.Tensor', or a plain function's name."""
    if isinstance(target, (str, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = getattr(target, "__name__", type(target).__name__)
    module = (getattr(target, "__module__", None) or "").lstrip("_").partition(".")[0]
    return f"{module}.{name}" if module in ("torch", "operator", "math") else name


def module_text(module: fx.GraphModule, name: str = "graph") -> str:
    """A graph, followed by its subgraphs (the branches of `torch.cond`, say)."""
    graphs = [(path or name, m) for path, m in module.named_modules() if isinstance(m, fx.GraphModule)]
    return "\n\n".join(graph_text(m.graph, path.replace(".", "_")) for path, m in graphs)


def graph_text(graph: fx.Graph, name: str = "graph") -> str:
    inputs = [f"    {node.name}{_annotation(node)}," for node in graph.nodes if node.op == "placeholder"]
    body = [f"    {_statement(node)}" for node in graph.nodes if node.op != "placeholder"]
    return _ADDRESS.sub("", "\n".join([f"def {name}(", *inputs, "):", *body]))


def _statement(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]!r}"
    if node.op == "get_attr":
        return f"{node.name}{_annotation(node)} = self.{node.target}"
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    callee = f"{arguments.pop(0)}.{node.target}" if node.op == "call_method" else op_name(node.target)
    return f"{node.name}{_annotation(node)} = {callee}({', '.join(arguments)})"


def _annotation(node: fx.Node) -> str:
    value = node.meta.get("val", node.meta.get("example_value"))
    if isinstance(value, torch.Tensor) and not value.is_nested:
        return f': "{dtype_abbrs.get(value.dtype, value.dtype)}[{", ".join(map(str, value.shape))}]"'
    return f': "{value}"' if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else ""
