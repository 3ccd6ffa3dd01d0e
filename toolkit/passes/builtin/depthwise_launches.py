"""The tiles and grids of the depthwise kernels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from toolkit._seam.dynamo.fake_tensors import hint
from toolkit._seam.inductor.kernel_calls import launched, stored
from toolkit.passes.builtin import depthwise_kernels as kernels
from toolkit.passes.builtin.launching import configured, divided_up

_THREADS = 64


class Tile(NamedTuple):
    """What a thread owns, and the number of threads that keeps a large GPU busy."""

    columns: int
    vector: int
    threads: int


def _tile(taps: Tensor, width: int, stride: int, kind: str) -> Tile:
    """Chosen by timing windows of 3, 5 and 7 on an H200. The larger a window, the fewer channels fit in registers."""
    size, channels = taps.size(0) * taps.size(1), taps.size(2)
    if size > 25 or (size > 9 and kind == "transposed"):
        columns, vector, threads = 4, 2, 35_000
    elif size > 9:  # a tile costs its own columns, and about two more for those that it shares
        columns, vector, threads = min((7, 6, 5, 4), key=lambda each: divided_up(width, each) * (each + 2)), 2, 35_000
    elif kind == "weight":
        columns, vector, threads = (4, 4, 35_000) if stride == 1 else (4, 2, 70_000)
    else:
        columns, vector, threads = (2, 4, 70_000) if kind == "forward" and stride == 2 else (4, 4, 140_000)
    return Tile(columns, math.gcd(vector, channels), threads)


def channels_last(images: Tensor) -> Tensor:
    return stored(images.contiguous(memory_format=torch.channels_last))


def _pixels(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).contiguous()


def _constants(taps: Tensor, padding: list[int], tile: Tile, *tensors: Tensor) -> dict[str, Any]:
    is_small = all(statically_known_true(each.numel() < 2**30) for each in tensors)
    sizes = {"KH": taps.size(0), "KW": taps.size(1), "C": taps.size(2), "PH": padding[0], "PW": padding[1]}
    tiling = {"COLUMNS": tile.columns, "VECTOR": tile.vector, "THREADS": _THREADS}
    return {**sizes, **tiling, "IS_LARGE": not is_small}


def _sizes(x: Tensor, out: Tensor) -> dict[str, Any]:
    names = "images", "height", "width", "out_height", "out_width"
    return dict(zip(names, (*x.shape[:3], *out.shape[1:3]), strict=True))


def _strips(steps: Any, threads: Any, tile: Tile, least: int) -> int:
    """More strips give more threads, but each repeats the rows that it shares with the next."""
    return max(1, min(round(tile.threads / hint(threads)), hint(steps) // least, 1024))


def _launch(kernel: Any, threads: Any, strips: int, out: Tensor, arguments: dict[str, Any]) -> Tensor:
    grid = divided_up(threads, _THREADS), strips
    return launched(configured(kernel, _THREADS // 32, 1), grid, {"out": out}, **arguments)[0]


def _slide(
    x: Tensor, weight: Tensor, bias: Tensor | None, size: Any, padding: list[int], down: int, up: int, **fused: Any
) -> Tensor:
    x, taps = _pixels(x), weight[:, 0].permute(1, 2, 0).contiguous()
    out = x.new_empty(x.size(0), *size, taps.size(2))
    tile = _tile(taps, hint(size[1]), down * up, "transposed" if up > 1 else "forward")
    threads = x.size(0) * divided_up(size[1], tile.columns) * (taps.size(2) // tile.vector)
    steps = divided_up(size[0], up)
    strips = _strips(steps, threads, tile, taps.size(0))
    arguments = {"x": x, "weight": taps, "bias": None if bias is None else bias.contiguous(), **_sizes(x, out)}
    arguments |= {"strip": divided_up(steps, strips), "DOWN": down, "UP": up, **_constants(taps, padding, tile, x, out)}
    arguments |= {"norm": None, "BEFORE": 0, "AFTER": 0, **fused}
    out = _launch(kernels.depthwise_window, threads, strips, out, arguments)
    return out.permute(0, 3, 1, 2)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: list[int], **fused: Any) -> Tensor:
    size = [(x.size(2 + axis) + 2 * padding[axis] - weight.size(2 + axis)) // stride + 1 for axis in (0, 1)]
    return _slide(x, weight, bias, size, padding, stride, 1, **fused)


def depthwise_input_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int, padding: list[int]) -> Tensor:
    """Of `x` it takes only the size."""
    padding = [weight.size(2 + axis) - 1 - padding[axis] for axis in (0, 1)]
    return _slide(gradient, weight.flip(2, 3), None, x.shape[2:], padding, 1, stride)


def depthwise_weight_gradient(gradient: Tensor, x: Tensor, weight: Tensor, stride: int, padding: list[int]) -> Tensor:
    """Of `weight` it takes only the size. There are no atomics, so the result is the same in every run."""
    gradient, x, taps = _pixels(gradient), _pixels(x), weight[:, 0].permute(1, 2, 0)
    tile = _tile(taps, hint(gradient.size(2)), stride, "weight")
    tiles = divided_up(gradient.size(2), tile.columns)
    steps = divided_up(x.size(1) + padding[0], stride) - padding[0] // stride
    threads, images = tiles * (taps.size(2) // tile.vector), hint(x.size(0))
    groups = divided_up(images, max(1, round(images * hint(threads) / tile.threads)))
    strips = _strips(steps, groups * threads, tile, taps.size(0))
    parts = x.new_empty(strips * groups * tiles, *taps.shape, dtype=torch.float32)
    arguments = {"x": x, "gradient": gradient, **_sizes(x, gradient), "strip": divided_up(steps, strips)}
    arguments |= {"groups": groups, "DOWN": stride, **_constants(taps, padding, tile, x, gradient, parts)}
    parts = _launch(kernels.depthwise_weight_sums, groups * threads, strips, parts, arguments)
    return parts.sum(0).permute(2, 0, 1)[:, None].to(weight.dtype)
