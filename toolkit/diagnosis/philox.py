"""The random numbers that Inductor's Triton kernels draw from a seed, in plain torch ops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def _words(seed: Tensor, count: int) -> list[Tensor]:
    """Philox 4x32 with 10 rounds (Salmon et al., 2011), for the counters 0 to count - 1."""
    key = [int(seed) & _LOW, int(seed) >> 32 & _LOW]
    counter = torch.arange(count, device=seed.device)
    a, b, c, d = counter, *[torch.zeros_like(counter)] * 3
    for _ in range(10):
        left, right = c * 0xCD9E8D57, a * 0xD2511F53  # int64 wraps, and keeps all 64 bits
        a, b, c, d = (left >> 32 & _LOW) ^ b ^ key[0], left & _LOW, (right >> 32 & _LOW) ^ d ^ key[1], right & _LOW
        key = [(key[0] + 0x9E3779B9) & _LOW, (key[1] + 0xBB67AE85) & _LOW]
    return [a, b, c, d]


def floats(size: Sequence[int], seed: Tensor, mode: str, four_at_once: bool) -> Tensor:
    """`mode` is "rand" or "randn". With `four_at_once`, a counter gives four neighbours their numbers."""
    count = math.prod(size)
    four_at_once &= count > 2  # a kernel whose block is smaller than four draws one at a time
    words = _words(seed, -(-count // 4) if four_at_once else count)[: 4 if four_at_once else 2]
    values = [torch.minimum(word, _LOW - word).float() * 4.6566127342e-10 for word in words]
    if mode == "randn":  # Box and Muller's transform
        pairs = [(u.clamp(min=1e-7).log().mul(-2).sqrt(), math.tau * v) for u, v in (values[:2], values[-2:])]
        values = [radius * wave(angle) for radius, angle in pairs for wave in (torch.cos, torch.sin)]
    return (torch.stack(values, 1).flatten()[:count] if four_at_once else values[0]).view(tuple(size))


def integers(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    lower, upper = (word.cpu().numpy().astype("uint64") for word in _words(seed, math.prod(size))[:2])
    drawn = ((upper << 32 | lower) % (high - low)).astype("int64") + low  # torch has no remainder of uint64
    return torch.from_numpy(drawn).to(seed.device).view(tuple(size))
