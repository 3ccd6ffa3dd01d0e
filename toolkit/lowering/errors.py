"""Errors about an op, each placed at the line of the user's definition that caused it."""

import functools
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from toolkit.errors import ToolkitError

_PACKAGE = Path(__file__).parent.parent
_FOLDERS = (_PACKAGE / "lowering", _PACKAGE / "_seam", Path(torch.__file__).parent)
_NOT_THE_USERS = (*(f"{folder}{os.sep}" for folder in _FOLDERS), str(_PACKAGE / "ops.py"), "<frozen")


class DefinitionError(ToolkitError):
    """A definition cannot be made into an op, or the op cannot take these arguments."""


class BoundsError(ToolkitError, IndexError):
    """An op indexed outside a tensor, or its data failed an `ops.check`."""


class Line(NamedTuple):
    """A line of the user's source."""

    file: str
    number: int


def is_users(file: str) -> bool:
    """Whether a source file is neither torch's nor the language's own."""
    return not file.startswith(_NOT_THE_USERS)


def _first_of_the_users(stack: Iterable[tuple[FrameType, int]]) -> Line | None:
    return next((Line(f.f_code.co_filename, number) for f, number in stack if is_users(f.f_code.co_filename)), None)


def current_line() -> Line | None:
    """The innermost line of the user's that is running."""
    return _first_of_the_users(traceback.walk_stack(sys._getframe(1)))


def raising_line(error: BaseException) -> Line | None:
    """The innermost line of the user's that `error` passed through."""
    return _first_of_the_users(reversed(list(traceback.walk_tb(error.__traceback__))))


def first_line(function: Any) -> Line | None:
    """Where a Python function starts."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and Line(code.co_filename, code.co_firstlineno)


def placed(op: str, line: Line | None, message: str) -> str:
    """`message` after the op's name, with the user's line quoted below it."""
    if line is None or Path(line.file).parent == _PACKAGE / "library":
        return f"{op}: {message}"
    name = Path(line.file).name
    in_cell = name.removesuffix(".py").isdigit() or name.startswith("<")  # a cell's file name means nothing to its user
    place = f"line {line.number}" if in_cell else f"{name}:{line.number}"
    return f"{op}: {message}\n  {place}: {linecache.getline(*line).strip()}".removesuffix(": ")


def with_placed_errors(op: str, run: Callable[[], Any], start: Line | None = None) -> Any:
    """Call `run`. Whatever it raises becomes a few lines that name the op and the user's line, or else `start`."""
    try:
        return run()
    except GuardOnDataDependentSymNode:
        raise  # Dynamo turns it into a graph break
    except Exception as error:
        reason = str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {error!s:.300}"
        message = placed(op, raising_line(error) or start, reason)
    raise DefinitionError(message)


def raising_as(kind: type[Exception], function: Callable[..., Any], when: Callable[[], bool] = lambda: True) -> Any:
    """`function`, with its toolkit errors raised as a `kind` that the compiler passes on unwrapped."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except ToolkitError as error:
            if not when():
                raise
            message = str(error)
        raise kind(message)

    return wrapper
