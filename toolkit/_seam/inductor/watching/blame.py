"""Where in a graph Inductor was when it raised, read from the frames of the traceback."""

import traceback
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._inductor import ir, pattern_matcher, scheduler

from toolkit._seam.inductor.watching import origins


def failing_node(error: BaseException) -> fx.Node | None:
    """The ATen node that the innermost of Inductor's frames was working on, if it came from a line of Python."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith("torch._inductor"):
            for value in frame.f_locals.values():
                for node in _nodes_of(value):
                    if origins.frames_of(node):
                        return node
    return None


def _nodes_of(value: Any) -> Iterator[fx.Node]:
    kind = type(value)  # `isinstance` would ask the value, and some of Inductor's locals answer by tracing
    if issubclass(kind, fx.Node):
        yield value
    elif issubclass(kind, pattern_matcher.Match):
        yield from reversed(value.nodes)
    elif issubclass(kind, scheduler.BaseSchedulerNode):
        for part in getattr(value, "snodes", [value]):
            yield from _nodes_of(getattr(part, "node", None))
    elif issubclass(kind, ir.Operation):  # of the nodes that it inlines, the last is the one that it computes
        yield from sorted(getattr(value, "origins", ()), key=lambda node: node._sort_key, reverse=True)
