"""`tk.register`: a lowering in Inductor's own IR, for an op that exists already."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from toolkit._seam.inductor.lowering import overrides, result_checks
from toolkit.errors import ToolkitError
from toolkit.lowering.errors import DefinitionError, Line, is_users, placed, raising_line

_current: dict[Any, "Registration"] = {}


class Registration:
    """A lowering that is in force until `.remove()`, or the end of a `with` block. Calling it calls the function."""

    def __init__(self, overloads: list[Any], function: Callable[..., Any]) -> None:
        self.overloads, self.function = tuple(overloads), function
        self.__doc__ = function.__doc__
        for overload in overloads:
            overrides.install(overload, self._checked(overload))
            _current[overload] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _checked(self, overload: Any) -> Callable[..., Any]:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        start = Line(code.co_filename, code.co_firstlineno) if code and is_users(code.co_filename) else None

        def lower(*args: Any, **kwargs: Any) -> Any:
            try:
                with result_checks.no_branching_on_values(is_users):
                    result = self._call(overload, args, kwargs)
                    problem, line = (
                        result_checks.mismatch(result, result_checks.promised(overload, args, kwargs)),
                        start,
                    )
            except GuardOnDataDependentSymNode:
                raise
            except Exception as error:
                problem = str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {error!s:.300}"
                line = raising_line(error) or start
            if problem is not None:
                raise DefinitionError(placed(f"The lowering of {overload}", line, problem))
            return result

        lower.__module__, lower.__qualname__ = self.function.__module__, getattr(self.function, "__qualname__", "lower")
        lower.__name__ = lower.__qualname__.rpartition(".")[2]
        return lower

    def _call(self, overload: Any, args: Any, kwargs: Any) -> Any:
        """Pass every argument of the schema, or if the function does not take them all, those of the call."""
        full_args, full_kwargs = result_checks.bound_arguments(overload, args, kwargs)
        try:
            inspect.signature(self.function).bind(*full_args, **full_kwargs)
        except (TypeError, ValueError):
            return self.function(*args, **kwargs)
        return self.function(*full_args, **full_kwargs)

    @property
    def active(self) -> bool:
        """Whether it is neither removed nor replaced."""
        return any(_current.get(overload) is self for overload in self.overloads)

    def remove(self) -> None:
        """Give the op back to Inductor. If a later registration has replaced this one, that one stays."""
        for overload in self.overloads:
            if _current.get(overload) is self:
                del _current[overload]
                overrides.remove(overload)

    def __enter__(self) -> "Registration":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<lowering of {', '.join(map(str, self.overloads))}{'' if self.active else ', no longer in force'}>"


def register(op: Any, function: Callable[..., Any] | None = None) -> Any:
    """Lower `op` with a function written in Inductor's IR. It replaces any earlier lowering, in every cache too.

    `op` is an overload, a packet such as `torch.ops.aten.gelu`, or a `custom_op`. The function gets the op's
    arguments with no promotion or broadcasting, and its result is checked against the op's fake.

    >>> @tk.register(torch.ops.mylib.double)
    ... def double_lowering(x):
    ...     return make_pointwise(lambda v: ops.add(v, v))(x)
    >>> double_lowering.remove()
    """
    if (overloads := overrides.overloads(op)) is None:
        name = getattr(op, "__name__", "tanh")
        raise DefinitionError(
            f"tk.register takes an op, such as torch.ops.aten.{name if name.isidentifier() else 'tanh'} or a "
            f"custom_op, not {op!r:.60}. To swap a Python function in a model, use tk.substitute."
        )
    reachable = [overload for overload in overloads if overrides.why_unreachable(overload) is None]
    if not reachable:
        reason = overrides.why_unreachable(overloads[0]) if overloads else "it has no overload that returns a tensor"
        raise DefinitionError(
            f"A lowering of {op} would never be called: {reason}. "
            "Register the ops that it becomes, which tk.inspect lists, or swap it with tk.substitute."
        )

    def decorate(function: Callable[..., Any]) -> Registration:
        if not callable(function):
            raise DefinitionError(f"The lowering of {op} must be a function, not {function!r:.40}.")
        return Registration(reachable, function.function if isinstance(function, Registration) else function)

    return decorate if function is None else decorate(function)
