"""The launch configs worth trying for a kernel that Inductor generated."""

import math
from collections.abc import Mapping, Sequence

from toolkit.autotune.rewrites.seeds import powers
from toolkit.autotune.space import Axes, product
from toolkit.kernels.limits import OPTIONS, ConfigLimits
from toolkit.kernels.templates import Geometry
from toolkit.records.tuning import Config, Value

# Beyond these, a thread's share of a tile is slow to compile, and on no recorded landscape is it worth 1%.
_MOST_ELEMENTS_A_THREAD, _MOST_IN_WHOLE_ROWS, _MOST_IN_ONE_ROW, _MOST_ACCUMULATORS = 32, 64, 128, 256
_SMALL_PROBLEM = 1 << 20


def candidates(limits: ConfigLimits, default: Config, own_axes: Axes, users_axes: Axes) -> list[Config]:
    """Likely configs first. `own_axes` come from a rewrite; `users_axes` hold, where the kernel has that parameter."""
    if limits.order_is_fixed:
        return [default]
    if limits.grid_is_fixed_by_config:
        return list(limits.proposed)
    wanted = {name: values for name, values in users_axes.items() if name in default or name in OPTIONS}
    axes = {**{name: [value] for name, value in default.items()}, **_axes(limits, default), **wanted, **own_axes}
    configs: list[Config] = [{name: value for name, value in c.items() if value is not None} for c in product(axes)]
    if wanted.keys() >= {"num_warps", *(name for name in default if "BLOCK" in name)}:
        return configs
    # A value that the user named, and that cannot work, stays in to be reported with its reason.
    usable = [
        c for c in configs if (wanted and limits.why_illegal(c)) or (not limits.why_illegal(c) and _sensible(limits, c))
    ]
    return sorted(usable, key=lambda config: _oddness(limits, config))


def _axes(limits: ConfigLimits, default: Config) -> Mapping[str, Sequence[Value]]:
    if limits.geometry and limits.geometry.blocks.keys() <= default.keys():
        return _template_axes(limits.geometry)
    axes: dict[str, Sequence[Value]] = {"num_warps": powers(1, 1024 // limits.warp_size)}
    if limits.category in ("template", "hand-written"):
        return {"num_warps": [2, 4, 8, 16], "num_stages": [1, 2, 3, 4, 5]}
    for name in default.keys() & limits.size_hints.keys() & limits.largest_blocks.keys():
        largest = min(limits.size_hints[name], limits.largest_blocks[name])
        axes[name] = powers(smallest := limits.smallest_blocks.get(name, 1), max(largest, smallest))
    if limits.category == "cooperative reduction":
        axes.pop("XBLOCK", None)  # its blocks wait for each other, so their number is Inductor's to set
    if "NUM_STAGES" in default:
        axes["NUM_STAGES"] = [1, 2, 3]
    if limits.is_amd:
        axes["waves_per_eu"] = [None, 2, 4]
    return axes


def _template_axes(geometry: Geometry) -> Mapping[str, Sequence[Value]]:
    if geometry.family != "matmul":
        return {
            **{name: [16, 32, 64, 128] for name in geometry.blocks},
            "num_warps": [4, 8],
            "num_stages": [1, 2, 3, 4],
        }
    blocks = {f"BLOCK_{size}": powers(16, min(2 * max(geometry.facts[size], 16) - 1, 256)) for size in "MNK"}
    return {**blocks, "num_warps": [2, 4, 8], "num_stages": [2, 3, 4, 5]}


def _tile(limits: ConfigLimits, config: Config) -> int:
    """The elements that one block holds at a time. A persistent reduction holds its whole row."""
    if limits.geometry:
        names = ("BLOCK_M1", "BLOCK_N1") if "BLOCK_M1" in config else ("BLOCK_M", "BLOCK_N")
        return math.prod(int(config.get(name) or 1) for name in names)
    sizes = limits.size_hints
    return math.prod(int(config.get(name) or (size if name.startswith("R") else 1)) for name, size in sizes.items())


def _elements_a_thread(limits: ConfigLimits, config: Config) -> float:
    return _tile(limits, config) / (limits.warp_size * int(config["num_warps"] or 1))


def _sensible(limits: ConfigLimits, config: Config) -> bool:
    share = _elements_a_thread(limits, config)
    if limits.geometry and "BLOCK_M1" in config:  # as in Inductor's own list, the two passes mirror each other
        return share >= 1 and (config["BLOCK_M1"], config["BLOCK_N1"]) == (config["BLOCK_N2"], config["BLOCK_M2"])
    if limits.geometry:
        return 2 <= share <= _MOST_ACCUMULATORS
    if not limits.size_hints:
        return True
    total = math.prod(limits.size_hints.values())
    if total <= _SMALL_PROBLEM or limits.wants_one_element_a_thread:
        enough = share >= 1 or (config["num_warps"] == 1 and _tile(limits, config) >= min(total, 16))
    else:
        enough = share >= 2 and _tile(limits, config) >= 128
    whole_row = any(n.startswith("R") and config.get(n, size) == size for n, size in limits.size_hints.items())
    in_rows = _MOST_IN_ONE_ROW if config.get("XBLOCK") == 1 else _MOST_IN_WHOLE_ROWS
    return enough and share <= (in_rows if whole_row else _MOST_ELEMENTS_A_THREAD)


def _oddness(limits: ConfigLimits, config: Config) -> float:
    if limits.why_illegal(config):
        return math.inf
    usual = 64 if limits.geometry else 8
    return abs(math.log2(_elements_a_thread(limits, config) / usual)) + abs(
        math.log2(int(config["num_warps"] or 1) / 4)
    )
