"""Tuning what torch.compile generates: results stay right, and the winner is what launches."""

import copy
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton
from torch.nn.attention.flex_attention import flex_attention

import toolkit as tk
from tests.autotune import kernels
from toolkit import memory
from toolkit.autotune.result import Tuning
from toolkit.errors import ToolkitWarning

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::toolkit.errors.ToolkitWarning")]


def normal(*shape, **settings):
    return torch.randn(*shape, device="cuda", **settings)


def assert_as_in_float64(got, fn, *args, tolerance=1e-4):
    expected = fn(*(arg.double() if arg.is_floating_point() else arg for arg in args))
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def launched(call, tmp_path):
    """(threads a block, registers) of each Triton kernel, as the GPU's profiler saw them."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = sorted(json.loads((tmp_path / "trace.json").read_text())["traceEvents"], key=lambda e: e.get("ts", 0))
    ours = [e["args"] for e in events if e.get("cat") == "kernel" and e["name"].startswith("triton")]
    return [(args["block"][0], args["registers per thread"]) for args in ours]


def with_winners(tuning, **changes):
    """The tuning, had a config that is easy to recognise won every kernel."""
    winners = [(replace(k.baseline, config=k.default | changes),) for k in tuning.kernels]
    return Tuning(
        replace(tuning.record, kernels=tuple(map(lambda k, w: replace(k, finalists=w), tuning.kernels, winners)))
    )


def softmax_of_sines(x):
    return (x.sin() * 3).softmax(-1)


KINDS = {
    "pointwise": (lambda x, y: x.sin() + y, [(300, 100), (100,)]),
    "tiled": (lambda x, y: x + y.t(), [(130, 190), (190, 130)]),
    "persistent reduction": (lambda x: x.softmax(-1), [(300, 100)]),
    "reduction": (lambda x: x.var(-1), [(30, 5000)]),
    "split scan": (lambda x: (x / 100).cumsum(0), [(100_000,)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_is_tuned_and_stays_right(tune, kind):
    fn, shapes = KINDS[kind]
    args = [normal(*shape) for shape in shapes]
    tuning = tune(fn, *args, trials=6, variants=False)
    assert ("pointwise" if kind == "tiled" else kind) in [kernel.kind for kernel in tuning.kernels]
    assert set(tuning.trials.status) == {"ok"} and len(tuning.trials) >= 6
    for kernel in tuning.kernels:
        fastest = min(finalist.timing.median_us for finalist in kernel.finalists)
        assert kernel.baseline and len(kernel.trials) > 1 and 0.5 < fastest < 1000
        assert kernel.winner.config in [trial.config for trial in kernel.trials]
    assert [pin.config for pin in tuning.compiled.pinned().pins] == [k.winner.config for k in tuning.kernels]
    assert_as_in_float64(tuning.compiled(*args), fn, *args)


def test_the_winner_launches_forward_and_backward_beside_an_unchanged_default(tune, tmp_path):
    x = normal(64, 1000, requires_grad=True)
    default = torch.compile(softmax_of_sines)
    step = lambda fn: lambda: torch.autograd.grad(fn(x).square().sum(), x)[0]
    before = launched(step(default), tmp_path)  # this also warms every cache
    tuning = tune(softmax_of_sines, x, backward=True, trials=3, variants=False)
    assert [kernel.direction for kernel in tuning.kernels] == ["forward", "backward"] and x.grad is None
    fast = tk.load(with_winners(tuning, num_warps=1, maxnreg=32).save(tmp_path / "t.json")).apply(softmax_of_sines)
    seen = launched(step(fast), tmp_path)
    assert [threads for threads, _ in seen] == [32, 32] and max(registers for _, registers in seen) <= 32
    assert len(fast.pinned().pinned) == 2 and seen != before
    assert launched(step(default), tmp_path) == before
    assert [threads for threads, _ in launched(step(tuning.compiled), tmp_path)] == [
        32 * c["num_warps"] for c in tuning.best.values()
    ]
    torch.testing.assert_close(step(fast)(), step(lambda x: softmax_of_sines(x.double()))())


def test_winners_launch_under_cuda_graphs(tune, tmp_path):
    x = normal(64, 1000)
    tuning = with_winners(tune(softmax_of_sines, x, trials=2, variants=False), num_warps=1)
    fast = tuning.apply(torch.compile(softmax_of_sines, mode="reduce-overhead"))
    for _ in range(3):
        assert_as_in_float64(fast(x.normal_()), softmax_of_sines, x)
    assert [threads for threads, _ in launched(lambda: fast(x), tmp_path)] == [32]
    assert "cudaGraphLaunch" in (tmp_path / "trace.json").read_text()


def test_another_process_applies_the_winners_with_cold_caches(tune, tmp_path):
    path = tune(softmax_of_sines, normal(64, 5000), trials=3).save(tmp_path / "t.json")
    script = f"""
