"""Questions about the nodes of an ATen graph."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.fake_gpu.dispatch import named_arguments
from toolkit._seam.inductor.watching.names import op_name, users_name
from toolkit.compiler.fake_gpu import fused_attention
from toolkit.records.kernel import Place
from toolkit.user_code import frames_of, module_of, place_of

aten = torch.ops.aten
_COPIES = {"clone", "embedding", "index", "gather", "index_select", "_unsafe_view", "reshape", "getitem"}


def name_of(node: fx.Node) -> str:
    """'add', for aten.add.Tensor."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def users_op(node: fx.Node) -> str:
    """'aten.gelu', for any node of its decomposition."""
    node = node.all_input_nodes[0] if node.target is operator.getitem else node
    op = node.meta.get("original_aten") or node.target
    return op_name(getattr(op, "overloadpacket", op))


def place(node: fx.Node) -> Place | None:
    return place_of(frames_of(node))


def module(node: fx.Node) -> str:
    """'blocks.0.mlp'."""
    return re.sub(r"^(self|fn)(\.|$)", "", users_name(module_of(node)))


def dtype_of(node: Any) -> Any:
    """None for what is no tensor."""
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return value.dtype if isinstance(value, Tensor) else None


def is_float(node: Any) -> bool:
    return (dtype := dtype_of(node)) is not None and dtype.is_floating_point


def layout_of(node: fx.Node) -> tuple[list[int], list[int]]:
    """The sizes and strides that the node was traced with."""
    return [hint(n) for n in node.meta["val"].shape], [hint(n) for n in node.meta["val"].stride()]


def is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False)) and node.target is not aten.view.dtype


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def only_moves(node: fx.Node) -> bool:
    """Whether its elements are elements of its first argument."""
    return is_view(node) or name_of(node) in _COPIES


def is_cast(node: fx.Node) -> bool:
    return name_of(node) in ("convert_element_type", "_to_copy") and is_float(node) and is_float(node.args[0])


def is_random(node: fx.Node) -> bool:
    if node.target in fused_attention.OPS:
        return bool(named_arguments(node.target, node.args, dict(node.kwargs)).get("dropout_p"))
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged or name_of(node) in ("inductor_random", "inductor_randint")


def working_dtype(graph: fx.Graph) -> torch.dtype:
    """The coarsest float type, of 16 bits or more, that the graph computes in."""
    computed = (n for n in graph.nodes if n.op == "call_function" and is_float(n) and not is_cast(n) and not is_view(n))
    dtypes = {n.meta["val"].dtype for n in computed if name_of(n) != "clone"}
    return max((d for d in dtypes if d.itemsize > 1), key=lambda d: torch.finfo(d).eps, default=torch.float32)


def rounds_on_purpose(node: fx.Node, working: torch.dtype) -> bool:
    """A cast to less than the model computes in, or there and back on one line, is part of what the model means."""
    if not is_cast(node) or (eps := torch.finfo(node.meta["val"].dtype).eps) <= torch.finfo(dtype_of(node.args[0])).eps:
        return False
    if users_op(node) != "aten._to_copy":
        return False
    if eps > torch.finfo(working).eps:
        return True
    back = (user for user in node.users if is_cast(user) and users_op(user) == "aten._to_copy")
    return node.meta.get("partitioner_tag") != "is_backward" and any(place(user) == place(node) for user in back)


def between(targets: Iterable[fx.Node], is_leaf: Callable[[fx.Node], bool]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that compute `targets` in the graph's order, and the leaves and inputs that they start from."""
    inner, leaves, stack = set(), set(), list(targets)
    while stack:
        if (node := stack.pop()).op == "placeholder" or is_leaf(node):
            leaves.add(node)
        elif node not in inner:
            inner.add(node)
            stack += node.all_input_nodes
    return sorted(inner), sorted(leaves)


def copy_graph(original: fx.Graph) -> fx.Graph:
    """A copy that later passes leave alone. A pass may have left the nodes out of order.

    Each node has its `meta["toolkit_original"]`, and a constant or subgraph is in `meta["toolkit_value"]`.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for root in original.nodes:
        stack = [root]
        while stack:
            if waiting := [source for source in stack[-1].all_input_nodes if source not in copies]:
                stack += waiting
            elif (node := stack.pop()) not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta["toolkit_original"] = node
    for node in original.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(original.owning_module)
        is_graph = isinstance(value, fx.GraphModule)
        copies[node].meta["toolkit_value"] = as_module(copy_graph(value.graph)) if is_graph else value
    return graph


def as_module(copy: fx.Graph) -> fx.GraphModule:
    return fx.GraphModule({node.target: node.meta["toolkit_value"] for node in copy.find_nodes(op="get_attr")}, copy)


def results_of(graph: fx.Graph) -> list[Any]:
    results = graph.output_node().args[0]
    return list(results) if isinstance(results, (list, tuple)) else [results]


def mutations_of(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each input that the graph changes, the node with its new value."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {node.args[0]: node for node in copies if node.args[0].op == "placeholder"}
