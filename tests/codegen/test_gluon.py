"""A Gluon kernel is inspected where it is launched directly, and refused by name in a graph."""

import runpy

import pytest
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

import toolkit as tk
from tests.codegen.support import line_with, meta, on_h100

SHARED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
async_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global  # renamed in 3.9


@gluon.jit
def through_shared_memory(values):
    buffer = gl.allocate_shared_memory(values.dtype, values.shape, SHARED, values)
    return buffer.load(values.type.layout)


@gluon.jit
def double_rows(source, result, pitch, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    at = gl.program_id(0) * pitch + gl.arange(0, BLOCK, layout=LAYOUT)
    gl.store(result + at, through_shared_memory(gl.load(source + at)) * 2)


@gluon.jit
def double(source, result, BLOCK: gl.constexpr):
    at = gl.arange(0, BLOCK, layout=gl.BlockedLayout([4], [32], [4], [0]))
    gl.store(result + at, gl.load(source + at) * 2)


@gluon.jit
def store_tile(result):
    tile = gl.allocate_shared_memory(result.dtype, result.block_type.shape, result.layout)
    async_store(result, [0, 0], tile)
    hopper.tma.store_wait(0)


def doubled(x):
    y = torch.empty_like(x)
    double[(1,)](x, y, BLOCK=512)
    return y


def inspect_rows(rows, per_thread):
    x, layout = meta(rows, 2**15), gl.BlockedLayout([per_thread], [32], [4], [0])
    return on_h100(double_rows, x, torch.empty_like(x), 2**15, BLOCK=512, LAYOUT=layout, grid=(rows,)).kernels[0]


@pytest.mark.contract
def test_its_own_layouts_decide_the_code(tmp_path):
    wide, narrow = inspect_rows(800, 4), inspect_rows(80_000, 1)
    assert "ld.global.v4" in wide.ptx and "ld.global.v4" not in narrow.ptx and wide.shared_bytes == 512 * 4
    assert "local_alloc" in repr(wide.listing("ttgir", line_with(wide, "allocate_shared_memory")))
    assert wide.findings == () and narrow.findings[0].code == "int32-overflow"
    wide.script(tmp_path / "kernel.py")
    assert runpy.run_path(str(tmp_path / "kernel.py"))["double_rows"].is_gluon()


def test_with_a_tma_descriptor():
    layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float32)
    (k,) = on_h100(store_tile, TensorDescriptor.from_tensor(torch.ones(64, 64), [64, 64], layout), grid=(1,)).kernels
    assert "cp.async.bulk.tensor" in k.ptx


def test_autotuned_and_outside_the_graph_of_a_model():
    tuned = triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 1024})], [])(double)
    (k,) = on_h100(tuned, meta(1024), meta(1024), grid=(1,)).kernels
    assert k.compile(k.configs[1]).ptx.count("ld.global.v4") == 2
    outside = torch.compiler.disable(doubled)
    assert on_h100(lambda x: outside(x.sin()), meta(512)).kernel("double").registers > 0


@pytest.mark.contract
@pytest.mark.parametrize("tool", [on_h100, tk.emulate])
def test_in_a_graph_it_is_refused_by_name(tool):
    with pytest.raises(tk.ToolkitError, match="double is a Gluon kernel"):
        tool(doubled, torch.ones(512))


@pytest.mark.parametrize("tool", [tk.emulate, tk.tune])
def test_it_is_neither_emulated_nor_tuned(tool):
    with pytest.raises(tk.ToolkitError, match="double is a Gluon kernel"):
        tool(double, torch.ones(512), torch.ones(512), BLOCK=512, grid=(1,), target="h100")
