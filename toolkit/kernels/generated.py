"""A kernel that Inductor generated, in a form that any process can describe, compile and launch."""

import ast
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from toolkit._seam.inductor import autotuners
from toolkit.digests import digest_of_text
from toolkit.kernels import templates
from toolkit.kernels.limits import ConfigLimits
from toolkit.kernels.source import KernelSource
from toolkit.records.tuning import Config
from toolkit.triton_configs import config_dict

_CATEGORIES = {"fixed_config": "cooperative reduction", "user_autotune": "hand-written", "foreach": "template"}


class GeneratedKernel(KernelSource):
    """Its text is run, so it never comes from a saved file. Get one with `generated_kernel` or `of`."""

    @staticmethod
    def of(autotuner: Any) -> "GeneratedKernel":
        """From the object that Inductor's wrapper launches."""
        return generated_kernel(autotuners.module_source(autotuner), autotuners.name_of(autotuner))

    def __reduce__(self) -> tuple[Any, ...]:
        return generated_kernel, (self.text, self.name)

    def with_text(self, text: str) -> "GeneratedKernel":
        return generated_kernel(text, self.name)

    @cached_property
    def autotuner(self) -> Any:
        """Inductor's object, with its candidate configs. It is never launched."""
        return autotuners.load(self.text, self.name)

    @cached_property
    def geometry(self) -> templates.Geometry | None:
        return templates.geometry(self.text) if self.kind == "template" else None

    @cached_property
    def key(self) -> str:
        """The same for the same code and signature, whatever the kernel's name, GPU or template blocks.

        Saved tunings know a kernel by it, so it must never change.
        """
        blocks = dict.fromkeys(self.geometry.blocks if self.geometry else (), 0)
        parts = []
        for node in KernelSource(templates.with_blocks(self.text, blocks), self.name).module.body:
            if isinstance(node, ast.FunctionDef):
                node.decorator_list = []
                parts.append(ast.unparse(node).replace(self.name, "kernel"))
            elif isinstance(node, (ast.Assign, ast.AnnAssign)):
                parts.append(ast.unparse(node))
        return digest_of_text("\n".join([*parts, *map(repr, autotuners.declarations(self.autotuner))]))

    @property
    def category(self) -> str:
        """The kind of kernel as a tuning names it, such as "persistent reduction"."""
        if self.meta("inductor_meta", "RSPLIT_SIZE"):
            return "mixed-order reduction"
        if self.meta("inductor_meta", "grid_type") == "CooperativeReductionGrid":
            return "cooperative reduction"
        return _CATEGORIES.get(self.kind, self.kind.replace("_", " "))

    @cached_property
    def limits(self) -> ConfigLimits:
        facts, category = autotuners.describe(self.autotuner), self.category
        smallest = dict(self.meta("inductor_meta", "tma_min_block_sizes") or {})
        if category == "split scan":  # its workspace is sized for blocks no smaller than this
            smallest["R0_BLOCK"] = self.meta("inductor_meta", "min_split_scan_rblock") or 256
        for name, key in (("XBLOCK", "min_xblock"), ("R0_BLOCK", "min_rblock")):
            smallest[name] = max(smallest.get(name, 1), self.meta("inductor_meta", key) or 1)
        deterministic = any(
            self.meta("inductor_meta", key) for key in ("deterministic", "are_deterministic_algorithms_enabled")
        )
        blocks = self.geometry.blocks if self.geometry else {}
        return ConfigLimits(
            category=category,
            parameters=facts.constexprs,
            proposed=tuple({**blocks, **config_dict(config)} for config in facts.configs),
            size_hints={f"{prefix.upper()}BLOCK": size for prefix, size in facts.size_hints.items()},
            largest_blocks=autotuners.largest_blocks(),
            smallest_blocks=smallest,
            wants_one_element_a_thread="AutotuneHint.ONE_ELEMENT_PER_THREAD" in facts.hints,
            order_is_fixed=deterministic and ("reduction" in category or "scan" in category),
            grid_is_fixed_by_config=self.meta("inductor_meta", "grid_type") == "PrecomputedGrid",
            geometry=self.geometry,
            warp_size=facts.warp_size,
            is_amd=not self.compute_capability,
        )

    @property
    def scratch(self) -> tuple[str, ...]:
        """The arguments whose contents may differ from one config to the next."""
        has_scratch = self.category in ("split scan", "cooperative reduction", "template")
        return tuple(name for name in self.parameters if has_scratch and name.startswith(("ws_ptr", "semaphores")))

    def configured(self, config: Config) -> tuple["GeneratedKernel", Config]:
        """The kernel with a template's blocks written into its text, and the rest of the config."""
        rest = self._without_blocks(config)
        if self.geometry is None or rest == config:
            return self, config
        blocks: Any = {name: config[name] for name in self.geometry.blocks}
        text = templates.with_programs(templates.with_blocks(self.text, blocks), self.geometry.programs(blocks))
        return self.with_text(text), rest

    def bind(self, config: Config, args: tuple[Any, ...]) -> tuple[dict[str, Any], tuple[int, int, int]]:
        """Each parameter's value by name, and the grid, for the arguments of one launch."""
        return autotuners.bind(self.autotuner, self._without_blocks(config), args)

    def compile(self, config: Config) -> Any:
        """Triton's CompiledKernel. Needs no GPU."""
        kernel, rest = self.configured(config)
        return autotuners.compile_config(kernel.autotuner, rest)

    def fixed(self, config: Config, device: int | None = None) -> Any:
        """Inductor's object for this one config, loaded on the GPU that the text names, or on `device`."""
        kernel, rest = self.configured(config)
        return autotuners.fixed_copy(kernel.autotuner, rest, device)

    def launcher(self, config: Config, device: int) -> Callable[..., object]:
        """`launch(*args, stream=)`: the function that Inductor's wrapper calls."""
        return self.fixed(config, device).run

    def _without_blocks(self, config: Config) -> Config:
        blocks = self.geometry.blocks if self.geometry else {}
        return {name: value for name, value in config.items() if name not in blocks}


@lru_cache(maxsize=512)
def generated_kernel(text: str, name: str) -> GeneratedKernel:
    """One object for each text, so that a kernel is parsed and loaded once in a process."""
    return GeneratedKernel(text, name)
