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
        given = 0 if given == "valid" else given
        pair = [*given] if isinstance(given, (tuple, list)) else [given]
        if not all(isinstance(each, int) for each in pair):
            return None
        setattr(call, name, (pair[0], pair[-1]))
    return call if isinstance(call.groups, int) else None
