"""What a compiled graph returns in a child that runs no kernels.

After a graph break, values may decide what is compiled next, so the graph's ATen ops run eagerly. With no break,
outputs are only reserved, and filled in should another graph follow after all.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor.watching.names import op_name
from toolkit._seam.tensors import map_tensors, tensors_in
from toolkit.compiler.fake_gpu import mirror
from toolkit.errors import ToolkitError


def snapshot(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that later passes leave alone. Constants are shared."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    held = {node.target: operator.attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
    return fx.GraphModule({k: snapshot(v) if isinstance(v, fx.GraphModule) else v for k, v in held.items()}, graph)


class GraphOutputs:
    """`needed()` says whether the values will be read. `invented` names the ops whose results had to be made up."""

    def __init__(self, host: torch.device, needed: Callable[[], bool]) -> None:
        self.host, self.needed = host, needed
        self.invented: list[str] = []
        self._deferred: tuple[fx.GraphModule, list[Any], list[Any]] | None = None

    def call(self, module: fx.GraphModule, inputs: list[Any]) -> list[Any]:
        if deferred := self._deferred:
            self._deferred = None
            for reserved, value in zip(deferred[2], self._compute(*deferred[:2]), strict=True):
                if isinstance(reserved, Tensor) and 0 not in reserved.stride():
                    reserved.data.copy_(value)
        expected: Any = fx.node.map_arg(module.graph.output_node().args[0], lambda node: node.meta.get("val"))
        unknown = any(free_unbacked_symbols(v) for v in expected if isinstance(v, (Tensor, torch.SymInt)))
        if self.needed() or deferred or (unknown and self.host.type != "meta"):
            return [_laid_out(*pair) for pair in zip(self._compute(module, inputs), expected, strict=True)]
        outputs = [self._reserve(value) for value in expected]
        self._deferred = module, list(inputs), outputs
        return outputs

    def _compute(self, module: fx.GraphModule, inputs: list[Any]) -> list[Any]:
        with torch.no_grad():
            return list(_Eager(module, self).run(*inputs))

    def _reserve(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return _hint(like)
        size, stride = [_hint(n) for n in like.shape], [_hint(n) for n in like.stride()]
        return reserve_like(torch.empty_strided(size, stride, dtype=like.dtype, device="meta"), self.host)


def reserve_like(meta: Tensor, host: torch.device) -> Tensor:
    """A tensor on `host` with the layout of a meta tensor. It takes no memory until it is written."""
    if host.type == "meta":
        return meta
    storage, _ = mirror.reserve(meta.untyped_storage().nbytes())
    return torch.empty(0, dtype=meta.dtype, device="cpu").set_(
        storage, meta.storage_offset(), meta.shape, meta.stride()
    )


class _Eager(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, outputs: GraphOutputs) -> None:
        super().__init__(module)
        self.outputs, self.extra_traceback = outputs, False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        try:
            return target(*args, **kwargs)
        except RuntimeError as error:
            if self.outputs.host.type == "meta":
                raise ToolkitError(
                    f"{op_name(target)} needs values, and the graph break after it needs its result, but meta tensors "
                    "have none. Pass CPU tensors, or remove the break."
                ) from None
            if not isinstance(error, NotImplementedError) or not tensors_in(args):
                raise
        self.outputs.invented.append(op_name(target))  # an op that only a GPU has
        like = target(*map_tensors(lambda t: t.to("meta"), args), **kwargs)
        return map_tensors(self.outputs._reserve, like)


def _hint(value: Any) -> Any:
    """A size that depends on data is taken to be 2."""
    return 2 if value is not None and hint(value) is None else hint(value)


def _laid_out(value: Any, like: Any) -> Any:
    """The CPU may order a result's dimensions otherwise than the GPU, and the next graph is compiled for that."""
    if not isinstance(value, Tensor) or not all(type(n) is int and n for n in (*like.shape, *like.stride())):
        return value
    if value.stride() == like.stride():
        return value
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=value.device).copy_(value)
