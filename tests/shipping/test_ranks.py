"""Two ranks on gloo: they train under an installed tuning as one process does, and they tune as one."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.shipping.support import Planned, transpose_first
from toolkit._seam.inductor import setup
from toolkit.processes import isolated_map

torch.manual_seed(0)
BATCHES = torch.randn(2, 4, 4)


class Layer(nn.Module):
    """Matmuls alone, which need no C++ compiler. `is_changed` does by hand what the installed pass does."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_changed = nn.Parameter(torch.randn(4, 4) / 2), False

    def forward(self, x):
        return torch.mm(self.weight.t() if self.is_changed else self.weight, x)


def join(folder, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)


def on_two_ranks(work):
    setup.warm_up()
    results = isolated_map(work, [0, 1], workers=2, timeout_s=400)
    for result in results:
        if isinstance(result, Exception):
            raise AssertionError(getattr(result, "details", "")) from result
    return results


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        (sum(model(batch).square().mean() for batch in batches) / len(batches)).backward()
        optimizer.step(), optimizer.zero_grad()
    return [getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters()]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def test_ddp_and_fsdp2_train_under_an_installed_tuning_as_one_process_does(tmp_path):
    model = nn.Sequential(Layer(), Layer())

    def work(rank):
        join(tmp_path, rank)
        torch._inductor.config.compile_threads = 1
        wrappers = lambda model: torch.compile(nn.parallel.DistributedDataParallel(model)), sharded
        with Planned(transpose_first).install(strict=True):
            return [train(wrap(copy.deepcopy(model)), BATCHES[rank : rank + 1]) for wrap in wrappers]

    by_hand = copy.deepcopy(model).double()
    for layer in by_hand:
        layer.is_changed = True
    expected = [weight.float() for weight in train(by_hand, BATCHES.double())]
    torch.testing.assert_close(on_two_ranks(work), [[expected] * 2] * 2)
