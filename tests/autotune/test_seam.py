"""What the tuner assumes of Inductor and Triton, checked for a GPU that is not here."""

import inspect
import shutil
import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import benchmarking, compile_tasks, triton_heuristics
from torch.nn.attention.flex_attention import flex_attention
from triton.backends.compiler import GPUTarget

from tests.autotune import kernels
from tests.support import on_target
from toolkit._seam.inductor import autotuners, setup
from toolkit._seam.inductor.backend import check_options
from toolkit._seam.triton import cache, driver
from toolkit.autotune.tasks import launch_spaces
from toolkit.autotune.tasks.code_shapes import CODE_SHAPES
from toolkit.compiler.callables import CompiledFunction
from toolkit.compiler.plan import Heuristics, Plan
from toolkit.emulator.launching import run_generated
from toolkit.kernels import templates
from toolkit.kernels.building import build_all
from toolkit.kernels.generated import GeneratedKernel
from toolkit.kernels.handwritten import HandWrittenKernel, KernelCopy, Pointer
from toolkit.kernels.triton_ir import PointerUses, pointer_uses
from toolkit.processes import Child
from toolkit.records.target import TARGETS

pytestmark = pytest.mark.contract


def observed(fn, launch, options=(), heuristics=Heuristics()):  # noqa: B008
    """`fn` compiled so that each launch calls `launch(kernel, args, is_backward)`."""

    def run(kernel, is_backward, *args, stream):
        launch(kernel, args, is_backward)

    def on_wrapper(wrapper):
        for name, own in wrapper.kernels.items():
            wrapper.launch({name: SimpleNamespace(run=partial(run, GeneratedKernel.of(own), wrapper.is_backward))})

    return CompiledFunction(fn, Plan(dict(options), False, heuristics=heuristics), on_wrapper=on_wrapper)


def test_kernels_are_replaced_in_one_compilation_forward_and_backward_on_warm_caches():
    unobserved = []

    def work():
        fn, x, seen = (lambda x: x.sin().softmax(-1)), torch.randn(8, 100, requires_grad=True), []
        default = torch.compile(fn)
        with torch._inductor.config.patch(fx_graph_cache=True):
            default(x).sum().backward()
            for _ in range(2):
                observed(fn, lambda kernel, args, backward: seen.append((backward, kernel.key)))(x).sum().backward()
            default(x).sum().backward()
        return seen, len(unobserved)

    seen, default_launches = on_target("h100", work, on_launch=lambda kernel, args: unobserved.append(kernel))
    assert [direction for direction, _ in seen] == [False, True] * 2 and seen[:2] == seen[2:]
    assert default_launches == 4


def as_from_a_worker(program):
    """A kernel as Inductor's compile workers hand it back: without its function, and with a way to load it again."""
    load = lambda: compile_tasks._reload_python_module(*PyCodeCache.write(program.text), set_sys_modules=False)
    kernel = getattr(load(), program.name)
    kernel.prepare_for_pickle()
    kernel._reload_kernel = lambda: getattr(load(), program.name)
    return kernel


def with_other_blocks(blocks):
    """A launch that runs a template in the emulator, with its blocks and grid changed."""

    def launch(kernel, args, is_backward):
        config = kernel.limits.proposed[0]
        if geometry := kernel.geometry:
            assert geometry.programs(config) == kernel.bind(config, args)[1][0]
            config = config | {name: blocks[name] for name in geometry.blocks.keys() & blocks.keys()}
            assert config != kernel.limits.proposed[0] and kernel.limits.why_illegal(config) == ""
            assert kernel.with_text(templates.with_blocks(kernel.text, blocks)).key == kernel.key
            families.append(geometry.family)
            assert autotuners.module_source(as_from_a_worker(kernel)) == kernel.text
        with torch.utils._python_dispatch._disable_current_modes():
            run_generated(kernel.fixed(config), args)

    launch.families = families = []
    return launch


