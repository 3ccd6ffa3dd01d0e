"""Measured profiles, against torch.profiler and the allocator on a plain torch.compile."""

import copy

import pytest
import torch

import toolkit as tk
from tests.profiler import models
from toolkit.profiler import OutOfGpuMemory

pytestmark = pytest.mark.gpu


def stack():
    with torch.device("cuda"):
        return models.Stack(1024).bfloat16(), torch.randn(16384, 1024, dtype=torch.bfloat16)


def test_a_profile_has_the_kernels_and_the_peak_of_a_plain_step(tmp_path):
    model, x = stack()
    compiled = torch.compile(model)
    compiled(x).backward()
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        compiled(x).backward()
        torch.cuda.synchronize()
    launches, peak = (
        sum(e.count for e in profiler.key_averages() if e.device_time_total),
        torch.cuda.max_memory_allocated(),
    )
    model.zero_grad()
    p = tk.profile(model, x, backward=True)
    assert p.measured and p.table().launches.sum() == launches
    assert 1e9 * p.peak_gb + p.record.other_bytes == pytest.approx(peak, rel=0.02)
    assert tk.profile(model, x, backward=True, target="h100").peak_gb == pytest.approx(p.peak_gb, rel=0.05)
    assert "Recorded on" in repr(tk.load(p.save(tmp_path / "p.json")))


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_each_kernel_goes_to_its_own_call(mode):
    model, x = stack()
    p = tk.profile(torch.compile(model, mode=mode), x, backward=True)
    assert p.record.cuda_graphs == bool(mode)
    assert all([span.name for span in call.spans] == [call.name] for call in p.calls if call.kernel is not None)
    assert all(call.spans and call.site.module and call.site.place for call in p.calls if call.graph)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("compile", [False, True])
def test_a_whole_step_finds_its_sync_and_changes_nothing(compile):
    step, x, model, optimizer = models.training_step("cuda")
    before, generator = copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    p = tk.profile(step, x, compile=compile)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert not optimizer.state and torch.equal(generator, torch.cuda.get_rng_state())
    assert [f.place.text for f in p.findings if f.code == "sync"] == ["return loss.item()"]
    assert "optimizer" in set(p.table("phase").name) and "optimizer state" in set(p.memory().role)


def test_a_step_that_runs_out_of_memory_is_estimated():
    x = torch.ones(1 << 20, device="cuda")
    with pytest.raises(OutOfGpuMemory, match="ran out of memory") as caught:
        tk.profile(lambda x: x[:, None] * x, x)
    assert caught.value.profile.peak_gb == pytest.approx(4 * 2**40 / 1e9, rel=0.01) and x.sum() == 1 << 20
