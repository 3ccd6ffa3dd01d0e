"""ATen's kernels that have no public name, as rivals in benchmarks."""

from collections.abc import Callable

import torch


def int4_linear(outputs: int, inputs: int, group_size: int, device: str = "cuda") -> Callable[..., torch.Tensor]:
    """ATen's int4 matmul, as a function of bfloat16 rows. Its weights are random, so only its time means anything."""
    codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
    packed = torch._convert_weight_to_int4pack(codes, 8)
    scales = torch.rand(inputs // group_size, outputs, 2, dtype=torch.bfloat16, device=device)
    return lambda x: torch._weight_int4pack_mm(x, packed, group_size, scales)
