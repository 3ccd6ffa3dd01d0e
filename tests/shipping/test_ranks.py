"""Two ranks on gloo: they train under an installed tuning as one process does, and they tune as one."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import _disable_current_modes

import toolkit as tk
from tests.autotune.emulated import EmulatedGpu, with_emulated_gpu
from tests.shipping.support import Planned, transpose_first
from tests.two_ranks import join, on_two_ranks
from toolkit import clock, ranks

torch.manual_seed(0)
BATCHES = torch.randn(2, 4, 4)


class Layer(nn.Module):
    """Matmuls alone, which need no C++ compiler. `is_changed` does by hand what the installed pass does."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_changed = nn.Parameter(torch.randn(4, 4) / 2), False

    def forward(self, x):
        return torch.mm(self.weight.t() if self.is_changed else self.weight, x)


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


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.linspace(1, 2, 2048))

    def forward(self, x):
        return (x * self.scale).sin()


def test_ranks_whose_times_differ_run_each_collective_together_and_end_with_one_tuning(tmp_path):
    def work(rank):
        gpu, model, counts = EmulatedGpu("bias_gelu"), Wave(), []
        gpu.times = {key: 1e4 / time_us for key, time_us in gpu.times.items()} if rank else gpu.times
        # The real clock decides how often to run the step, and the second rank's goes faster.
        gpu.time_functions = lambda calls, before: gpu.time_launches(calls, clock.rounds_within(9, 9**rank, 7), before)

        @torch.compiler.disable
        def count_ranks():
            with _disable_current_modes():  # a fake GPU refuses collectives
                dist.all_reduce(total := torch.ones(1))
            counts.append(total.item())

        def step(x):
            count_ranks()
            return model(x)

        def tuned(tune):
            join(tmp_path, rank)
            x, space = torch.full((2048,), 1.0 + rank), {"XBLOCK": [256, 1024], "num_warps": [2]}
            tuning = tune(step, x, backward=True, space=space, variants=False, passes=False)
            torch.testing.assert_close(tuning.compiled(x), model(x))
            return tuning.record, [pin.config for pin in tuning.compiled.pinned().pinned], counts

        return with_emulated_gpu(gpu, tuned)

    first, second = on_two_ranks(work)
    assert first == second and set(first[2]) == {2}
    assert first[1] == [kernel.winner.config for kernel in first[0].kernels]


def test_a_rank_that_is_alone_or_on_another_path_gets_an_error_and_no_wrong_answer(tmp_path):
    def work(rank):
        join(tmp_path, rank)
        if rank == 0:
            patience_s, ranks.ARRIVAL_S = ranks.ARRIVAL_S, 0.1
            with pytest.raises(tk.ToolkitError, match="Rank 1 did not join"), ranks.together():
                pass
            ranks.ARRIVAL_S = patience_s
        dist.barrier()
        with pytest.raises(tk.ToolkitError, match="different paths"), ranks.together():
            ranks.agreed(1) if rank else (lambda: ranks.agreed(2))()
        with pytest.raises(ZeroDivisionError if rank else tk.ToolkitError), ranks.together():
            ranks.agreed(1 / (1 - rank))
        with ranks.together():
            return ranks.agreed(rank + 5), ranks.largest(rank)

    assert on_two_ranks(work) == [(5, 1)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["ranks", "generate", "export"])
def test_on_a_gpu_a_tuning_keeps_a_jobs_results(case):
    """Each case raises if its results differ from those with no tuning."""
    pytest.importorskip("transformers")
    from toolkit.benchmarks import shipping

    figures = shipping.CASES[case]()
    assert all(value > 0 for name, value in figures.items() if name.endswith(("covered_percent", "matches", "_us")))
