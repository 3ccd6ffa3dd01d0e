"""FX graphs as text: a node a line, with nothing that changes from run to run, so that two texts diff well."""

import re

import torch
from torch import fx

from toolkit._seam.inductor.watching.names import dtype_name, op_name

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def graph_names(module: fx.GraphModule) -> dict[fx.GraphModule, str]:
    """A graph and its subgraphs (the branches of `torch.cond`, say), each with its name."""
    return {m: path.replace(".", "_") or "graph" for path, m in module.named_modules() if isinstance(m, fx.GraphModule)}


def module_text(module: fx.GraphModule) -> str:
    """A graph, followed by its subgraphs."""
    return "\n\n".join(graph_text(each.graph, name) for each, name in graph_names(module).items())


def graph_text(graph: fx.Graph, name: str) -> str:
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
        return f': "{dtype_name(value.dtype)}[{", ".join(map(str, value.shape))}]"'
    return f': "{value}"' if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)) else ""
