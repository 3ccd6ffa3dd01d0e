"""Make this process answer for a GPU that it does not have. There is no way back, so it must be a child."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch._dynamo import device_interface
from torch._dynamo import utils as dynamo_utils
from torch._inductor.runtime import compile_tasks, triton_helpers
from torch._subclasses import fake_tensor
from triton.backends.compiler import GPUTarget

from toolkit._seam.fake_gpu import rocm
from toolkit._seam.triton.driver import Driver
from toolkit.patching import Patches
from toolkit.records.target import DeviceProperties, Target

# Modules whose functions cache what the real machine answered.
_CACHING_MODULES = (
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
_SLOW_AND_UNCHANGED = ("torch_key", "triton_key", "get_inductor_root")


def cudnn_version() -> int:
    """That of this torch, or a recent one where torch was built without it."""
    major, minor, patch = torch._C._cudnn.getCompileVersion() if torch._C._has_cudnn else (9, 19, 0)
    return major * 10000 + minor * 100 + patch


def answer_for(patches: Patches, target: Target, announce: Callable[[str], None]) -> None:
    """From here on, torch, Inductor and Triton find `target` as their one GPU. `announce` is told of each guess."""
    properties, was_amd = DeviceProperties(target, announce), bool(torch.version.hip)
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
    # A checkpoint would otherwise hand its random ops a CUDA generator, which cannot be made here.
    torch._functorch.config.graphsafe_rng_functionalization = False
    patches.set(fake_tensor, init_gpu_context=nothing())
    patches.set(fake_tensor.FakeTensorMode, avoid_device_init=True)
    patches.set(triton_helpers, set_driver_to_gpu=nothing())
    gpu = GPUTarget("hip" if target.is_amd else "cuda", target.arch, target.warp_size)
    driver = Driver(gpu, max_shared_mem=target.shared_bytes_per_block, multiprocessor_count=target.sms)
    triton.runtime.driver.set_active(driver)
    if target.is_amd != was_amd:
        rocm.reload_for_vendor()
    _clear_cached_answers()
    compile_tasks._set_triton_ptxas_path()


def _clear_cached_answers() -> None:
    for name in _CACHING_MODULES:
        for key, value in list(vars(sys.modules.get(name, types)).items()):
            members = [getattr(value, member, None) for member in vars(value)] if isinstance(value, type) else []
            for memo in (value, *members):
                if key not in _SLOW_AND_UNCHANGED and callable(memo) and hasattr(memo, "cache_info"):
                    memo.cache_clear()
    rocm.forget_heuristics()
    # Inductor registers a device's code generators the first time that it is asked for any.
    torch._inductor.codegen.common.init_backend_registration()
