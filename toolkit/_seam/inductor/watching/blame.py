"""Where in a graph Inductor was when it raised, read from the frames of the traceback."""

import traceback
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._inductor import ir, pattern_matcher, scheduler


def nodes_at(error: BaseException) -> Iterator[fx.Node]:
    """The FX nodes that Inductor's frames were working on, innermost frame first."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith("torch._inductor"):
            for value in frame.f_locals.values():
                yield from _nodes_of(value)


def _nodes_of(value: Any) -> Iterator[fx.Node]:
    kind = type(value)  # `isinstance` would ask the value, and some of Inductor's locals answer by tracing
    if issubclass(kind, fx.Node):
        yield value
    elif issubclass(kind, pattern_matcher.Match):
        yield from reversed(value.nodes)
    elif issubclass(kind, scheduler.BaseSchedulerNode):  # it may have failed while it was being built
        for part in getattr(value, "snodes", [value]):
            yield from _nodes_of(getattr(part, "node", None))
    elif issubclass(kind, ir.Operation):  # of the nodes that it inlines, the last is the one that it computes
        yield from sorted(getattr(value, "origins", ()), reverse=True)
