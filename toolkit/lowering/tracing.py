"""The state of one trace: the masks and loops around the expression that is being built, and its random draws."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from toolkit.lowering.errors import DefinitionError, Line, with_placed_errors
from toolkit.lowering.ir import Array, Expr

T = TypeVar("T")
_scope: ContextVar[tuple[Expr, ...] | None] = ContextVar("toolkit_scope", default=None)
_axes: ContextVar[tuple[Expr, ...]] = ContextVar("toolkit_axes", default=())
_draws: ContextVar["Draws | None"] = ContextVar("toolkit_draws", default=None)


@dataclass
class Draws:
    """The input that holds a definition's seed, and how many random bits it has drawn for an element."""

    seed: Array | None
    count: int = 0

    def take(self, width: int) -> int:
        """Where the next draw starts, which is at a multiple of its width."""
        start = self.count + -self.count % width
        self.count = start + width
        return start


def is_tracing() -> bool:
    """Whether a definition is running."""
    return _scope.get() is not None


def scope() -> tuple[Expr, ...]:
    """The conditions of the `ops.masked` calls that are running, outermost first."""
    conditions = _scope.get()
    if conditions is None:
        raise DefinitionError("This works only while a definition runs. Use it under @tk.define or @tk.pointwise.")
    return conditions


def open_axes() -> tuple[Expr, ...]:
    """The indices of the element functions that are running, outermost first."""
    return _axes.get()


def draws() -> Draws:
    """Those of the definition that is running."""
    scope()
    if (found := _draws.get()) is None:
        raise DefinitionError("A backward that becomes part of another op's cannot draw random numbers.")
    return found


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def under(conditions: tuple[Expr, ...]) -> AbstractContextManager[object]:
    """Build expressions that matter only where all `conditions` hold."""
    return _setting(_scope, conditions)


def inside(axes: tuple[Expr, ...]) -> AbstractContextManager[object]:
    """Run an element function of these indices."""
    return _setting(_axes, (*_axes.get(), *axes))


def drawing(draws: Draws) -> AbstractContextManager[object]:
    """Run a definition, which may draw random numbers."""
    return _setting(_draws, draws)


def run(name: str, build: Callable[[], T], start: Line | None = None) -> T:
    """Call `build` as a trace of the op `name`."""
    with under(()), _setting(_axes, ()), _setting(_draws, None):
        return with_placed_errors(name, build, start)
