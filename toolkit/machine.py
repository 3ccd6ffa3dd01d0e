"""What this machine has, and the one place that says what to install when it lacks something."""

import os
import platform
import shutil
from collections.abc import Callable
from importlib import metadata, util

import torch

from toolkit import paths
from toolkit.errors import MissingPrerequisite
from toolkit.records.machine import Ability, Environment, Platform
from toolkit.records.target import Target

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def compiler() -> str | None:
    """The C++ compiler that Inductor would use."""
    return shutil.which(os.environ.get("CXX", "clang++" if platform.system() == "Darwin" else "g++"))


def _supported_torch() -> bool:
    return OLDEST_TORCH <= tuple(int(part) for part in torch.__version__.split(".")[:2]) <= NEWEST_TORCH


def _importable(module: str) -> Callable[[], bool]:
    return lambda: util.find_spec(module) is not None


_NEEDS: dict[str, tuple[Callable[[], bool], str]] = {
    "torch": (_supported_torch, f"torch 2.11 to 2.16, not {torch.__version__} (pip install 'torch>=2.11,<2.17')"),
    "triton": (_importable("triton"), "Triton (pip install triton; Linux only)"),
    "compiler": (lambda: compiler() is not None, "a C++ compiler (apt install g++, or set CXX)"),
    "gpu": (lambda: torch.cuda.is_available(), "a GPU that torch can use"),
    "widgets": (_importable("anywidget"), "anywidget (pip install anywidget, then restart Jupyter)"),
    "optuna": (_importable("optuna"), "Optuna (pip install optuna)"),
    "ray": (_importable("ray"), "Ray (pip install ray)"),
}

_ABILITIES = {
    "write ops and run them eagerly": ("torch",),
    "compile ops for the CPU": ("torch", "compiler"),
    "inspect, emulate and check": ("torch", "triton", "compiler"),
    "tune and time on a GPU": ("torch", "triton", "compiler", "gpu"),
    "load and read saved results": (),
    "explore results in a notebook": ("widgets",),
    "search with Optuna": ("optuna",),
    "tune on a Ray cluster": ("ray",),
}


def _missing(needs: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(advice for present, advice in map(_NEEDS.__getitem__, needs) if not present())


def require(what: str, *needs: str, otherwise: str = "") -> None:
    """Raise unless the machine has all `needs`: `require("tk.tune", "triton", "gpu")`."""
    if missing := _missing(needs):
        raise MissingPrerequisite(f"{what} needs {' and '.join(missing)}. {otherwise}".strip())
    if "torch" in needs:
        paths.make_inductor_cache_dir()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def current_platform(gpu: str) -> Platform:
    """This process's versions, with the GPU (or processor) that a figure is about."""
    try:
        from triton import __version__ as triton_version  # its distribution has several names
    except ImportError:
        triton_version = "absent"
    return Platform(gpu, str(torch.__version__), triton_version)


def platform_here() -> Platform:
    """This process's versions, with its current GPU."""
    return current_platform(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU")


def mismatch(platform: Platform) -> str:
    """Why what was timed on `platform` says nothing about this machine's current GPU; "" if it does."""
    return "" if (here := platform_here()) == platform else f"it was made on {platform}, and this is {here}"


def target_of(device: torch.device | None = None) -> Target:
    """A GPU of this machine, by default the current one."""
    gpu = torch.cuda.get_device_properties(device)
    return Target(
        gpu.name,
        gpu.gcnArchName.split(":")[0] if torch.version.hip else 10 * gpu.major + gpu.minor,
        gpu.multi_processor_count,
        gpu.L2_cache_size,
        gpu.total_memory,
        threads_per_sm=gpu.max_threads_per_multi_processor,
        shared_bytes_per_sm=getattr(gpu, "shared_memory_per_multiprocessor", 0),
        warp_size=gpu.warp_size,
    )


def environment() -> Environment:
    """Versions, devices, what works here and what is missing.

    >>> tk.environment()
    """
    here = current_platform("")
    versions = {
        "toolkit": _version("toolkit") or "(not installed)",
        "Python": platform.python_version(),
        "torch": here.torch,
        "Triton": None if here.triton == "absent" else here.triton,
    }
    devices = tuple(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count()))
    return Environment(versions, devices, tuple(Ability(name, _missing(needs)) for name, needs in _ABILITIES.items()))
