"""Reading a call of `conv2d`, for the passes that change one."""

from types import SimpleNamespace
from typing import Any

from toolkit.passes.reading import arguments, value


def convolution(node: Any) -> SimpleNamespace | None:
    """The arguments of a batched `conv2d` of floats, with its stride, padding and dilation as pairs of ints."""
    call = arguments(node, "conv2d")
    if call is None or value(node).ndim != 4 or not value(node).is_floating_point():
        return None
    for name in ("stride", "padding", "dilation"):
        given = getattr(call, name)
        if (both := pair(0 if given == "valid" else given)) is None:
            return None
        setattr(call, name, both)
    return call if isinstance(call.groups, int) else None


def pair(given: Any) -> tuple[int, int] | None:
    """A setting for both axes of an image, unless it is symbolic."""
    each = [*given] if isinstance(given, (tuple, list)) else [given]
    return (each[0], each[-1]) if all(isinstance(n, int) for n in each) else None
