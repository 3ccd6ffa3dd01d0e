"""Setting Inductor up for a tool: with caches of its own, and with no start-up cost paid again in each child."""

import contextlib
import functools
import importlib
import os
from typing import Any

import torch
from torch._dynamo import guards, trace_rules
from torch._inductor import codecache, compile_fx, config, pattern_matcher, utils
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch._inductor.runtime import benchmarking

from toolkit._seam.triton import cache
from toolkit.patching import Patches
from toolkit.paths import cache_dir

_IMPORTED_LATE = (
    *(f"torch._inductor.codegen.{name}" for name in ("triton", "cuda_combined_scheduling", "cpp", "wrapper_fxir")),
    *(f"torch._inductor.codegen.{name}" for name in ("cpp_wrapper_gpu", "halide", "pallas", "mps")),
    *(f"torch._inductor.codegen.{name}" for name in ("cpp_wrapper_mps", "memory_planning", "segmented_tree")),
    *(f"torch._inductor.{name}" for name in ("scheduler", "tiling_utils", "bounds", "compiler_bisector")),
    *(f"torch._inductor.fx_passes.serialized_patterns.{name}_pattern" for name in ("mm", "bmm", "addmm")),
    "torch._dynamo.repro.after_dynamo",
    "torch.export._trace",
    "sympy.tensor.tensor",
)


@functools.cache
def warm_up() -> None:
    """Import Inductor, and hash torch's and Triton's files for their cache keys."""
    for name in _IMPORTED_LATE:
        with contextlib.suppress(ImportError):  # only a saving, so a module that has moved does no harm
            importlib.import_module(name)
    trace_rules.get_torch_obj_rule_map()
    torch.compiler.list_backends()  # the first call reads the entry points of every installed package
    codecache.torch_key()
    cache.warm_up()


def compile_in_child(patches: Patches) -> None:
    """In a child: compile on its one thread, and without the user's caches."""
    use_private_caches(patches, "inductor")
    config.compile_threads = 1
    # Dynamo flushes the processor's caches to time the guards of each frame, for a log alone.
    vars(guards).update(profile_guard_manager=lambda *args: 0.0)
    _defer_attention_patterns(patches)


def _defer_attention_patterns(patches: Patches) -> None:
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


def compile_backward_at_once(wanted: bool) -> None:
    """In a child: compile each backward graph together with its forward graph, so that it need not run."""
    torch._functorch.config.force_non_lazy_backward_lowering = wanted


def cold_caches(folder: str) -> contextlib.AbstractContextManager[None]:
    """Compile from nothing inside this block. It empties Inductor's caches in memory, so it is for benchmarks alone."""
    return utils.fresh_cache(dir=folder, delete=False)


def inductors_timer() -> tuple[Any, str]:
    """The owner and name of the function with which Inductor times each config that it chooses among."""
    return benchmarking.benchmarker, "benchmark_gpu"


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
