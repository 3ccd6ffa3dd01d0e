"""Inductor's object for one kernel, the CachingAutotuner: from text, and on to a binary. None of it needs a GPU."""

import copy
import os
import re
import sys
import tempfile
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import triton
from torch._inductor.runtime import compile_tasks, hints, triton_heuristics
from triton.backends.compiler import GPUTarget

from toolkit._seam.triton.driver import current_target
from toolkit._seam.triton.jit import source_class
from toolkit.digests import digest_of_text
from toolkit.errors import SeamError
from toolkit.patching import Patches
from toolkit.paths import cache_dir
from toolkit.triton_configs import as_config, config_dict


def module_source(kernel: Any) -> str:
    """The self-contained module that defines `kernel`: imports, helpers, decorator and body."""
    if source := getattr(kernel, "toolkit_source", None):
        return source
    if source := _own_file(kernel):
        return source
    # A compile worker or a cache strips the function, and a cache that was moved names a file that is gone.
    if kernel.fn.fn is None and (source := _own_file(kernel._reload_kernel())):
        return source
    raise SeamError(f"The file of kernel {name_of(kernel)} is gone from Inductor's cache. Compile the function again.")


def _own_file(kernel: Any) -> str | None:
    # Where kernels are functions of the wrapper, `filename` still names the file that holds this one alone.
    for path in (kernel.filename, getattr(kernel.fn.fn, "__globals__", {}).get("__file__")):
        if path and os.path.isfile(path):
            source = Path(path).read_text(encoding="utf-8")
            if f"def {name_of(kernel)}(" in source and "async_compile" not in source:
                return source
    return None


def name_of(kernel: Any) -> str:
    """The name of the `@triton.jit` function, which `load` takes."""
    return kernel.fn.__name__


