"""Inductor's options that may speed a whole step up. Each costs a compilation, so its launches must point to it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toolkit.records.target import Target

CUDA_GRAPHS = "cuda_graphs"
_SHORT_US = 8.0  # a launch that is timed between two events takes about 4 µs at the least


@dataclass(frozen=True)
class Setting:
    """`stake_us` is about the most that it could gain, from the kind and the time of each launch."""

    options: Mapping[str, Any]
    stake_us: Callable[[Sequence[tuple[str, float]], Target], float]


def _short_pointwise(launches: Sequence[tuple[str, float]], target: Target) -> float:
    return 2.0 * sum(kind == "pointwise" and time_us < _SHORT_US for kind, time_us in launches)


def _launch_gaps(launches: Sequence[tuple[str, float]], target: Target) -> float:
    return 1.0 * len(launches) * (not target.is_amd and target.capability >= (9, 0))


SETTINGS = {
    "combo_kernels": Setting({"combo_kernels": True}, _short_pointwise),
    "pdl": Setting({"triton.enable_pdl": True}, _launch_gaps),
}


def promising(
    launches: Sequence[tuple[str, float]], target: Target, step_us: float, own: Mapping[str, Any]
) -> list[str]:
    """Those with 1% of the step at stake, the most first. An option that the user has set stays as it is."""
    stakes = {name: each.stake_us(launches, target) for name, each in SETTINGS.items() if not each.options.keys() & own}
    return sorted((name for name in stakes if stakes[name] >= step_us / 100), key=lambda name: -stakes[name])


def options_of(changes: Sequence[str]) -> dict[str, Any]:
    return {key: value for name in changes if name in SETTINGS for key, value in SETTINGS[name].options.items()}