import os, sys, warnings
os.environ.update(TORCHINDUCTOR_CACHE_DIR=sys.argv[1] + "/cold", TRITON_CACHE_DIR=sys.argv[1] + "/cold/triton")
import torch, toolkit as tk
warnings.simplefilter("error", tk.errors.ToolkitWarning)
fast = tk.load(sys.argv[1] + "/{path.name}").apply(lambda x: (x.sin() * 3).softmax(-1))
x = torch.randn(64, 5000, device="cuda")
torch.testing.assert_close(fast(x), (x.double().sin() * 3).softmax(-1).float())
assert fast.pinned().pinned == fast.pinned().pins != ()
assert not [name for _, _, names in os.walk(sys.argv[1]) for name in names if name.endswith(".best_config")]
"""
    subprocess.run([sys.executable, "-c", script, str(tmp_path)], check=True)


def test_a_cache_that_was_moved_serves_tuning_and_applying(tmp_path):
    script = """
import sys, warnings, torch, toolkit as tk
warnings.simplefilter("error", tk.errors.ToolkitWarning)
fn, x = (lambda x: (x.sin() * 3).softmax(-1)), torch.randn(64, 500, device="cuda")
if sys.argv[1] == "moved":
    fast = tk.tune(fn, x, trials=2, variants=False, store=False, progress=False).apply(fn)
    torch.testing.assert_close(fast(x), fn(x.double()).float())
    assert fast.pinned().pinned and torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
else:
    torch.compile(fn, dynamic=False)(x)
"""
    for name in ("first", "moved"):
        folders = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / name), "TRITON_CACHE_DIR": str(tmp_path / name / "triton")}
        subprocess.run([sys.executable, "-c", script, name], check=True, env={**os.environ, **folders})
        (tmp_path / name).rename(tmp_path / "moved")


def test_a_winner_keeps_inductors_launcher_and_profiler_event_and_tritons_allocator(tune):
    allocator = lambda size, alignment, stream: None
    triton.set_allocator(allocator)
    x = normal(64, 1000)
    tuning = with_winners(tune(softmax_of_sines, x, trials=2, variants=False), num_warps=1)
    assert triton.runtime._allocation._allocator.get() is allocator
    fast = tuning.apply(softmax_of_sines)
    fast(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fast(x)
    assert tuning.kernels[0].name in [event.name for event in profile.events()]
    (wrapper,) = fast.switch.wrappers
    (default,), (winner,) = wrapper.kernels.values(), wrapper.launched.values()
    assert winner is not default and type(winner.compile_results[0]) is type(default.compile_results[0])


def test_every_tool_takes_a_tuned_function(tune):
    x = normal(8, 5001, dtype=torch.bfloat16)
    swapped = tk.substitute(lambda x: x.tanh().softmax(-1), {torch.tanh: torch.sin})
    fast, exact = tune(swapped, x, trials=2).compiled, lambda x: x.sin().softmax(-1)
    assert_as_in_float64(fast(x), exact, x, tolerance=1e-2)
    assert_as_in_float64(tk.emulate(fast, x).cuda(), exact, x, tolerance=1e-2)
    assert fast.matches == {torch.tanh: 1} and tk.inspect(fast, x).kernels[0].config_basis == "tuned"
    tk.check(fast, x, reference=exact, vary=(), forms=("gpu",)).assert_ok()


def test_other_arguments_kernels_and_gpus_fall_back_aloud(tune):
    fn, x = (lambda x: x.sin() + 1), normal(5000)
    tuning = tune(fn, x[:1024], trials=3, variants=False)
    assert_as_in_float64(tuning.compiled(x[1:1025]), fn, x[1:1025])
    with pytest.warns(ToolkitWarning, match="not in the tuning"):
        assert_as_in_float64(tuning.compiled(x), fn, x)
    elsewhere = Tuning(replace(tuning.record, platform=replace(tuning.record.platform, card="Another GPU")))
    with pytest.warns(ToolkitWarning, match="made on Another GPU"):
        fallen = elsewhere.apply(fn)
    assert_as_in_float64(fallen(x[:1024]), fn, x[:1024])
    assert fallen.pinned().pins and not fallen.pinned().pinned
    with pytest.warns(ToolkitWarning, match="XBLOCK may be at most"):
        assert_as_in_float64(with_winners(tuning, XBLOCK=1 << 16).apply(fn)(x[:1024]), fn, x[:1024])


def test_a_dynamic_tuning_serves_other_sizes(tune):
    fn = lambda x: x.square().sum(-1)
    fast = tune(fn, normal(40, 3000), dynamic=True, trials=4).compiled
    x = normal(47, 2999)
    assert_as_in_float64(fast(x), fn, x)
    assert fast.pinned().pinned == fast.pinned().pins != ()


class Stack(torch.nn.Module):
    """Like most models, and unlike Sequential, it has no len()."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


def test_a_model_in_training_is_left_as_it_was_and_twin_layers_are_tuned_once(tune):
    layer = lambda: [torch.nn.Linear(64, 64), torch.nn.GELU()]
    model = Stack(*layer(), *layer(), *layer(), torch.nn.BatchNorm1d(64), torch.nn.Dropout()).cuda()
    x, before, chance = normal(32, 64), copy.deepcopy(model.state_dict()), torch.cuda.get_rng_state()
    tuning = tune(model, x, backward=True, trials=2, variants=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), chance) and all(p.grad is None for p in model.parameters())
    assert max(kernel.launches for kernel in tuning.kernels) > 1
    assert len({kernel.key for kernel in tuning.kernels}) == len(tuning.kernels)
    tuning.compiled(x).sum().backward()
    assert all(p.grad is not None for p in tuning.compiled.parameters())
    assert tuning.compiled.pinned().pinned == tuning.compiled.pinned().pins


def test_mutated_arguments_and_closures_are_restored(tune):
    x, cache, position = torch.ones(4, device="cuda"), normal(3, 4), torch.zeros(1, dtype=torch.long, device="cuda")
    before = cache.clone()

    def step(x):
        x *= 2
        cache[position] = x
        position.add_(1)

    tuning = tune(step, x, trials=2, variants=False)
    assert x.tolist() == [1] * 4 and position.item() == 0 and torch.equal(cache, before)
    tuning.compiled(x)
    assert x.tolist() == cache[0].tolist() == [2] * 4


def test_a_function_that_mutates_a_gigabyte_needs_no_room_for_a_copy(tune, monkeypatch):
    x = normal(1 << 28)
    before = x.cpu()
    monkeypatch.setattr(memory, "WORKER_BYTES", 1 << 50)  # as on a GPU with no room to spare
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_allocated()
    tuning = tune(lambda x: x.mul_(2), x, trials=2, variants=False)
    assert set(tuning.trials.status) == {"ok"} and torch.equal(x.cpu(), before)
    assert torch.cuda.max_memory_allocated() - resting < 256 << 20


def test_a_gather_is_tuned_on_the_real_indices(tune):
    """Any other index than these is out of range, and Inductor's assertion would end the trial."""
    fn, table = (lambda table, ids: table[ids - 1000].sum(1)), normal(50, 128)
    ids = torch.randint(1000, 1050, (64, 20), device="cuda")
    tuning = tune(fn, table, ids, trials=4, variants=False)
    assert set(tuning.trials.status) == {"ok"}
    assert_as_in_float64(tuning.compiled(table, ids), fn, table, ids)


def test_more_rows_than_a_grid_has_are_right_or_refused(tune):
    fn, a, b = (lambda a, b: a + b.t()), normal(65537, 32), normal(32, 65537)
    tuning = tune(fn, a, b, space={"YBLOCK": [1, 2048], "XBLOCK": 32, "num_warps": 1}, variants=False)
    by_block = tuning.trials[tuning.trials.num_warps == 1].set_index("YBLOCK")
    assert by_block.status[2048] == "pruned" and "at most 1024" in by_block.reason[2048]
    assert by_block.status[1] == "ok"  # Inductor's grid for this kernel carries the blocks past 65,535 over to z
    assert torch.equal(tuning.compiled(a, b), fn(a, b))


