"""What a graph pass needs of torch's private parts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import pattern_matcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node


def traced(function: Callable[..., Any], fakes: Sequence[Any]) -> Graph:
    """The function in the ATen ops that Inductor lowers."""
    return pattern_matcher.fwd_only(function, fakes).graph


def sort_nodes(graph: Graph) -> None:
    """Put each node after its inputs, as Inductor does after a slot's passes. Its pattern matcher relies on that."""
    pattern_matcher.stable_topological_sort(graph)


def is_lowering(node: Node) -> bool:
    """Whether a node calls a function on Inductor's IR, which cannot run on tensors."""
    return hasattr(node.target, "_inductor_lowering_function")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a fake value stands for an ordinary dense tensor: no subclass, and nothing inside vmap or grad."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def writes(node: Node) -> bool:
    """Whether a node calls an ATen op that writes to an argument."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def as_fake(held: Any) -> Any:
    """In a fake mode: the fake value of a module's tensor. Anything else stands for itself."""
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return mode.from_tensor(held, static_shapes=True) if isinstance(held, torch.Tensor) else held


def grad_mode_after(node: Node, before: bool) -> bool:
    return bool(node.args[0]) if node.target is torch._C._set_grad_enabled else before


def copy_attributes(source: Node, to: Node) -> None:
    """Dynamo keeps on an input's node where it came from."""
    vars(to).update({key: value for key, value in vars(source).items() if key.startswith("_dynamo")})
