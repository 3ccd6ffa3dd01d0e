"""The data of a node that depends on no input of its graph."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from toolkit._seam.inductor.lowering import dispatch
from toolkit._seam.tensors import tensors_in
from toolkit.lowering.effects import storages
from toolkit.lowering.spellings import Spelling
from toolkit.passes.reading import effects_of, value

MAX_BYTES = 1 << 30


def constant(node: Node, at: Node) -> Tensor | None:
    """In a pre-grad graph: the data that `node` holds when `at` reads it, on the CPU, if it is the same in every call.

    None if it depends on an input, a parameter, a buffer, a dynamic size or a random number, or if it takes a tensor
    of more than 1 GiB to compute.

    >>> mask = passes.constant(call.attn_mask, at=node)
    """
    if not (steps := steps_to(node, at)):
        return None
    for step in steps:
        sizes = [tensor.numel() * tensor.itemsize for tensor in tensors_in(value(step))]
        if not set(step.all_input_nodes) <= set(steps) or not all(isinstance(n, int) and n <= MAX_BYTES for n in sizes):
            return None
    return _computed(node, steps)


def steps_to(node: Node, at: Node) -> tuple[Node, ...] | None:
    """The calls that make a node's data from sizes alone, with those that write to it in place, in order."""
    effects, steps, waiting = effects_of(node.graph), set(), [node]
    while waiting:
        if (step := waiting.pop()) in steps or isinstance(value(step), torch.SymInt):
            continue
        if not step.op.startswith("call_") or not effects.of(step).known or effects.of(step).is_random:
            return None
        if any(tensor.requires_grad for tensor in tensors_in(value(step))):
            return None
        steps.add(step)
        waiting += step.all_input_nodes
        for user in effects.users([step]):
            effect = effects.of(user)
            if user < at and (not effect.known or storages(effect.written) & storages([step])):
                waiting.append(user)
    return tuple(sorted(steps))


def _on_cpu(argument: Any) -> Any:
    is_device = isinstance(argument, torch.device) or (isinstance(argument, str) and argument.startswith("cuda"))
    return torch.device("cpu") if is_device else argument


@functools.lru_cache(maxsize=4)  # every layer asks for the same few masks
def _computed(node: Node, steps: tuple[Node, ...]) -> Tensor | None:
    values: dict[Node, Any] = {}
    with dispatch.outside_any_trace():
        for step in steps:
            args, kwargs = map_aggregate((step.args, step.kwargs), _on_cpu)
            try:
                values[step] = Spelling(step.target, args, kwargs).run(values.__getitem__)
            except (RuntimeError, AssertionError):  # such as an op that only a GPU has
                return None
            if [t.dtype for t in tensors_in(values[step])] != [t.dtype for t in tensors_in(value(step))]:
                return None  # autocast had a say
    return values[node]


def forget_constants() -> None:
    _computed.cache_clear()