def test_a_matmul_template_is_picked_with_no_search_and_takes_other_blocks():
    a, b = torch.randn(100, 64).half(), torch.randn(64, 72).half()
    picked = {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32}

    def work():
        launch = with_other_blocks({"BLOCK_M": 32, "BLOCK_N": 16, "BLOCK_K": 16})
        choices = Heuristics(matmuls={(100, 72, 64): picked})
        both = observed(lambda a, b: (a @ b, a[:50] @ b), launch, {"max_autotune_gemm": True}, choices)
        return both(a, b)[0], launch.families

    product, families = on_target("h100", work)
    assert families == ["matmul"]  # the other matmul stays with ATen
    torch.testing.assert_close(product, (a.double() @ b.double()).half())


def test_flex_templates_take_other_blocks():
    q, k, v = (torch.randn(1, heads, 128, 16, requires_grad=True) for heads in (2, 1, 1))
    gradients = lambda out: torch.autograd.grad(out.square().sum(), (q, k, v))

    def work():
        launch = with_other_blocks(
            {"BLOCK_M": 32, "BLOCK_N": 128, **{f"BLOCK_{n}": 64 for n in ("M1", "N1", "M2", "N2")}}
        )
        fn = lambda q, k, v: flex_attention(q, k, v, enable_gqa=True, kernel_options={"FORCE_USE_FLEX_ATTENTION": True})
        return gradients(observed(fn, launch, heuristics=Heuristics(matmuls={}))(q, k, v)), launch.families

    got, families = on_target("h100", work)
    assert families == ["flex forward", "flex backward"]
    exact = (q.double() @ k.double().mT / 4).softmax(-1) @ v.double()
    torch.testing.assert_close(got, gradients(exact), rtol=1e-4, atol=1e-4)


def test_spaces_respect_inductors_limits_and_code_shapes_change_the_kernels():
    def work():
        def launched(fn, *shapes, **settings):
            found = []
            observed(fn, lambda kernel, *_: found.append(kernel), **settings)(
                *(torch.empty(s, device="meta") for s in shapes)
            )
            return found

        total = lambda x: x.sum(0)
        fn = lambda a, b, c, x: (a + b.t(), c.cumsum(0), total(x))
        split = CODE_SHAPES["split-less"].heuristics
        return launched(fn, (4096, 8192), (8192, 4096), (1 << 22,), (131072, 1024)), launched(
            total, (131072, 1024), heuristics=split
        )

    default, split_less = on_target("h100", work, inputs=torch.empty(1, device="meta"))
    assert {kernel.category for kernel in default} >= {"pointwise", "split scan", "reduction"}
    assert not {kernel.key for kernel in split_less} & {kernel.key for kernel in default}
    assert all(check_options(shape.heuristics.options) == shape.heuristics.options for shape in CODE_SHAPES.values())
    for kernel in default:
        configs = launch_spaces.candidates(kernel.limits, kernel.limits.proposed[0], {}, {})
        assert len(configs) > 10 and not any(kernel.limits.why_illegal(config) for config in kernel.limits.proposed)
        assert all(c.get("XBLOCK", 1) <= 4096 and c.get("YBLOCK", 1) <= 1024 and c["num_warps"] <= 32 for c in configs)
        if kernel.category == "split scan":
            assert min(c["R0_BLOCK"] for c in configs) == 256 and kernel.scratch == ("ws_ptr",)
        hostile = {**kernel.limits.proposed[0], "num_warps": "4'); import os #"}
        assert "whole number" in kernel.limits.why_illegal(hostile)


@pytest.fixture(scope="module")
def softmax():
    def work():
        found = []
        observed(lambda x: x.softmax(-1), lambda kernel, *_: found.append(kernel))(torch.randn(64, 20_000))
        return found[0]

    return on_target("h100", work)


def test_a_winner_is_the_binary_that_was_timed_and_inductor_searches_no_further(softmax):
    config = {"XBLOCK": 1, "R0_BLOCK": 2048, "num_warps": 2, "num_stages": 1, "maxnreg": 32}

    def work():
        winner = softmax.fixed(config)
        winner._precompile_worker()  # what Inductor's `precompile` does before it needs a GPU
        (result,) = winner.compile_results
        winner._dynamic_scale_rblock()
        return result.kernel.hash, softmax.compile(config).hash, len(winner.compile_results)

    launched, timed, count = on_target("h100", work)
    assert launched == timed and count == 1


