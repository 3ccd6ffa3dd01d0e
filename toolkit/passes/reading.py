"""Reading a graph: the values of its nodes, its calls in any spelling, and what may be moved."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor import graph_edits
from toolkit._seam.tensors import tensors_in
from toolkit.lowering import spellings
from toolkit.lowering.effects import Effects, storages


def value(node: Any) -> Any:
    """A node's fake tensor or symbolic number: it has a shape, dtype and strides, and no data.

    Anything but a node stands for itself.

    >>> passes.value(node).dtype
    """
    return node.meta.get("val", node.meta.get("example_value")) if isinstance(node, Node) else node


def number(argument: Any) -> float | None:
    """An argument as a Python float, on which torch guards if it was symbolic. None for a tensor or a tensor's data."""
    found = value(argument)
    return float(found) if isinstance(hint(found), (int, float)) else None


def arguments(node: Any, *ops: str) -> SimpleNamespace | None:
    """The arguments by name, defaults included, if `node` calls one of these ops on ordinary tensors. Else None.

    Every spelling counts: function, method, operator, ATen op, in place. The first tensor is named `input`.

    >>> passes.arguments(node, "softmax").dim
    """
    if not isinstance(node, Node) or spellings.op_of(node) not in ops or node.kwargs.get("out") is not None:
        return None
    values = [value(each) for each in (node, *node.all_input_nodes)]
    if values[0] is None or not all(map(graph_edits.is_plain, tensors_in(values))):
        return None
    given = next(spellings.bindings(node)).filled()
    if "0" in given:  # no signature fits
        return None
    return SimpleNamespace(**{"input" if key == "self" else key: each for key, each in given.items()})


def calls(graph: Graph, *ops: str) -> Iterator[tuple[Node, SimpleNamespace]]:
    """Each call of one of these ops, with its `arguments`. The graph may be changed on the way.

    >>> for node, call in passes.calls(graph, "linear"): print(passes.value(call.weight).shape)
    """
    for node in list(graph.nodes):
        if node.users and (call := arguments(node, *ops)) is not None:
            yield node, call


def is_used_once(node: Node) -> bool:
    """Whether only one node reads the data of this one. Asking for a size or a dtype does not count."""

    def reads_data(user: Node) -> bool:
        name = spellings.op_of(user)
        return name not in ("size", "sym_size", "numel") and (name != "type_as" or user.args[0] is node)

    return sum(map(reads_data, node.users)) == 1


def is_undisturbed(parts: Iterable[Node], at_last: bool = False) -> bool:
    """In a pre-grad graph: whether these nodes could all run at the place of any one of them, or just of the last.

    So nothing between them writes to what they read, or changes autocast or grad mode, and they write only to each
    other's results.
    """
    parts = set(parts)
    node, last = min(parts), max(parts)
    effects = effects_of(node.graph)
    read = [*parts, *(each for part in parts for each in part.all_input_nodes)]
    memory = set() if at_last else storages(read)
    while node <= last:
        effect = effects.of(node)
        memory |= storages([node, *node.all_input_nodes]) if node in parts else set()
        if not effect.known or (not effect.written <= parts if node in parts else storages(effect.written) & memory):
            return False
        node = node.next
    return not effects.is_reshaped_in_place(read)


def is_same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal. If they are so only for the present sizes, torch guards on that."""

    def is_same(x: Any, y: Any) -> bool:
        return statically_known_true(x == y) or (hint(x) is not None and hint(x) == hint(y) and bool(x == y))

    return len(a) == len(b) and all(map(is_same, a, b))


@functools.lru_cache(maxsize=1)
def effects_of(graph: Graph) -> Effects:
    """Kept while one pass runs."""
    return Effects(graph)
