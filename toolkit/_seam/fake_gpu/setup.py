"""Make this process answer for a GPU that it does not have. There is no way back, so it must be a child."""

import contextlib
import functools
import importlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch._dynamo import device_interface
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.variables import optimizer
from torch._inductor import codecache, compile_fx, config, graph, pattern_matcher, utils
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch._inductor.runtime import compile_tasks, triton_helpers
from torch._subclasses import fake_tensor
from torch.fx.experimental import proxy_tensor
from triton.backends.compiler import GPUTarget

from toolkit._seam.fake_gpu import attention, guesses, placement, rocm, shim
from toolkit._seam.fake_gpu.host import OnHost
from toolkit._seam.patching import Patches
from toolkit._seam.triton.driver import Driver
from toolkit.paths import cache_dir
from toolkit.records.device_properties import DeviceProperties
from toolkit.records.target import Target

# Modules whose functions remember what the real machine answered.
_REMEMBER_THE_MACHINE = (
    "torch.cuda",
    "torch.utils._triton",
    "torch._inductor.utils",
    "torch._inductor.runtime.hints",
    "torch._inductor.runtime.triton_helpers",
    "torch._inductor.codegen.cuda.cuda_env",
    "torch._inductor.codecache",
    "torch._inductor.comm_analysis",
    "torch._inductor.kernel.flex.flex_flash_attention",
)
_IMPORTED_LATE = (
    *(f"torch._inductor.codegen.{name}" for name in ("triton", "cuda_combined_scheduling", "cpp", "wrapper_fxir")),
    *(f"torch._inductor.codegen.{name}" for name in ("cpp_wrapper_gpu", "halide", "pallas", "mps")),
    "torch._inductor.scheduler",
    "torch.export._trace",
    "sympy.tensor.tensor",
    "triton.compiler.code_generator",
)
_KEEP = ("torch_key", "triton_key", "get_inductor_root")


def prepare() -> None:
    """Do once, in the parent, the slow and harmless work that each child would repeat."""
    shim.build_shim()
    warm_up()


@functools.cache
def warm_up() -> None:
    """Import Inductor, and hash torch's and Triton's files for their cache keys."""
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):  # only a saving, so a module that has moved does no harm
            importlib.import_module(name)
    from torch._dynamo import trace_rules
    from torch._inductor.runtime.triton_compat import triton_key

    trace_rules.get_torch_obj_rule_map()
    codecache.torch_key()
    triton_key()


def install(target: Target) -> None:
    """From here on, CPU and meta tensors are traced as tensors on `target`, and Inductor generates code for it."""
    patches = Patches()
    cudnn = 0 if target.is_amd else _cudnn_version()
    shim.install_shim(target.is_amd, cudnn)
    _answer_for(target, patches)
    if target.is_amd != bool(_BUILT_FOR_AMD):
        rocm.reload_for_vendor()
    _forget_the_machine()
    use_private_caches(patches, "inductor")
    config.compile_threads = 1
    compile_tasks._set_triton_ptxas_path()
    placement.trace_as(patches)
    attention.choose_as(target, cudnn)
    guesses.guess_timings(patches)
    defer_attention_patterns(patches)

    # Constant folding and tensor constants are where compiling would put real data on the device.
    @patches.around(joint_graph.UniformValueConstantFolder, "run")
    def fold_on_the_host(run: Any, *args: Any, **kwargs: Any) -> Any:
        with OnHost("cpu"):
            return run(*args, **kwargs)

    @patches.around(proxy_tensor, "unset_fake_temporarily")
    @contextlib.contextmanager
    def propagate_on_the_host(original: Any) -> Iterator[Any]:
        with original() as fake_mode, OnHost("cpu"):
            yield fake_mode

    # Dynamo looks at an optimizer's real parameters to decide whether its step counts go on the GPU.
    @patches.around(optimizer.OptimizerVariable, "_set_capturable")
    def on_the_card(original: Any, *args: Any) -> None:
        with Patches() as briefly:
            briefly.set(torch.Tensor, is_cuda=property(lambda tensor: True))
            original(*args)

    patches.set(graph.GraphLowering, constant_name=lambda self, name, device: name)


_BUILT_FOR_AMD = torch.version.hip


