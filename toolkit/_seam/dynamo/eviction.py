"""Dropping the compiled frames that may hold an op whose lowering changes, so that they compile again."""

import functools
import gc
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch._inductor.output_code import CompiledFxGraph

from toolkit._seam.dynamo import frames

_LOWERED = re.compile(r"torch\.ops\.\w+\.(\w+)")
_HOLDERS = (tuple, list, types.CellType, types.MethodType, types.BuiltinMethodType, functools.partial, staticmethod)


def forget_compiled(overload: Any, may_use: Callable[[list[str], list[str]], bool]) -> None:
    """`may_use(traced, lowered)` judges a compiled function by the names of its ops before and after decomposition."""

    def is_stale(code: types.CodeType) -> bool:
        if any(name is overload for name, _ in frames.uses(code)):
            return True
        for entry in eval_frame._debug_get_cache_entry_list(code):
            if entry.code is None:  # it has been invalidated
                continue
            scope = (entry.guard_manager.global_scope or {}).get("G", {})
            compiled = [scope.get(name) for name in entry.code.co_names if name.startswith("__compiled_fn")]
            if any(may_use(*_op_names(list(_graphs_of(function)))) for function in compiled):
                return True
        return False

    frames.drop(is_stale)


def _op_names(graphs: list[Any]) -> tuple[list[str], list[str]]:
    built = [graph for graph in graphs if isinstance(graph, CompiledFxGraph)]
    nodes = [node for graph in graphs if isinstance(graph, torch.fx.GraphModule) for node in graph.graph.nodes]
    traced = [getattr(node.target, "__name__", str(node.target)) for node in nodes if node.op.startswith("call_")]
    return traced, [op for graph in built for op in _LOWERED.findall(graph.inductor_post_grad_graph_str)]


def _graphs_of(root: Any) -> Iterator[Any]:
    """The compiled graphs that a function closes over, and the graphs of backward passes that are yet to compile."""
    seen: set[int] = set()
    queue = [root]
    for item in queue:
        if id(item) in seen or len(seen) > 20_000:
            continue
        seen.add(id(item))
        if isinstance(item, (CompiledFxGraph, torch.fx.GraphModule)):
            yield item
        elif isinstance(item, types.FunctionType):
            is_generated = "__name__" not in item.__globals__ or item.__code__.co_filename.startswith("<")
            queue += [*(item.__closure__ or ()), item.__defaults__, vars(item), *[item.__globals__] * is_generated]
        elif isinstance(item, type):
            queue += vars(item).values() if item.__name__ == "CompiledFunction" else ()
        elif isinstance(item, dict):
            queue += [value for key, value in item.items() if key != "__builtins__"]
        elif isinstance(item, _HOLDERS) or type(item).__module__.startswith("torch._functorch"):
            queue += gc.get_referents(item)
