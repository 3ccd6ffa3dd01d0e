"""Trying changes to a graph: looking at each graph of a compilation, and compiling small functions side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import async_compile, compile_fx
from torch.fx import Graph, GraphModule, Node

from toolkit._seam.inductor.backend import NamedPass, change_options, keep_viewed_layouts, with_passes
from toolkit._seam.inductor.graph_edits import copy_attributes
from toolkit.patching import Patches

_UNCACHED = {"fx_graph_cache": False, "fx_graph_remote_cache": False}


def add_passes(patches: Patches, passes: Sequence[NamedPass], on_inputs: Callable[[str, Any], None]) -> None:
    """Every graph runs these passes too, and misses the caches. `on_inputs` gets each input under each of its names."""

    def with_more(own: dict[str, Any], module: Any, inputs: Sequence[Any]) -> dict[str, Any]:
        for n, (node, given) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)):
            for name in (node.name, f"primals_{n + 1}", f"arg{n}_1"):
                on_inputs(name, given)
        is_behind_the_cache = any(each.stage == "post_grad" for each in passes)
        return with_passes(own, passes, str) | (_UNCACHED if is_behind_the_cache else {})

    change_options(patches, with_more)


def copy_of(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """A copy in a module of its own, and the copy of each node."""
    copy, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
        copy_attributes(node, copies[node])
    return GraphModule(graph.owning_module or torch.nn.Module(), copy).graph, copies


@contextmanager
def side_by_side() -> Iterator[None]:
    """Inductor's workers build the kernels of all graphs of this block at once. None may run until the block ends."""
    waits = []
    with Patches() as patches:

        @patches.around(async_compile.AsyncCompile, "wait")
        def later(original: Any, compiler: Any, scope: dict[str, Any]) -> None:
            waits.append(lambda: original(compiler, scope))

        yield
    for wait in waits:
        try:
            wait()
        except Exception:
            continue  # its function fails when it is called


def compile_function(
    function: Callable[..., Sequence[torch.Tensor]],
    results: int,
    inputs: Sequence[torch.Tensor],
    options: Mapping[str, Any],
) -> Callable[..., Sequence[torch.Tensor]]:
    """Forward and backward, traced by AOTAutograd alone, as a call that a pass has put in Dynamo's graph would be."""

    def subgraph(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return function(*tensors)

    graph = Graph()
    call = torch.fx.Proxy(graph.call_function(subgraph, (*(graph.placeholder(f"x{n}") for n in range(len(inputs))),)))
    graph.output([call[n].node for n in range(results)])  # type: ignore[index]
    options = {**options, **_UNCACHED, "triton.cudagraphs": False}
    settings = {"force_non_lazy_backward_lowering": True, "guess_tangent_strides_as_outputs": True}
    settings["enable_autograd_cache"] = False
    with torch._functorch.config.patch({**settings, "enable_remote_autograd_cache": False}), Patches() as patches:
        keep_viewed_layouts(patches)
        module = GraphModule(torch.nn.Module(), graph)
        return compile_fx.compile_fx(module, list(inputs), config_patches=options, ignore_shape_env=True)  # type: ignore[return-value]
