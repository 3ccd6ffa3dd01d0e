"""The launch configs that a generated kernel can take."""

from collections.abc import Mapping
from dataclasses import dataclass

from toolkit.kernels.templates import Geometry
from toolkit.records.tuning import Config

# The keys of a config that go to Triton's compiler, and not to the kernel.
OPTIONS = ("num_warps", "num_stages", "maxnreg", "waves_per_eu")


@dataclass(frozen=True)
class ConfigLimits:
    """What a kernel's space of configs follows from. `size_hints` and the bounds on blocks go by config key.

    `proposed` are Inductor's own candidates. With `order_is_fixed`, a sum must be added up as Inductor's config does.
    """

    category: str
    parameters: tuple[str, ...]
    proposed: tuple[Config, ...]
    size_hints: dict[str, int]
    largest_blocks: dict[str, int]
    smallest_blocks: dict[str, int]
    wants_one_element_a_thread: bool
    order_is_fixed: bool
    grid_is_fixed_by_config: bool
    geometry: Geometry | None
    warp_size: int
    is_amd: bool

    def why_illegal(self, config: Config) -> str:
        """Why the kernel would be wrong, or not build, under a config; "" if it is fine. Guards loaded configs."""
        blocks = self.geometry.blocks if self.geometry else {}
        if self.category == "hand-written":
            own = [{k: v for k, v in c.items() if k not in OPTIONS} for c in (*self.proposed, config)]
            if own[-1] not in own[:-1]:
                return "it is not one of the kernel's own configs"
            config = {name: value for name, value in config.items() if name in OPTIONS}
        elif (needed := self.proposed[0].keys() - {"num_stages", *blocks}) - config.keys():
            return f"it lacks {min(needed - config.keys())}"
        for name, value in config.items():
            if name not in (*self.parameters, *blocks, *OPTIONS):
                return f"the kernel has no parameter {name!r:.40}"
            if type(value) is not int or not 0 <= value <= 1 << 20:
                return f"{name} must be a whole number from 0 to 2**20"
            if ("BLOCK" in name or name == "num_warps") and value.bit_count() != 1:
                return f"{name} must be a power of two"
            if value > self.largest_blocks.get(name, value):
                return f"{name} may be at most {self.largest_blocks[name]}: Inductor leaves out masks on that promise"
            if value < self.smallest_blocks.get(name, 0):
                return f"{name} must be at least {self.smallest_blocks[name]} in this kernel"
        return self._why_illegal_together(config)  # type: ignore[arg-type]

    def _why_illegal_together(self, config: Mapping[str, int]) -> str:
        if config.get("num_warps", 1) * self.warp_size > 1024:
            return "a block has at most 1,024 threads"
        for name in ("RSPLIT_SIZE", "RSPLIT", *(["XBLOCK"] if self.category == "cooperative reduction" else [])):
            if name in config and config[name] not in [proposed.get(name) for proposed in self.proposed]:
                return f"{name} is tied to the size of the kernel's workspace"
        if config.get("RSPLIT_SIZE", 0) % config.get("XBLOCK", 1):
            return "XBLOCK must divide RSPLIT_SIZE"
        if not self.geometry or not self.geometry.blocks.keys() & config.keys():
            return ""
        facts = self.geometry.facts
        if not self.geometry.blocks.keys() <= config.keys() or not config.get("GROUP_M", 1):
            return "it must set all of the template's blocks, or none"
        if facts.get("EVEN_K") and facts["K"] % config["BLOCK_K"]:
            return "BLOCK_K must divide K, as this kernel has no mask along K"
        for name in self.geometry.blocks if self.geometry.family != "matmul" else ():
            rows = name.startswith("BLOCK_M")
            length, sparse = (
                (facts["Q_LEN"], "SPARSE_Q_BLOCK_SIZE") if rows else (facts["KV_LEN"], "SPARSE_KV_BLOCK_SIZE")
            )
            if facts.get(sparse, 0) % config[name] or (facts.get("IS_DIVISIBLE") and length % config[name]):
                return f"{name} must divide the block mask's blocks, and a length that the kernel does not mask"
        if "BLOCK_M1" in config and (
            config["BLOCK_N1"] % config["BLOCK_M1"] or config["BLOCK_M2"] % config["BLOCK_N2"]
        ):
            return "BLOCK_M1 must divide BLOCK_N1, and BLOCK_N2 must divide BLOCK_M2"
        return ""
