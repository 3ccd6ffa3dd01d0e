"""What torch calls its ops, its dtypes and a function's inputs."""

import re
from typing import Any

import torch
from torch.utils._dtype_abbrs import dtype_abbrs

_CONTAINERS = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


def op_name(target: Any) -> str:
    """'aten.add.Tensor', or a plain function's name."""
    if isinstance(target, (str, torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    name = getattr(target, "__name__", type(target).__name__)
    module = (getattr(target, "__module__", None) or "").lstrip("_").partition(".")[0]
    return f"{module}.{name}" if module in ("torch", "operator", "math") else name


def dtype_name(dtype: torch.dtype) -> str:
    """'bf16', as in torch's own printed graphs."""
    return dtype_abbrs.get(dtype, str(dtype))


def users_name(source: str) -> str:
    """Dynamo's `L['self']._modules['fc']._parameters['weight']` as self.fc.weight."""
    return _CONTAINERS.sub(r".\1", re.sub(r"\b[LG]\['([^']*)'\]", r"\1", source))
