"""Pointwise ops on DTensors, on two real ranks, against the same function of whole tensors."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import toolkit as tk
from tests.lowering.harness import randn, refusal
from tests.two_ranks import join, on_two_ranks
from toolkit.compiler.places import hide_the_gpu


def formula(x, bias, scale: float = 2.0):
    return scale * torch.sin(x * bias), x > bias


def spread(whole, mesh, placement):
    if placement.is_partial():
        return DTensor.from_local(whole.detach() * (0.25 + mesh.get_rank() / 2), mesh, [placement]).requires_grad_()
    return distribute_tensor(whole.detach(), mesh, [placement]).requires_grad_()


def compare(op, mesh, shapes, placements):
    wholes = [randn(*shape, dtype=torch.float64, seed=k) for k, shape in enumerate(shapes)]
    args = [spread(whole, mesh, placement) for whole, placement in zip(wholes, placements, strict=True)]
    got, wanted = op(*args, 3.0), formula(*wholes, 3.0)
    got += torch.autograd.grad(got[0].sum(), args)
    wanted += torch.autograd.grad(wanted[0].sum(), wholes)
    torch.testing.assert_close([each.full_tensor() for each in got], list(wanted), msg=f"{shapes} {placements}")
    return got[0].placements


def on_each_rank(rank, folder):
    hide_the_gpu()
    torch._inductor.config.compile_threads = 1  # a fork lacks the threads that an earlier test started
    join(folder, rank)
    mesh, op = init_device_mesh("cpu", (2,)), tk.pointwise(formula)
    for shapes in [((5, 4), (5, 4)), ((5, 4), (4,)), ((3, 1), (1, 4)), ((1, 4), (4,))]:
        choices = [[Replicate(), Partial(), *map(Shard, range(len(shape)))] for shape in shapes]
        for placements in itertools.product(*choices):
            compare(op, mesh, shapes, placements)
    assert compare(op, mesh, ((6, 4), (4,)), (Shard(0), Replicate())) == (Shard(0),)
    compare(torch.compile(op, fullgraph=True), mesh, ((6, 4), (4,)), (Shard(0), Partial()))
    compare(torch.compile(op, fullgraph=True, backend="aot_eager", dynamic=True), mesh, ((8, 6), (6,)), [Shard(0)] * 2)

    whole = randn(4, 6)
    x = spread(whole, mesh, Shard(0))
    transposed = x.detach().T
    with torch.inference_mode():
        torch.testing.assert_close(op(x, x)[0].full_tensor(), formula(whole, whole)[0])
        result = op(transposed, 0.5)[0]
        assert result.stride() == transposed.stride()
        torch.testing.assert_close(result.full_tensor(), formula(whole.T, 0.5)[0])
    own = tk.pointwise(lambda x: x * 2, backward=lambda grad, x: grad * x)
    torch.testing.assert_close(torch.autograd.grad(own(x).sum(), x)[0].full_tensor(), whole)
    flip = tk.define(lambda x: tk.compute(x.shape, lambda i, j: x[-1 - i, j]))
    torch.testing.assert_close(flip(spread(whole, mesh, Replicate())).full_tensor(), whole.flip(0))
    assert "local_map" in refusal(lambda: flip(x))
    assert "plain tensors" in refusal(lambda: op(x, whole))
    dist.destroy_process_group()


@pytest.mark.contract
def test_every_placement_gives_the_values_and_gradients_of_whole_tensors(tmp_path):
    on_two_ranks(lambda rank: on_each_rank(rank, tmp_path))