def load(source: str, name: str) -> Any:
    """Run a module from `module_source` and return its kernel, with candidate `.configs` and nothing compiled.

    This executes `source`: never pass it text from a saved file.
    """
    # The line that looks for a driver goes; line numbers stay, for the binary's line table.
    text = re.sub(r"(?m)^triton_helpers\.set_driver_to_gpu\(\)$", "", source)
    key = digest_of_text(text)
    path = cache_dir("kernels") / f"k{key}.py"
    if not path.exists():  # Triton reads a function's text from its file
        with tempfile.NamedTemporaryFile(suffix=".part", dir=path.parent, delete=False) as draft:
            draft.write(text.encode())
        os.replace(draft.name, path)
    module = types.ModuleType(f"toolkit_kernel_{key}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    with Patches() as patches:
        # Inductor would hash all of torch to look for a config that it has tuned, and drop the other candidates.
        patches.set(triton_heuristics, check_autotune_cache=lambda configs, *args, **kwargs: (configs, None, {}))
        exec(compile(text, str(path), "exec", dont_inherit=True), vars(module))
    kernel = getattr(module, name, None)
    if not isinstance(kernel, triton_heuristics.CachingAutotuner):
        raise SeamError(f"This source defines no Inductor kernel named {name}.")
    kernel.toolkit_source = source
    return kernel


def fixed_copy(loaded: Any, config: Any, device: int | None) -> Any:
    """From a result of `load`: a kernel that launches one config by Inductor's own launcher, and is not tuned again."""
    # Copies share the Triton function, or each trial would parse and hash it again.
    kernel, config = copy.deepcopy(loaded, {id(loaded.fn): loaded.fn}), as_config(config)
    kernel.configs, kernel.save_cache_hook = [config], None
    searches = (
        "coordinate_descent_tuning",
        "dynamic_scale_rblock",
        "dynamic_disable_pipelining",
        "combo_tuning_groups",
    )
    kernel.inductor_meta.update(dict.fromkeys(searches, False))
    vars(kernel).pop("_could_rblock_scale", None)  # newer versions remember it
    if device is not None:
        kernel.triton_meta["device"] = device
    inductors, dropped = kernel._create_compile_options, _options_that_inductor_drops(config, _gpu_target(kernel))
    kernel._create_compile_options = lambda *args: inductors(*args) | dropped
    _use_inductors_ptxas()
    kernel.precompile()
    return kernel


def launched_config(kernel: Any) -> dict[str, Any]:
    """The config that Inductor settled on at the first launch. On a fake GPU, which times nothing, its first."""
    configs = [launcher.config for launcher in kernel.launchers] or kernel.configs[:1]
    if len(configs) != 1:
        raise SeamError(f"Inductor did not settle on one config for {name_of(kernel)}.")
    return config_dict(configs[0])


def timed_config(kernel: Any) -> Any:
    """The triton.Config that a GPU settled on, or None if it has not."""
    return kernel.launchers[0].config if len(kernel.launchers) == 1 else None


class Description(NamedTuple):
    """What Inductor's heuristics made of a kernel's decorator. `configs` are their candidates."""

    configs: list[Any]
    constexprs: tuple[str, ...]
    size_hints: dict[str, int]
    hints: list[str]
    warp_size: int
    constants: dict[str, Any]


def describe(kernel: Any) -> Description:
    return Description(
        list(kernel.configs),
        tuple(parameter.name for parameter in kernel.fn.params if parameter.is_constexpr),
        {prefix: int(size) for prefix, size in (kernel.size_hints or {}).items()},
        sorted(map(str, kernel.inductor_meta.get("autotune_hints", ()))),
        kernel.device_props.warp_size or 32,
        kernel.triton_meta["constants"],
    )


def declarations(kernel: Any) -> list[Any]:
    """All that specialises a kernel beside its code. It enters the kernel's key, so it must never change."""
    declared = [kernel.triton_meta.get(field) for field in ("signature", "constants", "configs")]
    return [*declared, kernel.size_hints, kernel.inductor_meta.get("grid_type")]


def largest_blocks() -> dict[str, int]:
    """By config key. Inductor leaves out masks on the promise that no block is larger."""
    return {f"{prefix}BLOCK": size for prefix, size in hints.TRITON_MAX_BLOCK.items()}


def _use_inductors_ptxas() -> None:
    """Inductor prefers torch's own, where the wheel has one. It looks once, but a worker's environment changes."""
    compile_tasks._set_triton_ptxas_path.__wrapped__()


def _gpu_target(kernel: Any) -> Any:
    device = kernel.device_props
    return GPUTarget(device.type, device.cc, device.warp_size or 32)


def _options_that_inductor_drops(config: Any, target: Any) -> dict[str, Any]:
    known = vars(triton.compiler.make_backend(target).parse_options({}))
    return {
        name: value for name, value in config_dict(config).items() if name in {"num_ctas", "maxnreg"} & known.keys()
    }


def compile_config(kernel: Any, config: Any) -> Any:
    """Triton's CompiledKernel for a triton.Config or its dict, as Inductor builds it. `maxnreg` is honoured too."""
    config, target = as_config(config), _gpu_target(kernel)
    if kernel.fn.fn is None:  # it came from one of Inductor's compile workers, which strip the function
        kernel = load(module_source(kernel), name_of(kernel))
    _use_inductors_ptxas()
    with current_target(target), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")  # Inductor passes its own setting
        meta = kernel._create_compile_meta(config)
        options = kernel._create_compile_options(config, meta)
        known = vars(triton.compiler.make_backend(target).parse_options({}))
        for name in config.kwargs.keys() & known.keys() - set(kernel.fn.arg_names):
            options[name] = config.kwargs[name]
            meta["constants"].pop(name, None)
        options |= _options_that_inductor_drops(config, target)
        source = source_class(kernel.fn)(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
        return triton.compile(source, target=target, options=options)


def bind(kernel: Any, config: Any, args: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[int, int, int]]:
    """From the arguments of the wrapper's `kernel.run(...)`: every parameter's value by name, and the grid."""
    config = as_config(config)
    settings = config_dict(config)
    constants = {**settings, **kernel.triton_meta["constants"], **config.kwargs}
    extra = list(kernel.inductor_meta.get("extra_launcher_args", ()))
    params = kernel.fn.params
    # Which constants the wrapper passes anyway differs between generated and hand-written kernels.
    readings = (
        [p.name for p in params if not (p.is_constexpr and p.name in constants)],
        [p.name for p in params if not (p.is_constexpr and p.name in settings)],
        [p.name for p in params if p.name not in constants],
    )
    names = next((names for names in readings if len(names) + len(extra) == len(args)), None)
    if names is None:
        raise SeamError(f"The {len(args)} arguments of {name_of(kernel)} do not match its parameters.")
    given = dict(zip(names + extra, args, strict=True))
    # The wrapper passes -1 in the place of a None, which is compiled into the kernel.
    given |= {name: None for name, value in kernel.triton_meta["constants"].items() if value is None}
    values = {p.name: given[p.name] if p.name in given else constants[p.name] for p in params}
    return values, grid(kernel, config, {**values, **given})


def grid(kernel: Any, config: Any, sizes: Mapping[str, Any]) -> tuple[int, int, int]:
    """The launch grid, given the kernel's size arguments (`xnumel` and so on) by name."""
    config = as_config(config)
    expression = triton_heuristics.GridExpr.from_meta(kernel.inductor_meta, config)
    x, y, z = expression.eval_slow({**triton_heuristics.config_to_dict(config), **sizes})
    return int(x), int(y), int(z)