def defer_attention_patterns(patches: Patches) -> None:
    """Registering them takes a third of a small compilation, in every child, and only a graph with a bmm matches."""
    register, waiting = fuse_attention._sfdp_init, []
    patches.set(fuse_attention, _sfdp_init=lambda device=None: waiting.append(device))

    @patches.around(joint_graph, "lazy_init")
    def initialise(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        while waiting and graphs[-1].find_nodes(op="call_function", target=torch.ops.aten.bmm.default):
            pattern_matcher.init_once_fakemode(lambda input_device: register(input_device))(waiting.pop(0))

    graphs: list[Any] = [torch.fx.Graph()]

    @patches.around(compile_fx, "joint_graph_passes")
    def run_passes(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        graphs[-1] = module.graph
        return original(module, *args, **kwargs)


def compile_for_cpu(patches: Patches, threads: int | None) -> None:
    """In a child: generate C++ afresh, without the user's caches, for this many threads or the child's one."""
    use_private_caches(patches, "inductor")
    config.compile_threads = 1
    defer_attention_patterns(patches)
    if threads is not None:
        patches.set(torch, get_num_threads=lambda: threads)


def compile_backward_at_once(wanted: bool) -> None:
    """In a child: compile each backward graph together with its forward graph, so that it need not run."""
    torch._functorch.config.force_non_lazy_backward_lowering = wanted


def cold_caches(folder: str) -> contextlib.AbstractContextManager[None]:
    """Compile from nothing inside this block. It empties Inductor's caches in memory, so it is for benchmarks alone."""
    return utils.fresh_cache(dir=folder, delete=False)


def use_private_caches(patches: Patches, folder: str) -> None:
    """Neither read nor write the user's caches, and generate every graph afresh."""
    for variable, path in (("TORCHINDUCTOR_CACHE_DIR", folder), ("TRITON_CACHE_DIR", "triton")):
        if (before := os.environ.get(variable)) is None:
            patches.callback(os.environ.pop, variable)
        else:
            patches.callback(os.environ.update, {variable: before})
        os.environ[variable] = str(cache_dir(path))
    # These stand in every kernel's text, so one that is not on stays as it is.
    names = "autotune_remote_cache", "bundled_autotune_remote_cache", "fx_graph_remote_cache"
    remote = {name: False for name in names if getattr(config, name)}
    patches.enter_context(config.patch(fx_graph_cache=False, **remote))
    patches.enter_context(
        torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)
    )


def _cudnn_version() -> int:
    """That of this torch, or a recent one where torch was built without it."""
    try:
        major, minor, patch = torch._C._cudnn.getCompileVersion()
    except (AttributeError, RuntimeError):
        return 91900
    return major * 10000 + minor * 100 + patch


def _answer_for(target: Target, patches: Patches) -> None:
    properties = DeviceProperties(target, guesses.announce)
    dynamo_utils.common_constant_types.add(DeviceProperties)  # as the real ones are, so they break no graph
    if target.is_amd:
        patches.set(torch.version, hip=torch.version.hip or "7.0.0", cuda=None)
    else:
        patches.set(torch.version, hip=None, cuda=torch.version.cuda or "13.0")

    def nothing() -> Any:  # Dynamo keeps tables of torch's functions, so each needs an object of its own
        return lambda *args, **kwargs: None

    # A CPU-only torch lacks these, so they are set rather than replaced.
    vars(torch._C).update(_cuda_getDevice=lambda: 0, _cuda_getCurrentRawStream=lambda index: 0)
    vars(torch._C).update(_cuda_setDevice=nothing(), _cuda_synchronize=nothing())
    vars(torch.cuda).update(_get_device_properties=lambda index: properties)
    patches.set(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: 1,
        _lazy_init=nothing(),
        _exchange_device=lambda index: 0,
        _maybe_exchange_device=lambda index: 0,
        get_rng_state=lambda *args: torch.zeros(16, dtype=torch.uint8),
        set_rng_state=nothing(),
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda device=None: (target.memory_bytes, target.memory_bytes),
    )
    patches.set(device_interface.CudaInterface, device_count=staticmethod(lambda: 1))  # it holds the original
    device_interface.caching_worker_device_properties.clear()
    patches.set(fake_tensor, init_gpu_context=nothing())
    patches.set(fake_tensor.FakeTensorMode, avoid_device_init=True)
    patches.set(triton_helpers, set_driver_to_gpu=nothing())
    card = GPUTarget("hip" if target.is_amd else "cuda", target.arch, target.warp_size)
    triton.runtime.driver.set_active(
        Driver(card, max_shared_mem=target.shared_bytes_per_block, multiprocessor_count=target.sms)
    )


def _forget_the_machine() -> None:
    for name in _REMEMBER_THE_MACHINE:
        for key, value in list(vars(sys.modules.get(name, types)).items()):
            members = [getattr(value, member, None) for member in vars(value)] if isinstance(value, type) else []
            for memo in (value, *members):
                if key not in _KEEP and callable(memo) and hasattr(memo, "cache_info"):
                    memo.cache_clear()
    rocm.forget_heuristics()
    # Inductor registers a device's code generators the first time that it is asked for any.
    torch._inductor.codegen.common.init_backend_registration()
