"""triton.Config to and from a plain dict."""

from collections.abc import Mapping
from typing import Any

import triton

# The fields of triton.Config that are no arguments of the kernel.
CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")


def config_dict(config: Any) -> dict[str, Any]:
    """A triton.Config as {"XBLOCK": 256, "num_warps": 4, "num_stages": 1}."""
    values = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    if config.num_ctas != 1:
        values["num_ctas"] = config.num_ctas
    if config.maxnreg is not None:
        values["maxnreg"] = config.maxnreg
    return values


def as_config(config: Any) -> Any:
    """A triton.Config from itself or from its `config_dict`."""
    if not isinstance(config, Mapping):
        return config
    options = {name: config[name] for name in CONFIG_OPTIONS if name in config}
    return triton.Config({k: v for k, v in config.items() if k not in options}, **{"num_stages": 1, **options})
