"""Which launch config each kernel runs with."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from toolkit._seam.inductor import autotuners
from toolkit.compiler.switching import choice_behind
from toolkit.errors import ToolkitError
from toolkit.kernels.generated import GeneratedKernel
from toolkit.triton_configs import CONFIG_OPTIONS, config_dict

Choice: TypeAlias = int | Mapping[str, Any] | Callable[[str, list[dict[str, Any]]], Mapping[str, Any]] | None
_MANY_PROGRAMS, _QUICK_LANES = 16, 1 << 15


class Configs:
    """Reads `config=`: a candidate's number, settings for every kernel, settings by kernel name, or a function."""

    def __init__(self, choice: Choice) -> None:
        if hasattr(choice, "all_kwargs"):
            choice = config_dict(choice)
        if not (choice is None or isinstance(choice, (int, Mapping)) or callable(choice)):
            raise ToolkitError(f"config is a {type(choice).__name__}. Pass a dict such as {{'XBLOCK': 128}}.")
        self.choice = choice
        self.offered: dict[str, None] = {}

    def of(self, kernel: Any) -> dict[str, Any]:
        name, candidates = autotuners.name_of(kernel), [config_dict(config) for config in kernel.configs]
        known = {*candidates[0], *CONFIG_OPTIONS}
        self.offered |= dict.fromkeys([*candidates[0], name])
        if self.choice is None or isinstance(self.choice, int):
            return candidates[max(-len(candidates), min(self.choice or 0, len(candidates) - 1))]
        if isinstance(self.choice, Mapping):
            own = self.choice.get(name, {})
            own = {**{key: value for key, value in self.choice.items() if key in known}, **_settings(own, name)}
        else:
            own = _settings(self.choice(name, candidates), name)
        if unknown := own.keys() - known:
            raise ToolkitError(f"{name} has no setting {min(unknown)!r}. Its config is {candidates[0]}.")
        for key, value in own.items():
            if key.endswith("BLOCK") and not (isinstance(value, int) and value > 0 and value.bit_count() == 1):
                raise ToolkitError(f"{key} is {value!r:.40}, which Triton would refuse. Use a power of two.")
        return {**candidates[0], **own}

    def verify(self, more_to_come: bool) -> None:
        """A setting that no kernel took would leave the user testing something other than they meant."""
        given = self.choice if self.offered and isinstance(self.choice, Mapping) else {}
        for key in given:
            later = more_to_come and re.fullmatch(r"triton_\w+|\w+BLOCK", str(key))  # a backward kernel may take it
            if not (later or key in self.offered or key in CONFIG_OPTIONS):
                known = ", ".join(self.offered)
                raise ToolkitError(f"No kernel has the setting or name {key!r:.80}. There are: {known:.500}.")


def quick_config(kernel: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """A kernel's first candidate. A launch of many programs gets larger blocks, which NumPy needs.

    A block either divides its size, or is masked and one that Inductor allows. Every sum keeps its order.
    """
    config, source = config_dict(kernel.configs[0]), GeneratedKernel.of(kernel)
    if source.category not in ("pointwise", "reduction", "persistent reduction"):
        return config
    values, grid = autotuners.bind(kernel, config, args)
    axes = [axis for axis in "xyz" if f"{axis.upper()}BLOCK" in config]
    is_stock = choice_behind(kernel) is None  # a rewrite or an edit may count on the shape of its tile
    if math.prod(grid) < _MANY_PROGRAMS or not (is_stock or (source.kind, axes) == ("pointwise", ["x"])):
        return config
    lanes = math.prod(config.get(name, size) for name, size in source.limits.size_hints.items())
    for axis in axes:
        name, size = f"{axis.upper()}BLOCK", values.get(f"{axis}numel", 1)
        is_masked = is_stock and f"{axis}mask = {axis}index < {axis}numel\n" in source.text
        largest = max(size & -size, min(size, source.limits.largest_blocks[name]) * is_masked)
        while lanes < _QUICK_LANES and 2 * config[name] <= largest:
            config[name], lanes = 2 * config[name], 2 * lanes
    return config


def _settings(value: Any, name: str) -> dict[str, Any]:
    if hasattr(value, "all_kwargs"):
        return config_dict(value)
    if not isinstance(value, Mapping):
        raise ToolkitError(f"The config of {name} is a {type(value).__name__}. Give a dict such as {{'XBLOCK': 128}}.")
    return dict(value)