def test_configs_of_one_kernel_share_its_function_and_nothing_that_a_launch_changes(softmax):
    def work():
        proposed = list(softmax.autotuner.configs)
        one, other = (softmax.fixed({"XBLOCK": 1, "R0_BLOCK": block, "num_warps": 4}) for block in (1024, 2048))
        for each in (one, other):
            each._precompile_worker()
        assert one.fn is other.fn and one.lock is not other.lock
        assert softmax.autotuner.configs == proposed and not softmax.autotuner.compile_results
        assert softmax.autotuner.inductor_meta.get("dynamic_scale_rblock", True)
        return [[result.config.kwargs["R0_BLOCK"] for result in each.compile_results] for each in (one, other)]

    assert on_target("h100", work) == [[1024], [2048]]


def test_inductor_times_its_configs_with_the_function_that_the_benchmarks_lock():
    owner, name = setup.inductors_timer()
    assert triton_heuristics.benchmarker is owner
    assert "benchmarker.benchmark(" in inspect.getsource(triton_heuristics.CachingAutotuner.bench)
    assert f"self.{name}(" in inspect.getsource(benchmarking)


def test_a_timing_worker_finds_what_the_build_pool_compiled(softmax, tmp_path, monkeypatch):
    """Otherwise it compiles every trial again, one at a time. Inductor changes the ptxas after Triton has seen one."""
    triton.compiler.make_backend(GPUTarget("cuda", 90, 32)).hash()
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo another\nexec {triton.knobs.nvidia.ptxas.path} "$@"\n')
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    key = partial(lambda kernel: kernel.compile(kernel.limits.proposed[0]).hash, softmax)
    with Child(lambda: lambda job: job(), spawn=True) as worker:
        assert build_all([key]) == [worker.ask(key)]


def test_a_kernel_from_a_cache_that_was_moved_is_loaded_again(softmax, tmp_path, monkeypatch):
    def work():
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "first"))
        kernel = as_from_a_worker(softmax)
        assert kernel.filename.startswith(str(tmp_path / "first"))
        shutil.move(tmp_path / "first", tmp_path / "moved")
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "moved"))
        return autotuners.module_source(kernel)

    assert on_target("h100", work) == softmax.text


def test_compiling_for_a_target_leaves_other_threads_their_driver():
    drivers, users, seen = triton.runtime.driver, driver.Driver("the user's GPU"), []
    before, drivers._active = drivers._active, users
    try:
        with driver.current_target("a target"):
            other = threading.Thread(target=lambda: seen.append(drivers.active.get_current_target()))
            other.start()
            other.join()
            seen.append(drivers.active.get_current_target())
        assert seen == ["the user's GPU", "a target"] and drivers.active is users
    finally:
        drivers._active = before


@pytest.mark.parametrize(
    ("kernel", "arguments", "reads", "writes"),
    [
        (kernels.atomic_sum, {"x": torch.float32, "total": torch.float32, "n": 5}, {0, 1}, {1}),
        (kernels.scatter, {"values": torch.float32, "places": torch.int64, "out": torch.float32, "n": 5}, {0, 1}, {2}),
        (kernels.walk, {"source": torch.int8, "target": torch.int8, "steps": 5}, {0}, {1}),
    ],
    ids=["atomic", "scatter", "pointers carried through a loop"],
)
def test_reads_and_writes_are_found_in_the_ttir(kernel, arguments, reads, writes, tmp_path, monkeypatch):
    pointers = {name: Pointer(value, 0, 64) for name, value in arguments.items() if isinstance(value, torch.dtype)}
    program = HandWrittenKernel(KernelCopy.of(kernel), TARGETS["h100"], arguments | pointers, (1, 1, 1))
    compiled = program.compile({"BLOCK": 64})
    assert pointer_uses(compiled.asm["ttir"], len(pointers)) == PointerUses(reads, writes)
    key, files = cache.export_files(compiled)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # another machine
    cache.import_files(key, {name: b"imported" if name.endswith(".llir") else data for name, data in files.items()})
    assert program.compile({"BLOCK": 64}).asm["llir"] == "imported"
