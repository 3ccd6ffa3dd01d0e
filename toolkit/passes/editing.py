"""Changing a graph: putting a function in the place of a node."""

import contextlib
import functools
import heapq
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from toolkit._seam.dynamo import fake_tensors
from toolkit._seam.inductor import graph_edits
from toolkit._seam.tensors import tensors_in
from toolkit.errors import ToolkitError
from toolkit.lowering import spellings
from toolkit.lowering.effects import READS_ONLY, Effect, storages
from toolkit.lowering.layouts import copy_in_order, memory_order, strides_of
from toolkit.lowering.spellings import Spelling
from toolkit.passes.reading import effects_of, is_same_shape, value

# What a new node takes over from the one that it replaces: its origin, and what the partitioner is to do with it.
_INHERITED = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "fwd_source_fn_stack")
_INHERITED += ("seq_nr", "custom", "recompute", "ac_graph_id", "partitioner_tag")  # type: ignore[assignment]
_READS_STRIDES = ("as_strided", "as_strided_copy", "as_strided_scatter", "stride", "storage_offset")


def replace(node: Node, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Node:
    """Put `function(*args, **kwargs)` in the place of a node, and return the node of its result.

    The function is ordinary PyTorch that writes to none of its arguments. Nodes among those arrive as tensors. Its
    result must have the node's shape and dtype, and is copied if the rest of the graph depends on the node's strides.

    >>> passes.replace(node, lambda x: x * x, call.input)
    """
    old, call = value(node), Spelling(function, args, kwargs)
    if not isinstance(old, Tensor):
        raise ToolkitError(f"{node.name} is no tensor. Replace the getitem nodes that take its results.")
    result = evaluate(call, at=node)
    if not is_alike(result, old):
        raise ToolkitError(f"the replacement of {node.name} is {described(result)}, where it was {described(old)}")
    users = list(node.users)
    with node.graph.inserting_before(node):
        new = _inline(node, call, result) if "val" in node.meta else _insert_call(node, call, result)
    for user in users:
        user.replace_input_with(node, new)
    return new


def insert(before: Node, function: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Node:
    """A new node for `function(*args, **kwargs)`, to hand to several calls of `replace`. See there for the function."""
    call = Spelling(function, args, kwargs)
    with before.graph.inserting_before(before):
        return _traced(before, call) if "val" in before.meta else _call_node(before, call, evaluate(call, at=before))


def evaluate(call: Spelling, at: Node, value_of: Callable[[Node], Any] = value) -> Any:
    """The fake result of a call, were it made at the place of a node."""
    with modes_at(at):
        return call.run(value_of)


@contextlib.contextmanager
def modes_at(place: Node) -> Iterator[None]:
    """Compute on fake tensors, under the autocast and the grad mode that hold at a node."""
    autocasts: tuple[Node, ...] = ()
    has_grad = torch.is_grad_enabled()
    for node in place.graph.nodes:
        if node is place:
            break
        autocasts, has_grad = fake_tensors.autocasts_after(node, autocasts), graph_edits.grad_mode_after(node, has_grad)
    tensor = next(each for each in map(value, place.graph.nodes) if isinstance(each, Tensor))
    with fake_tensors.mode_of([tensor]), torch.set_grad_enabled(has_grad), contextlib.ExitStack() as stack:
        for region in autocasts:
            stack.enter_context(torch.autocast(*region.args))  # type: ignore[arg-type]
        yield


def is_alike(new: Any, old: Any) -> bool:
    """Whether two values hold tensors of the same shapes, dtypes and devices."""
    news, olds = tensors_in(new), tensors_in(old)
    return len(news) == len(olds) and all(
        a is b or (a.dtype == b.dtype and a.device == b.device and is_same_shape(a.shape, b.shape))
        for a, b in zip(news, olds, strict=True)
    )


def has_same_strides(new: Any, old: Any) -> bool:
    return [*map(strides_of, tensors_in(new))] == [*map(strides_of, tensors_in(old))]


def described(fake: Any) -> str:
    tensors = (f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)} on {t.device.type}" for t in tensors_in(fake))
    return " and ".join(tensors) or "no tensor"


def inherit(new: Node, old: Node) -> None:
    new.meta.update({key: old.meta[key] for key in _INHERITED if key in old.meta})


def _inline(node: Node, call: Spelling, result: Tensor) -> Node:
    """In a graph of ATen ops, which has no writes to take care of."""
    if not has_same_strides(result, value(node)):
        call = call._replace(target=_with_copies(call.target, [], memory_order(value(node))))
    return _traced(node, call)


def _traced(place: Node, call: Spelling) -> Node:
    inputs = list(dict.fromkeys(call.nodes))

    def run(*values: Any) -> Any:
        return call.run(dict(zip(inputs, values, strict=True)).__getitem__)

    with modes_at(place):
        traced = graph_edits.traced(run, [value(each) for each in inputs])
    if any(each.op == "get_attr" or graph_edits.writes(each) for each in traced.nodes):
        raise ToolkitError("after the pre-grad stage, a replacement can neither write in place nor hold a tensor")
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    result: Any = place.graph.graph_copy(traced, copies)
    for each in set(copies.values()) - set(inputs):
        inherit(each, place)
    return result


def _insert_call(node: Node, call: Spelling, result: Tensor) -> Node:
    """In Dynamo's graph, where later nodes may write to a tensor, or rely on its strides."""
    effects, old = effects_of(node.graph), value(node)
    is_written = effects.is_written_after(node, node)
    if effects.of(node).written or (is_written and storages([node]) & storages(node.all_input_nodes)):
        raise ToolkitError(f"{node.name} writes in place, or is a view that is written later. Use a later stage")
    # A backward pass must not find that what it saved has changed.
    tensors = [each for each in call.nodes if isinstance(value(each), Tensor)]
    copies = [old.requires_grad and effects.is_written_after(each, node) for each in tensors]
    values = None if is_written else _values_with(node, result, tensors)
    if values is None or any(copies):
        call = call._replace(target=_with_copies(call.target, copies, memory_order(old) if values is None else None))
    values = values or {node: old}
    new = _call_node(node, call, values.pop(node))
    for each, fake in values.items():
        each.meta["example_value"] = fake
    node.meta["example_value"] = value(new)
    for each in (node, *values):
        for user in each.users:
            effects.note_uses(user)
    return new


def _call_node(place: Node, call: Spelling, result: Any) -> Node:
    effects = effects_of(place.graph)
    if isinstance(getattr(call.target, "__self__", None), type):  # FX cannot name `apply` of an autograd.Function
        call = call._replace(target=_with_copies(call.target, [], None))
    new = place.graph.call_function(call.target, call.args, call.kwargs)
    inherit(new, place)
    new.meta.update({"example_value": result, READS_ONLY: call.target})
    effects.add(new, Effect(is_random=True))
    return new


def _with_copies(function: Callable[..., Tensor], copies: list[bool], order: list[int] | None) -> Callable[..., Tensor]:
    """The function on copies of some of its tensors, with its result copied into an order in memory."""

    @functools.wraps(function, ("__name__",), ())
    def copying(*args: Any, **kwargs: Any) -> Tensor:
        wanted = iter(copies)
        args, kwargs = map_aggregate(
            (args, kwargs), lambda each: each.clone() if isinstance(each, Tensor) and next(wanted, False) else each
        )
        result = function(*args, **kwargs)
        return result if order is None else copy_in_order(result, order)

    return copying


def _values_with(node: Node, result: Tensor, operands: list[Node]) -> dict[Node, Any] | None:
    """The fake values that change if `node` gives `result`. None if the model could tell the difference."""
    if has_same_strides(result, value(node)) and not storages([result]) & storages(operands):
        return {node: value(node)}
    effects, values, waiting = effects_of(node.graph), {node: result}, sorted(node.users)
    while waiting:
        if (user := heapq.heappop(waiting)) in values:
            continue
        effect = effects.of(user)
        if user.op == "output" or not effect.known or effect.written or spellings.op_of(user) in _READS_STRIDES:
            return None
        try:
            new = evaluate(Spelling.of(user), user, lambda each: values.get(each, value(each)))
        except (RuntimeError, ValueError):  # as from a `view` that these strides do not allow
            return None
        inputs = [values.get(each, value(each)) for each in user.all_input_nodes]
        is_alias = storages([new]) & storages(inputs) or storages([user]) & storages(user.all_input_nodes)
        if is_alias or not has_same_strides(new, value(user)):
            if effects.is_written_after(user, user) or not is_alike(new, value(user)):
                return None
            values[user] = new
            for following in user.users:
                heapq.heappush(waiting, following)
    return values
