"""Adding to a graph's key in AOTAutograd's and Inductor's disk caches. Graphs that get nothing keep their keys."""

import functools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheDetails
from torch._inductor import codecache


class KeyedGraph(NamedTuple):
    """A graph whose key is being computed."""

    calls: list[torch.fx.Node]  # those of its subgraphs too
    inputs: Any
    is_from_dynamo: bool  # it is keyed before its backward and its decompositions are traced


@functools.cache
def extend(describe: Callable[[KeyedGraph], list[str] | None]) -> None:
    """From now on `describe` gives what to add to each graph's key, or None if that cache must not serve the graph."""
    original = codecache.FxGraphHashDetails.__init__

    @functools.wraps(original)
    def with_additions(self: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> None:
        original(self, graph, inputs, *args, **kwargs)
        modules = [] if graph is None else [m for m in graph.modules() if isinstance(m, torch.fx.GraphModule)]
        calls = [node for module in modules for node in module.graph.nodes if node.op == "call_function"]
        is_from_dynamo = isinstance(self, AOTAutogradCacheDetails)
        if (additions := describe(KeyedGraph(calls, inputs, is_from_dynamo))) is None:
            if is_from_dynamo:
                raise codecache.BypassFxGraphCache("what a toolkit op or lowering reads is known only once it has run")
            # On a bypass Inductor wraps a lowering's short error in its own, so this graph gets a key that never hits.
            additions = [uuid.uuid4().hex]
        if additions:
            setattr(self, f"toolkit{describe.__name__}", additions)

    codecache.FxGraphHashDetails.__init__ = with_additions
