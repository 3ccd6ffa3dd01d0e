"""Any GPU with no GPU, the user's process left as it was, and bad input."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.codegen import raw_ops
from tests.codegen.programs import CASES
from tests.codegen.support import meta, on_h100
from toolkit.codegen import TARGETS
from toolkit.compiler.call import Call
from toolkit.compiler.compiling import compile
from toolkit.compiler.places import FakeGpu
from toolkit.compiler.plan import Plan
from toolkit.emulator.observer import Launches
from toolkit.processes import isolated
from toolkit.processes.failures import CompileFailed
from toolkit.records.target import lookup

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("target", "architecture", "sms"),
    [
        ("a100", "sm_80", 108),
        ("L4", "sm_89", 58),
        ("h200", "sm_90a", 132),
        ("b200", "sm_100a", 148),
        ({"arch": 86, "sms": 82}, "sm_86", 82),
        ({"like": "h100", "arch": 87, "sms": 16}, "sm_87", 16),
        ({"arch": 121, "sms": 48}, "sm_121a", 48),
        ({"like": "h100", "sms": 114}, "sm_90a", 114),
    ],
)
def test_each_nvidia_gpu(target, architecture, sms):
    (k,) = tk.inspect(lambda x: x + 1, meta(4096), target=target).kernels
    assert f".target {architecture}\n" in k.ptx and f"multi_processor_count={sms}," in k.module


def products(a, b):
    return (a @ b).relu(), a.float().sum(0)


AMD_CALL = meta(256, 256, dtype=BF16), meta(256, 256, dtype=BF16)
AMD_OPTIONS = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}


def amd_kernels():
    c = tk.inspect(products, *AMD_CALL, target="mi300x", options=AMD_OPTIONS)
    return c, [[k.module, [dict(config) for config in k.configs]] for k in c.kernels]


def test_amd_equals_an_inductor_that_was_imported_for_amd():
    c, kernels = amd_kernels()
    code = "import json, torch; torch.version.hip, torch.version.cuda = '7.0.0', None\n"
    code += "from tests.codegen.test_targets import amd_kernels; print(json.dumps(amd_kernels()[1]))"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr[-2000:]
    assert kernels == json.loads(run.stdout)
    k = c.kernel("_tem_")
    assert "v_mfma" in k.amdgcn and k.sass == k.amdgcn and k.registers > 0
    assert any("tl.dot" in row for row in k.listing("amdgcn").table().query("text.str.contains('v_mfma')").triton)
    with pytest.raises(tk.ToolkitError, match="has no ptx"):
        k.ptx  # noqa: B018


def test_a_kernel_that_does_not_compile_leaves_the_rest_readable():
    c = tk.inspect(raw_ops.tanh_approx, meta(4096), target="mi300x")
    assert "does not compile" in repr(c) and "tanh.approx" in c.kernels[0].source
    with pytest.raises(CompileFailed):
        c.kernels[0].registers  # noqa: B018


@pytest.mark.parametrize(
    ("name", "target", "backend"),
    [
        ("attention_causal", "a100", "flash"),
        ("attention_masked", "a100", "efficient"),
        ("attention_grouped", "h100", "cudnn"),
    ],
)
def test_attention(name, target, backend):
    case = CASES[name]("meta")
    c = tk.inspect(case.fn, *case.args, target=target, backward=True)
    op = f"torch.ops.aten._scaled_dot_product_{backend}_attention"
    assert [call.name for call in c.extern_calls] == [f"{op}.default", f"{op}_backward.default"]


@pytest.mark.parametrize(("target", "dtype"), [("h100", BF16), ("a100", BF16), ("a100", torch.float32)])
def test_the_stand_ins_for_fused_attention_compute_attention(target, dtype):
    generator = torch.Generator().manual_seed(0)
    heads = (4, 2, 2) if dtype == BF16 else (4, 4, 4)
    args = [torch.randn(2, n, 24, 16, generator=generator).to(dtype).requires_grad_() for n in heads]
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=dtype == BF16)
    no_launches = Launches(lambda kernel, args: 1 / 0, lambda launch: 1 / 0)
    run = compile(Call(attend, tuple(args), backward=True), Plan(), FakeGpu(TARGETS[target]), [no_launches])
    exact = [arg.detach().double().requires_grad_() for arg in args]
    expected = attend(*exact)
    tolerance = 3e-2 if dtype == BF16 else 1e-4
    for ours, theirs in zip(
        run.labelled().values(), (expected, *torch.autograd.grad(expected.sum(), exact)), strict=True
    ):
        torch.testing.assert_close(ours.double(), theirs, rtol=tolerance, atol=tolerance)


def test_a_model_far_larger_than_memory_with_autocast_embedding_and_convolution():
    with torch.device("meta"):
        table, convolve = torch.nn.Embedding(1 << 27, 1024), torch.nn.Conv1d(1024, 64, 3)

    def model(ids):
        with torch.autocast("cuda", BF16):
            return convolve(table(ids).mT).relu()

    c = on_h100(model, meta(8, 128, dtype=torch.int64), backward=True)
    assert any("convolution_backward" in call.name for call in c.extern_calls) and "bf16[8, 64, 126]" in c.graphs[0].fx
    assert any(k.atomic_adds for k in c.graphs[1].kernels)


def test_the_same_call_twice_gives_the_same_and_the_process_is_as_it_was():
    def model(x):
        return x.mul_(2).softmax(-1)

    def state():
        caches = [Path(os.environ[f"{name}_CACHE_DIR"]) for name in ("TORCHINDUCTOR", "TRITON")]
        files = {file for cache in caches for file in cache.rglob("*") if file.is_file()}
        return files, dict(os.environ), torch._inductor.config.save_config_portable(), torch.cuda.is_available()

    x = torch.ones(8, 64)
    on_h100(model, x).findings  # noqa: B018  (imports what is imported once)
    before = isolated(lambda: None) or state()
    first, second = on_h100(model, x), on_h100(model, x)
    assert first.completed() == second.completed() and first.kernels and not tk.diff(first, second)
    after = state()
    assert before[1:] == after[1:] and x.eq(1).all()
    if "PYTEST_XDIST_WORKER" not in os.environ:  # other workers write to the same caches
        assert before[0] == after[0]


def test_a_cold_inspection_leaves_a_plain_compile_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, x = lambda x: x @ x, torch.arange(9.0).reshape(3, 3)
    assert tk.inspect(model, x).extern_calls and on_h100(model, x).extern_calls
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
    assert torch.equal(torch.compile(model)(x), x @ x)
    assert tk.inspect(model, x).extern_calls  # and the hit in Dynamo's cache hides nothing


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.inspect(torch.ones(2)), "not a Tensor"),
        (lambda: tk.inspect(abs, meta(2), target="h101"), "did you mean 'h100'"),
        (lambda: tk.inspect(abs, meta(2), target={"arch": 90}), "needs arch and sms"),
        (lambda: tk.inspect(abs, meta(2), target={"arch": 90, "sms": -1}), "sms must be"),
        (lambda: tk.inspect(abs, meta(2), target={"arch": "sm_90", "sms": 4}), "compute capability"),
        (lambda: on_h100(abs, meta(2), options={"max_autotun": True}), "max_autotun"),
        (lambda: on_h100(abs, meta(2), options={"mode": "fast"}), "fast"),
        (lambda: on_h100(abs, meta(2), backward="yes"), "True or False"),
        (lambda: on_h100(lambda x: x + 1, meta(2), backward=True), "no output requires a gradient"),
        (lambda: on_h100(lambda: 3), "Nothing reached Inductor"),
        (lambda: on_h100(lambda x: x @ x, meta(3, 4)), r"reduction dim.*\n  at test_targets.py"),
    ],
)
def test_bad_input_gets_a_short_error(call, message):
    with pytest.raises(tk.ToolkitError, match=message) as caught:
        call()
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("gpu", "registers", "shared", "warps", "expected"),
    [
        ("h100", 32, 0, 4, (16, "warps")),
        ("h100", 33, 0, 4, (12, "registers")),
        ("h100", 255, 0, 8, (1, "registers")),
        ("h100", 128, 0, 32, (0, "registers")),
        ("h100", 16, 0, 1, (32, "blocks")),
        ("a100", 32, 48 << 10, 4, (3, "shared memory")),
        ("l4", 32, 100 << 10, 4, (0, "shared memory")),
        ("mi300x", 128, 0, 4, (4, "registers")),
    ],
)
def test_occupancy(gpu, registers, shared, warps, expected):
    found = TARGETS[gpu].occupancy(registers, shared, warps)
    assert (found.blocks, found.limited_by) == expected


@pytest.mark.parametrize(
    ("arch", "threads", "blocks", "shared_kb"),
    [(86, 1536, 16, 100), (87, 1536, 16, 164), (110, 1536, 24, 228), (121, 1536, 24, 100), ("gfx942", 2048, 32, 64)],
)
def test_like_with_another_arch_takes_its_limits(arch, threads, blocks, shared_kb):
    """The NVIDIA figures are those of libcu++'s `arch_traits`."""
    gpu = lookup({"like": "h100", "arch": arch})
    assert (gpu.threads_per_sm, gpu.blocks_per_sm, gpu.shared_bytes_per_sm) == (threads, blocks, shared_kb << 10)
    assert (gpu.sms, gpu.warp_size) == (132, 64 if gpu.is_amd else 32) and "H100" not in gpu.name
    assert lookup({"like": "h100", "arch": arch, "blocks_per_sm": 8}).blocks_per_sm == 8


def test_like_lends_no_limits_to_an_unknown_arch():
    assert lookup({"like": "h100", "arch": 90}) == TARGETS["h100"]
    with pytest.raises(tk.ToolkitError, match="threads_per_sm must be given"):
        lookup({"like": "h100", "arch": 130})


def test_turing_allocates_shared_memory_in_units_of_256_bytes():
    turing = lookup({"arch": 75, "sms": 40})
    assert [turing.occupancy(16, shared, 1).blocks for shared in (4352, 4353, 4609)] == [15, 14, 13]
