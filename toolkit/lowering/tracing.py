"""The state of one trace: the masks around the expression that is being built."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from toolkit.lowering.errors import DefinitionError, Line, with_placed_errors
from toolkit.lowering.ir import Expr

T = TypeVar("T")
_scope: ContextVar[tuple[Expr, ...] | None] = ContextVar("toolkit_scope", default=None)


def is_tracing() -> bool:
    """Whether a definition is running."""
    return _scope.get() is not None


def scope() -> tuple[Expr, ...]:
    """The conditions of the `ops.masked` calls that are running, outermost first."""
    conditions = _scope.get()
    if conditions is None:
        raise DefinitionError("This works only while a definition runs. Use it under @tk.define or @tk.pointwise.")
    return conditions


@contextmanager
def under(conditions: tuple[Expr, ...]) -> Iterator[None]:
    """Build expressions that matter only where all `conditions` hold."""
    token = _scope.set(conditions)
    try:
        yield
    finally:
        _scope.reset(token)


def run(name: str, build: Callable[[], T], start: Line | None = None) -> T:
    """Call `build` as a trace of the op `name`."""
    with under(()):
        return with_placed_errors(name, build, start)
