"""Ops on DTensors. Each rank runs the op on its own shards, once the arguments are sharded alike."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.fx.experimental.symbolic_shapes import guard_or_false

from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Program, Shape
from toolkit.lowering.tensors import broadcast_shapes


def run(program: Program, is_pointwise: bool, op: Callable[..., Any], args: Sequence[Any]) -> list[DTensor]:
    """`op(*args)`, whose trace for the whole tensors is `program`.

    With `is_pointwise` the arguments broadcast, and an output that lacks a dimension is a gradient summed over it.
    """
    distributed = [arg for arg in args if isinstance(arg, DTensor)]
    mesh = distributed[0].device_mesh
    _check_arguments(program.name, is_pointwise, args, distributed)
    whole = broadcast_shapes([arg.shape for arg in distributed]) if is_pointwise else ()
    largest_first = sorted(distributed, key=lambda arg: -sum(not guard_or_false(size == 1) for size in arg.shape))
    splits = [_split(largest_first, mesh_dim, whole) for mesh_dim in range(mesh.ndim)]

    def local(arg: DTensor) -> torch.Tensor:
        placements = [_placement(split, arg.shape, whole, Replicate()) for split in splits]
        plain: Any = arg.detach() if arg.requires_grad else arg
        return plain.redistribute(mesh, placements).to_local()

    with torch.no_grad():  # autograd has recorded the op as a whole
        results = op(*(local(arg) if isinstance(arg, DTensor) else arg for arg in args))
        like = None if program.layout_of is None else args[program.layout_of]
        return [
            DTensor.from_local(
                result,
                mesh,
                [_placement(split, output.shape, whole, Partial()) for split in splits],
                shape=torch.Size(output.shape),
                stride=_dense_strides(output.shape, like),
            )
            for result, output in zip(results, program.outputs, strict=True)
        ]


def _check_arguments(name: str, is_pointwise: bool, args: Sequence[Any], distributed: Sequence[DTensor]) -> None:
    if any(isinstance(arg, torch.Tensor) and not isinstance(arg, DTensor) and arg.ndim for arg in args):
        raise DefinitionError(f"{name}: it got both DTensors and plain tensors. Distribute the plain ones first.")
    if any(arg.device_mesh != distributed[0].device_mesh for arg in distributed):
        raise DefinitionError(f"{name}: its DTensors are on different device meshes. Put them on one mesh.")
    if not is_pointwise and not all(each.is_replicate() for arg in distributed for each in arg.placements):
        raise DefinitionError(
            f"{name}: it may index any element, so it takes only replicated DTensors. Redistribute them, or run it "
            "on each shard with torch.distributed.tensor.experimental.local_map. A tk.pointwise op takes any placement."
        )


def _split(args: Sequence[DTensor], mesh_dim: int, whole: Shape) -> tuple[int, Any] | None:
    """The dimension, counted from the end, that a mesh dimension shards, and the placement that says so."""
    for arg in args:
        placement: Any = arg.placements[mesh_dim]
        if not (placement.is_replicate() or placement.is_partial()):
            dim = placement.dim % arg.ndim - arg.ndim
            if _spans(arg.shape, dim, whole):
                return dim, placement
    return None


def _spans(shape: Shape, dim: int, whole: Shape) -> bool:
    return -dim <= len(shape) and bool(shape[dim] == whole[dim])


def _placement(split: tuple[int, Any] | None, shape: Shape, whole: Shape, if_broadcast: Placement) -> Placement:
    if split is None:
        return Replicate()
    dim, shard = split
    if not _spans(shape, dim, whole):
        return if_broadcast
    strided = {"split_factor": shard.split_factor} if hasattr(shard, "split_factor") else {}
    return type(shard)(len(shape) + dim, **strided)


def _dense_strides(shape: Shape, like: torch.Tensor | None) -> tuple[int, ...]:
    """The strides of a whole output, with its dimensions in the order of those of `like`."""
    order = list(range(len(shape)))
    if like is not None and 0 not in like.stride():
        order.sort(key=lambda dim: -like.stride()[dim])
    return tuple(math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape)))
