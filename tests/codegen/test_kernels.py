"""One kernel: its stages and their links, its signature, and what it moves."""

import pytest
import sympy
import torch

import toolkit as tk
from tests.codegen.support import line_with, meta, on_h100
from toolkit.kernels import binaries


def gated(x, w):
    scaled = x * w
    total = scaled.sum(-1, keepdim=True)
    return torch.exp(scaled) / total


@pytest.fixture(scope="module")
def kernel():
    return on_h100(gated, meta(512, 1024), meta(1024)).kernels[0]


@pytest.mark.contract
def test_triton_lines_lead_to_their_node_and_python_line(kernel):
    rows = kernel.listing().table().set_index("line")
    for text, op, python in [
        ("tl.load(in_ptr0", "aten.mul.Tensor", "scaled = x * w"),
        ("tl.sum(", "aten.sum.dim_IntList", "total = scaled.sum(-1, keepdim=True)"),
        (".exp(", "aten.exp.default", "return torch.exp(scaled) / total"),
        ("tl.store(", "aten.div.Tensor", "return torch.exp(scaled) / total"),
    ]:
        row = rows.loc[line_with(kernel, text)]
        assert row.op == op and row.python.startswith("test_kernels.py, line") and row.python.endswith(python)


@pytest.mark.contract
@pytest.mark.parametrize(
    ("stage", "load", "reduce"),
    [
        ("ttir", "tt.load", "tt.reduce.return"),
        ("ttgir", "tt.load", "tt.reduce.return"),
        ("llir", "ld.global", "call i32 @llvm.nvvm.shfl"),
        ("ptx", "ld.global", "shfl.sync"),
        ("sass", "LDG", "SHFL"),
    ],
)
def test_every_stage_leads_back_to_the_triton_line(kernel, stage, load, reduce):
    rows = kernel.listing(stage).table()
    loads = {line_with(kernel, "tl.load(in_ptr0"), line_with(kernel, "tl.load(in_ptr1")}
    assert set(rows[rows.text.str.contains(load, regex=False)].source_line) == loads
    assert set(rows[rows.text.str.contains(reduce, regex=False)].op) == {"aten.sum.dim_IntList"}
    assert "<span" in kernel.stage(stage)._repr_html_() and "site-packages" not in kernel.stage(stage)


