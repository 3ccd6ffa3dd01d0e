"""The FX nodes of calls: their fake values, and what Inductor and `tk.inspect` print of them."""

import linecache
import string
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

from torch.fx import Node

from toolkit.lowering.errors import Line

_PLAIN = string.ascii_letters + string.digits + " %()[]{}<>=.,:_+-"


def example(value: Any) -> Any:
    """The fake tensor or number that Dynamo recorded for a node. Anything else stands for itself."""
    return value.meta.get("example_value", value) if isinstance(value, Node) else value


def has_special_text(args: Iterable[Any]) -> bool:
    """Whether an argument is a string that would need escaping in generated code."""
    return any(isinstance(arg, str) and not set(arg).issubset(_PLAIN) for arg in args)


def quote_text(node: Any) -> None:
    """Inductor pastes a node's arguments, unescaped, into comments, some of which are inside string literals."""
    if has_special_text([*node.args, *node.kwargs.values()]):
        line = quote(Node.format_node(node) or "", safe=_PLAIN, errors="backslashreplace")
        node.format_node = lambda *args, **kwargs: line


def add_outermost_frame(node: Node, name: str, line: Line | None) -> None:
    """An op that is compiled by itself has no caller of the user's, so findings point at its definition."""
    if line is not None and node.stack_trace:
        frame = f'  File "{line.file}", line {line.number}, in {name}\n    {linecache.getline(*line).strip()}\n'
        node.stack_trace = frame + node.stack_trace.removeprefix(frame)
