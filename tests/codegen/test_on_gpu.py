"""With a real GPU: inspecting on it, inspecting for another after CUDA was used, and against its driver."""

import ctypes
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.codegen import handwritten
from tests.support import on_target
from toolkit._seam.inductor import autotuners
from toolkit._seam.triton.binaries import output_of
from toolkit.kernels import binaries

pytestmark = pytest.mark.gpu


def normalise(x, w):
    return F.layer_norm(x, w.shape, w).relu()


def cuda_arguments():
    return [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((256, 1024), (1024,))]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_another_gpu_after_a_cuda_backward(device):
    x, w = cuda_arguments()
    compiled = torch.compile(normalise)
    compiled(x, w).sum().backward()
    gradient = x.grad.clone()
    c = tk.inspect(normalise, x.to(device), w.to(device), target="a100", backward=True)
    assert [graph.direction for graph in c.graphs] == ["forward", "backward"]
    assert all(".target sm_80" in k.ptx and "multi_processor_count=108" in k.module for k in c.kernels)
    assert "LDG" in c.kernels[0].sass
    x.grad = None
    compiled(x, w).sum().backward()
    torch.testing.assert_close(x.grad, gradient)


def test_another_gpu_follows_the_values_on_this_one():
    table = torch.full((100_000,), -1.0, device="cuda")
    torch.ones(1, device="cuda", requires_grad=True).sum().backward()

    def branch(x):
        y = x * table
        return y.cos() if y.sum() < 0 else y.tanh()

    for sign, op in ((1, "cos"), (-1, "tanh")):
        c = tk.inspect(branch, sign * torch.ones(100_000, device="cuda"), target="l4")
        assert op in c.kernels[-1].name


def test_a_child_gets_the_gpus_tensors_with_their_layout():
    x = torch.randn(300, 300, device="cuda")[1:, ::2]
    seen = on_target("a100", lambda: (x.stride(), x.storage_offset(), x * 1), inputs=x)
    assert seen[:2] == (x.stride(), x.storage_offset()) and torch.equal(seen[2], x.cpu()) and x.is_cuda


def test_on_the_gpu_itself():
    x, w = cuda_arguments()
    compiled = torch.compile(normalise)
    compiled(x, w)
    first, second = (tk.inspect(fn, x, w, backward=True) for fn in (normalise, compiled))
    assert first.record.on_card and first.platform.card == torch.cuda.get_device_name() and not first.guesses
    assert [graph.name for graph in first.graphs] == ["forward 0", "backward 0"] and x.grad is None
    absent = tk.inspect(normalise, x, w, backward=True, target=first.target)
    assert [k.source for k in first.kernels] == [k.source for k in second.kernels] == [k.source for k in absent.kernels]
    assert [k.configs for k in first.kernels] == [k.configs for k in absent.kernels]
    assert all(k.registers > 0 and "ld.global" in k.ptx and "LDG" in k.sass for k in first.kernels)
    assert {k.config_basis for k in first.kernels} <= {"only", "timed"}
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(x, w), normalise(x, w))


def test_on_the_gpu_tensors_are_left_as_they_were():
    norm, x = torch.nn.BatchNorm1d(64).cuda(), torch.randn(32, 64, device="cuda")
    before, generator = x.clone(), torch.cuda.get_rng_state()

    def step(x):
        x.mul_(2)
        F.dropout(norm(x)).sum().backward()

    c = tk.inspect(step, x)
    assert [graph.direction for graph in c.graphs] == ["forward", "backward"]
    assert torch.equal(x, before) and not norm.running_mean.any() and norm.weight.grad is None
    assert torch.equal(generator, torch.cuda.get_rng_state())


def test_on_the_gpu_a_matmul_is_timed():
    a = torch.randn(32, 32, device="cuda", dtype=torch.bfloat16)
    (choice,) = tk.inspect(lambda a, b: (a @ b).relu(), a, a + 1, options={"max_autotune_gemm": True}).choices
    assert not choice.guessed and {c.backend for c in choice.candidates} == {"ATen", "Triton"}
    assert 1 < choice.chosen.time_us < 1000


def test_on_the_gpu_hand_written_kernels():
    x = torch.randn(4096, device="cuda", requires_grad=True)
    c = tk.inspect(lambda x: handwritten.Scale.apply(x.sin()), x, backward=True)
    assert [k.function for k in c.kernels if k.kind == "hand_written"] == ["scale", "scale_gradient"]
    y = torch.zeros(4096, device="cuda")
    (alone,) = tk.inspect(handwritten.scale, x.detach(), y, 4096, grid=(4,), BLOCK=1024).kernels
    assert not y.any()
    assert alone.registers == handwritten.scale[(4,)](x.detach(), y, 4096, BLOCK=1024).n_regs


@pytest.mark.parametrize(("block", "warps"), [(1024, 4), (8192, 2), (16384, 8), (32768, 2)])
def test_resources_and_occupancy_agree_with_the_driver(block, warps):
    x = torch.zeros(block, device="cuda")
    c = tk.inspect(handwritten.hoard, x, x.clone(), grid=(1,), BLOCK=block, num_warps=warps)
    k = c.kernels[0]
    compiled = autotuners.compile_config(autotuners.load(k.module, k.function), k.config)
    compiled._init_handles()
    used, blocks = binaries.resources(output_of(compiled)), ctypes.c_int()
    assert (k.registers, used.stack_bytes // 4) == (compiled.n_regs, compiled.n_spills)
    ask = ctypes.CDLL("libcuda.so.1").cuOccupancyMaxActiveBlocksPerMultiprocessor
    for shared in (used.shared_bytes, 40_000):
        assert ask(ctypes.byref(blocks), ctypes.c_void_p(compiled.function), 32 * warps, ctypes.c_size_t(shared)) == 0
        assert c.target.occupancy(k.registers, shared, warps).blocks == blocks.value


def test_an_exported_script_runs(tmp_path):
    c = tk.inspect(normalise, torch.empty(256, 1024), torch.empty(1024), target="h100")
    c.kernels[0].script(tmp_path / "kernel.py")
    run = subprocess.run([sys.executable, tmp_path / "kernel.py"], capture_output=True, text=True)
    assert " us on " in run.stdout, run.stderr[-2000:]
