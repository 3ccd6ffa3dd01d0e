"""TorchInductor research from Jupyter: write an op, see the GPU code that it becomes, tune it.

>>> import toolkit as tk
>>> tk.inspect(lambda x: x.softmax(-1), x, target="h100").kernels[0].sass
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from toolkit import views as _views  # noqa: F401  (registers how each record shows itself)
from toolkit.errors import ToolkitError

if TYPE_CHECKING:
    from toolkit.autotune import bench, tune
    from toolkit.codegen import diff, inspect
    from toolkit.diagnosis import accuracy
    from toolkit.emulator import check, emulate
    from toolkit.loading import load
    from toolkit.lowering import compute, define, inline_asm, pointwise, register, substitute
    from toolkit.machine import environment
    from toolkit.profiler import profile
    from toolkit.widgets import explore

__version__ = "0.1.0"

# Importing Inductor takes seconds, so each name is imported at first use.
_HOMES = {
    "autotune": ("bench", "tune"),
    "codegen": ("diff", "inspect"),
    "diagnosis": ("accuracy",),
    "emulator": ("check", "emulate"),
    "loading": ("load",),
    "lowering": ("compute", "define", "inline_asm", "pointwise", "register", "substitute"),
    "machine": ("environment",),
    "profiler": ("profile",),
    "widgets": ("explore",),
}

__all__ = [
    "ToolkitError",
    "accuracy",
    "bench",
    "check",
    "compute",
    "define",
    "diff",
    "emulate",
    "environment",
    "explore",
    "inline_asm",
    "inspect",
    "load",
    "pointwise",
    "profile",
    "register",
    "substitute",
    "tune",
]


def __getattr__(name: str) -> Any:
    # These import private parts of torch, which an unsupported version may not have.
    if name in ("library", "ops", "passes", *_HOMES["lowering"]):
        import_module("toolkit.machine").require(f"toolkit.{name}", "torch")
    if name in ("library", "ops", "passes"):
        return import_module(f"toolkit.{name}")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"toolkit.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'toolkit' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext toolkit` adds the magics `%%inspect` and `%%edit_kernel`."""
    shell.register_magics(import_module("toolkit.widgets.magic").ToolkitMagics)


def __dir__() -> list[str]:
    return [*__all__, "library", "ops", "passes"]
