"""Inductor reads `torch.version.hip` while it is imported. This repeats those readings after the vendor changed."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

import torch
from torch._inductor import choices, config
from torch._inductor.runtime import hints

# Each registers heuristics for one vendor only. They moved in torch 2.13, so both homes are listed.
_TEMPLATES = ("template_heuristics.triton", "heuristics.template.triton")
_HEURISTICS = (
    *_TEMPLATES,
    "template_heuristics.contiguous_mm",
    "heuristics.template.contiguous_mm",
    "heuristics.template.bmm",
    "heuristics.triton_codegen.pointwise",
    "heuristics.triton_codegen.reduction",
)
_REGISTRIES = ("template_heuristics.registry", "heuristics.registry")


def reload_for_vendor() -> None:
    """Bring an imported Inductor to the state that a fresh import would have now."""
    defaults = _fresh(config)._config
    for name, entry in config._config.items():
        if isinstance(entry.default, (bool, int, str)):  # what the user has set lies over the default, and stays
            entry.default = defaults[name].default
    hints.TRITON_MAX_BLOCK.update(_fresh(hints).TRITON_MAX_BLOCK)
    modules = _loaded(_HEURISTICS)
    for registry in _loaded(_REGISTRIES):
        table = registry._TEMPLATE_HEURISTIC_REGISTRY
        names = {module.__name__ for module in modules}
        for key in [key for key, heuristic in table.items() if heuristic.__module__ in names]:
            del table[key]
    for module in modules:
        importlib.reload(module)
        for name, value in vars(choices).items():
            if isinstance(value, type) and value.__module__ == module.__name__:
                setattr(choices, name, getattr(module, name))


def forget_heuristics() -> None:
    """Template heuristics are made once a process, from the GPU of that moment."""
    for registry in _loaded(_REGISTRIES):
        registry._HEURISTIC_CACHE.clear()
    _loaded(_TEMPLATES)[-1].BaseHeuristicSingleton._instances.clear()


def _loaded(names: tuple[str, ...]) -> list[Any]:
    modules = (sys.modules.get(f"{torch._inductor.__name__}.{name}") for name in names)
    return list(dict.fromkeys(module for module in modules if module is not None))


def _fresh(module: ModuleType) -> Any:
    """A second, unrelated import of a module."""
    spec: Any = importlib.util.spec_from_file_location(f"{module.__name__}_fresh", vars(module)["__file__"])
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy
