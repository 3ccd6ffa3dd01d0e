"""Inductor's heuristics, with other answers on splitting reductions and on choosing templates."""

from collections.abc import Mapping
from typing import Any

from torch._inductor import config
from torch._inductor.choices import InductorChoices


class Choices(InductorChoices):
    """See `plan.Heuristics`. With `matmuls`, max-autotune has one candidate for a template, and times nothing."""

    def __init__(self, split_scale: float, matmuls: Mapping[Any, Mapping[str, Any]] | None) -> None:
        super().__init__()
        self.split_scale, self.matmuls = split_scale, matmuls

    def reduction_split_factor(self, device: Any, length: int, results: int, *args: Any, **kwargs: Any) -> int:
        factor = super().reduction_split_factor(device, length, results, *args, **kwargs)
        if self.split_scale == 1 or not (factor > 1 or (results <= 1024 and length >= 4096)):
            return factor
        scaled = int(factor * self.split_scale)
        return max(1, min(scaled, length // 64) if self.split_scale > 1 else scaled)

    def get_flex_attention_fwd_configs(self, *args: Any, **kwargs: Any) -> Any:
        with config.patch(max_autotune=config.max_autotune and self.matmuls is None):
            return super().get_flex_attention_fwd_configs(*args, **kwargs)

    def get_flex_attention_bwd_configs(self, *args: Any, **kwargs: Any) -> Any:
        with config.patch(max_autotune=config.max_autotune and self.matmuls is None):
            return super().get_flex_attention_bwd_configs(*args, **kwargs)

    def _finalize_template_configs(self, choices: Any, inputs: Any, *args: Any, **kwargs: Any) -> list[Any]:
        candidates = super()._finalize_template_configs(choices, inputs, *args, **kwargs)
        if self.matmuls is None or not hasattr(inputs, "mnk_hinted"):  # the inputs of a convolution have none
            return candidates
        if picked := self.matmuls.get(tuple(inputs.mnk_hinted())):
            return [c for c in candidates if picked.items() <= c.params.to_kwargs().items()][:1] or candidates
        return [c for c in candidates if c.template.uid.startswith("aten::")][:1] or candidates