def test_more_elements_than_an_int32_counts(tune):
    x = torch.randint(100, (2**31 + 8,), dtype=torch.int8, device="cuda")
    tuning = tune(lambda x: x + 1, x, trials=3, variants=False)
    assert set(tuning.trials.status) == {"ok"} and torch.equal(tuning.compiled(x), x + 1)


def test_a_mixed_order_reduction_is_tuned_and_stays_right(tune):
    fn = lambda g, x: ((g * x).sum(1), (g + x).sum(0))
    args = normal(32768, 768), normal(32768, 768)
    tuning = tune(fn, *args, trials=4)
    assert "mixed-order reduction" in [kernel.kind for kernel in tuning.kernels]
    assert len(tuning.compiled.pinned().pinned) == len(tuning.record.used)
    assert set(tuning.trials.query("variant == 'default'").status) - {"resources"} == {"ok"}
    assert_as_in_float64(tuning.compiled(*args), fn, *args, tolerance=1e-3)


def test_a_matmul_template_gets_other_blocks(tune, tmp_path):
    fn = lambda a, b: (a @ b).relu()
    a, b = normal(200, 128, dtype=torch.float16), normal(128, 96, dtype=torch.float16)
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
    tuning = tune(fn, a, b, options=options, strategy="random", trials=6)
    assert set(tuning.trials.status) == {"ok"} and tuning.trials.BLOCK_M.nunique() > 1
    fast = with_winners(tuning, BLOCK_M=16, BLOCK_N=32, num_warps=1).apply(fn)
    assert [threads for threads, _ in launched(lambda: fast(a, b), tmp_path)] == [32]
    assert_as_in_float64(fast(a, b), fn, a, b, tolerance=2e-2)


def test_flex_attention_is_tuned_forward_and_backward(tune):
    fn = lambda q, k, v: flex_attention(q, k, v, score_mod=lambda score, b, h, i, j: score * 0.5)
    args = [normal(1, 2, 256, 64, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    tuning = tune(fn, *args, backward=True, trials=4, variants=False)
    for kind in ("flex forward", "flex backward"):
        (kernel,) = (kernel for kernel in tuning.kernels if kernel.kind == kind)
        assert [trial.status for trial in kernel.trials] == ["ok"] * 4
    exact = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, scale=0.5 / 8)
    gradients = lambda fn: lambda *args: torch.autograd.grad(fn(*args).square().sum(), args)
    assert_as_in_float64(gradients(tuning.compiled)(*args), gradients(exact), *args, tolerance=1e-2)


def test_a_hand_written_kernel_inside_a_function_is_tuned_too(tune):
    def fn(x):
        out = torch.empty_like(x)
        kernels.add_one[(4,)](x.cos(), out, 1000, BLOCK=256, FAULT="")
        return out

    x = normal(1000)
    tuning = tune(fn, x, trials=3, variants=False)
    assert sorted(kernel.kind for kernel in tuning.kernels) == ["hand-written", "pointwise"]
    assert set(tuning.trials.status) == {"ok"}
    assert_as_in_float64(tuning.compiled(x), lambda x: x.cos() + 1, x)


def test_the_padding_of_an_output_does_not_count_toward_its_error(tune):
    padded = torch.full((64, 5056), 1e38, dtype=torch.bfloat16, device="cuda")
    x = padded[:, :5001].normal_()
    tuning = tune(lambda x: x.copy_(x.softmax(-1)), x, trials=2)
    errors = [kernel.winner.error for kernel in tuning.record.used if kernel.winner.error]
    assert 1e-3 < max(errors) < 3e-3  # bf16's rounding


def test_variants_are_measured_against_float64(tune):
    fn, x = (lambda x: x.softmax(-1)), normal(64, 5001, dtype=torch.bfloat16)
    tuning = tune(fn, x, trials=2)
    rewritten = tuning.trials[tuning.trials.variant != "default"]
    assert len(rewritten) and set(rewritten.status) == {"ok"}
    exact = fn(x.double())
    error = float((tuning.compiled(x).double() - exact).norm() / exact.norm())
    assert tuning.record.used[0].winner.error == pytest.approx(error, rel=0.05)
