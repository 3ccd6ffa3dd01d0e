"""Adding to a graph's key in AOTAutograd's and Inductor's disk caches. Graphs that get nothing keep their keys."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor import codecache


class Keyed(NamedTuple):
    """A graph whose key is being computed."""

    calls: list[torch.fx.Node]  # those of its subgraphs too
    inputs: Any
    is_dynamos: bool  # it is keyed before its backward and its decompositions are traced


# Each gives what to add to the key, or None if the graph must not be served from that cache.
_describers: list[Callable[[Keyed], list[str] | None]] = []


def extend(describe: Callable[[Keyed], list[str] | None]) -> None:
    """Ask `describe` about every graph from now on."""
    _hook()
    if describe not in _describers:
        _describers.append(describe)


@functools.cache
def _hook() -> None:
    original = codecache.FxGraphHashDetails.__init__

    @functools.wraps(original)
    def with_additions(self: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        original(self, graph, inputs, *args, **kwargs)
        modules = [] if graph is None else [m for m in graph.modules() if isinstance(m, torch.fx.GraphModule)]
        calls = [node for module in modules for node in module.graph.nodes if node.op == "call_function"]
        keyed = Keyed(calls, inputs, isinstance(self, AOTAutogradCacheDetails))
        additions = [describe(keyed) for describe in _describers]
        if None in additions:
            if keyed.is_dynamos:
                raise codecache.BypassFxGraphCache("what a toolkit op or lowering reads is known only once it has run")
            # On a bypass Inductor wraps a lowering's short error in its own, so this graph gets a key that never hits.
            additions = [[uuid.uuid4().hex]]
        if any(additions):
            self.toolkit_ops = sorted(filter(None, additions))

    codecache.FxGraphHashDetails.__init__ = with_additions