@pytest.mark.contract
def test_hints_configs_grid_and_resources(kernel):
    assert (kernel.kind, kernel.size_hints) == ("persistent_reduction", {"x": 512, "r0_": 1024})
    assert "ReductionHint.INNER" in kernel.autotune_hints and kernel.config == kernel.configs[0]
    assert kernel.grid == (512 // kernel.config["XBLOCK"], 1, 1) and kernel.source in kernel.module
    assert kernel.eviction_policies["in_ptr1"] == ("evict_last",) and kernel.atomic_adds == 0
    assert 8 < kernel.registers < 255 and kernel.spills == 0 and 0 < kernel.occupancy.fraction <= 1
    x, r = sympy.symbols("x0 r0_1", integer=True)
    assert list(kernel.indexing.offset) == [1024 * x + r, r, 1024 * x + r]


def test_another_config(kernel):
    wide = kernel.compile(XBLOCK=8, num_warps=2)
    assert wide.grid == (64, 1, 1) and wide.registers > kernel.registers and ".reqntid 64" in wide.ptx
    assert kernel.compile(XBLOCK=8, num_warps=2, maxnreg=32).spills > 0
    for bad, message in [({"XBLOCK": 3}, "power of two"), ({"YBLOCK": 4}, "no setting 'YBLOCK'")]:
        with pytest.raises(tk.ToolkitError, match=message):
            kernel.compile(bad)


@pytest.mark.contract
def test_signature_with_fp8_scalars_sizes_and_reasons():
    def mix(x, scale, view, total):
        total.add_(view)
        return (x.float() * scale).to(torch.float8_e5m2)

    c = on_h100(mix, meta(4096, dtype=torch.float8_e4m3fn), torch.tensor(2.0), meta(1001)[1:], meta(1000))
    rows = {row.value: row for k in c.kernels for row in k.signature.itertuples()}
    assert (rows["x"].type, rows["x"].divisible_by_16, rows["x"].mutated) == ("*fp8e4nv", True, False)
    assert "*fp8e5" in {row.type for row in rows.values()}
    assert (rows["scale"].type, rows["scale"].role) == ("fp32", "scalar")
    assert not rows["view"].divisible_by_16 and "offset 1, and 4 bytes" in rows["view"].why_not
    assert rows["total"].mutated and rows["4096"].divisible_by_16 and rows["4096"].type == "i32"
    assert rows["1000"].why_not == "1000 is not a multiple of 16"


@pytest.mark.contract
def test_signature_with_a_workspace_a_size_of_one_and_symbolic_sizes():
    rows = on_h100(lambda x: x.cumsum(0), meta(1 << 22), dynamic=True).kernels[-1].signature.set_index("name")
    assert rows.role["ws_ptr"] == "workspace" and rows.equal_to_1["xnumel"] and not rows.equal_to_1["r0_numel"]
    assert rows.why_not["r0_numel"].startswith("s") and "(now 4194304) is not known" in rows.why_not["r0_numel"]
    assert rows.type["R0_BLOCK"] == "constexpr"


@pytest.mark.parametrize(
    ("fn", "shapes", "elements"),
    [
        (lambda x: x.mul_(2), [(4096,)], 2 * 4096),
        (lambda x, b: x + b, [(64, 256), (256,)], 2 * 64 * 256 + 256),
        (lambda x: x[:, :128] * 2, [(64, 1024)], 2 * 64 * 128),
        (lambda t, i: t[i], [(100_000, 64), (32,)], 2 * 32 * 64 + 32),
        (lambda x, i: x.gather(1, i[:, None].long())[:, 0] + x.amax(1), [(512, 2048), (512,)], 512 * 2048 + 2 * 512),
    ],
    ids=["in place", "broadcast", "slice", "gather", "gather beside a reduction"],
)
def test_bytes_moved(fn, shapes, elements):
    kinds = [torch.float32, torch.int32 if "i" in fn.__code__.co_varnames else torch.float32]
    (k,) = on_h100(fn, *(meta(*shape, dtype=kind) for shape, kind in zip(shapes, kinds, strict=False))).kernels
    assert k.bytes_moved == 4 * elements


def test_a_stack_that_holds_no_spill_is_no_spill():
    k = on_h100(lambda x: x.double().sin(), meta(4096)).kernels[0]
    assert k.binary.stack_bytes > 0 and k.spills == 0


@pytest.mark.parametrize(
    ("line", "kind", "width"),
    [
        ("@%p1 ld.global.L1::evict_last.L2::cache_hint.v4.b32 { %r1 }, [ %rd1 + 0 ], %rd2;", "load", 16),
        ("ld.global.nc.b16 %rs1, [%rd1];", "load", 2),
        ("st.global.v2.b64 [ %rd1 + 0 ], { %rd2, %rd3 };", "store", 16),
        ("@%p2 atom.global.gpu.relaxed.add.noftz.bf16x2 %r1, [ %rd1 ], %r2;", "atomic", 4),
        ("cp.async.cg.shared.global [ %r1 + 0 ], [ %rd1 + 0 ], 0x10, %r2;", "load", 16),
        ("\tglobal_load_dwordx4 v[0:3], v[4:5], off", "load", 16),
        ("\tbuffer_store_short v0, v1, s[0:3], 0 offen", "store", 2),
    ],
)
def test_widths_of_memory_instructions(line, kind, width):
    found = binaries.memory_instructions(f"ld.shared.b32 %r1, [%r2]; // ld.global.b8\n{line}")
    assert list(found) == [binaries.MemoryInstruction(kind, width, 1)]


@pytest.mark.contract
def test_cpp_with_vectorisation_and_bounds_checks():
    def lookup(table, rows, text):
        return table[rows] * 2, text.sum(0)

    c = tk.inspect(lookup, torch.ones(50, 64), torch.arange(8), torch.ones(3, 3, dtype=torch.int16))
    k = c.kernels[0]
    assert (k.kind, c.target, k.vectorised) == ("cpp", None, True) and 'extern "C"' in k.source
    assert k.bounds_checks and all("TORCH_CHECK" in line for line in k.bounds_checks)
    assert k.signature.set_index("value").type["rows"] == "const int64_t*" and "CPU" in repr(c)
    with pytest.raises(tk.ToolkitError, match="is C\\+\\+"):
        k.ptx  # noqa: B018


def test_cpp_that_is_not_vectorised():
    k = tk.inspect(lambda x: x + 1, meta(64), target="cpu", options={"cpp.simdlen": 1}).kernels[0]
    assert (k.vectorised, k.bounds_checks, k.bytes_moved) == (False, (), 512)
