"""`tk.register`: a lowering in Inductor's own IR, for an op that exists already."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_true

from toolkit._seam.dynamo import eviction, frames
from toolkit._seam.inductor.lowering import cache_keys, loops, overrides, schemas
from toolkit._seam.inductor.lowering.short_errors import LoweringError
from toolkit._seam.tensors import leaves
from toolkit.lowering.errors import DefinitionError, first_line, is_users, raising_as, with_placed_errors
from toolkit.lowering.spellings import TORCH_MODULES

# By overload: the registration in force, and what gives the op back to Inductor.
_current: dict[Any, "Registration"] = {}
_undo: dict[Any, ExitStack] = {}


class Registration(AbstractContextManager["Registration"]):
    """A lowering that is in force until `.remove()`, or the end of a `with` block. Calling it calls the function."""

    def __init__(self, overloads: list[Any], function: Callable[..., Any]) -> None:
        self.overloads, self.function = tuple(overloads), function
        self.__doc__ = function.__doc__
        cache_keys.extend(_keep_out_of_caches)
        for overload in overloads:
            is_decomposed = overrides.is_decomposed(overload)
            if overload not in _undo:
                _undo[overload] = overrides.withdraw(overload)
            loops.register(overload, self._checked(overload))
            _current[overload] = self
            _forget_compiled(overload, is_decomposed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def _checked(self, overload: Any) -> Callable[..., Any]:
        line = first_line(self.function)
        start = line if line and is_users(line.file) else None

        @functools.wraps(self.function, updated=())
        def lower(*args: Any, **kwargs: Any) -> Any:
            return with_placed_errors(f"The lowering of {overload}", lambda: self._lower(overload, args, kwargs), start)

        return raising_as(LoweringError, lower)

    def _lower(self, overload: Any, args: Any, kwargs: Any) -> Any:
        """Pass every argument of the schema, or if the function does not take them all, those of the call."""
        full_args, full_kwargs = schemas.with_defaults(overload, args, kwargs)
        with suppress(TypeError, ValueError):
            inspect.signature(self.function).bind(*full_args, **full_kwargs)
            args, kwargs = full_args, full_kwargs
        with overrides.truth_of_values(_refuse_branch):
            result = self.function(*args, **kwargs)
            _check_result(leaves(result), leaves(_promised(overload, args, kwargs)))
        return result

    @property
    def active(self) -> bool:
        """Whether it is neither removed nor replaced."""
        return any(_current.get(overload) is self for overload in self.overloads)

    def remove(self) -> None:
        """Give the op back to Inductor. If a later registration has replaced this one, that one stays."""
        for overload in self.overloads:
            if _current.get(overload) is self:
                del _current[overload]
                _undo.pop(overload).close()
                _forget_compiled(overload, is_decomposed=False)

    def __exit__(self, *error: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        names = ", ".join(dict.fromkeys(map(str, self.overloads)))
        return f"<lowering of {names}{'' if self.active else ', no longer in force'}>"


def _refuse_branch(value: Any) -> bool:
    """Inductor's values are always true, so `v if v > 0 else 0` would silently give `v`."""
    if is_users(sys._getframe(1).f_code.co_filename):
        raise DefinitionError(
            "Python cannot branch on one of Inductor's values. Write ops.where(c, a, b) for `if`, ops.maximum or "
            "ops.minimum for max and min, and ops.logical_and for `and`."
        )
    return True


def _promised(overload: Any, args: Any, kwargs: Any) -> Any:
    """The fake's outputs for the call being lowered."""
    node = loops.current_node()
    if node is not None and node.target is overload and "val" in node.meta and not loops.is_inlined():
        return node.meta["val"]
    return overrides.fake_outputs(overload, args, kwargs)


def _check_result(outputs: list[Any], fakes: list[Any]) -> None:
    if len(outputs) != len(fakes):
        raise DefinitionError(f"It returns {len(outputs)} output(s), but the op has {len(fakes)}.")
    for output, fake in zip(outputs, fakes, strict=True):
        if isinstance(fake, torch.Tensor) and (problem := _mismatch(output, fake)):
            raise DefinitionError(problem)


def _mismatch(output: Any, fake: torch.Tensor) -> str | None:
    if not overrides.is_tensor(output) or (described := loops.describe(output)) is None:
        return f"It returns {type(output).__name__}, not a tensor. Return what Pointwise.create or the like gives."
    shape, dtype, _ = described
    # A guard keeps equal sizes equal. Those that depend on data cannot be compared, and pass.
    if len(shape) != fake.ndim or not all(guard_or_true(a == b) for a, b in zip(shape, fake.shape, strict=True)):
        return f"It gives shape {shape}, but the op's fake says {tuple(fake.shape)}. Does it broadcast its inputs?"
    if dtype != fake.dtype:
        return f"It gives {dtype}, but the op's fake says {fake.dtype}. Convert with to_dtype."
    if (kind := overrides.element_kind(output)) is None:
        return "Its element function returns None. Is a `return` missing?"
    if kind == "float" and not dtype.is_floating_point:
        return f"It declares {dtype}, but computes a float. Convert the element with ops.to_dtype."
    return None


def _forget_compiled(overload: Any, is_decomposed: bool) -> None:
    """Drop each frame that may hold the op. A graph keeps no trace of an op that Inductor decomposed."""
    name = schemas.op_name(overload).rpartition(".")[2]
    mention = re.compile(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])")

    def may_use(traced: list[str], lowered: list[str]) -> bool:
        is_unknown = not lowered or (is_decomposed and sorted(traced) != sorted(lowered))
        return is_unknown or any(map(mention.search, [*traced, *lowered]))

    eviction.forget_compiled(overload, may_use)


def _is_torchs_own(target: Any) -> bool:
    if name := schemas.qualified_name(target):
        return name.startswith(("aten.", "prims."))
    return (getattr(target, "__module__", None) or "").partition(".")[0] in TORCH_MODULES


def _keep_out_of_caches(graph: cache_keys.KeyedGraph) -> list[str] | None:
    """A key is made before the lowering runs, and nothing short of running it tells which values it reads."""
    targets = [node.target for node in graph.calls]
    used = [overload for overload in _current if any(target is overload for target in targets)]
    for overload in used:
        frames.note_use(overload)
    if graph.is_from_dynamo:
        # Any call in this graph may turn into an ATen op, and one from outside torch into any op at all.
        has_subclass = any(hasattr(each, "__tensor_flatten__") for each in graph.inputs)
        may_hold_any = has_subclass or not all(map(_is_torchs_own, targets))
        used = [overload for overload in _current if may_hold_any or _is_torchs_own(overload)]
    return None if used else []


def register(op: Any, function: Callable[..., Any] | None = None) -> Any:
    """Lower `op` with a function written in Inductor's IR. It replaces any earlier lowering, in every cache too.

    `op` is an overload, a packet such as `torch.ops.aten.gelu`, or a `custom_op`. The function gets the op's
    arguments with no promotion or broadcasting, and its result is checked against the op's fake.

    >>> @tk.register(torch.ops.mylib.double)
    ... def double_lowering(x):
    ...     return make_pointwise(lambda v: ops.add(v, v))(x)
    >>> double_lowering.remove()
    """
    if not schemas.op_name(op):
        name = getattr(op, "__name__", "tanh")
        raise DefinitionError(
            f"tk.register takes an op, such as torch.ops.aten.{name if name.isidentifier() else 'tanh'} or a "
            f"custom_op, not {op!r:.60}. To swap a Python function in a model, use tk.substitute."
        )
    if "." in schemas.op_name(op):  # it is not ATen's, so it may have been defined before
        schemas.keep_overload_objects()
    overloads = schemas.overloads(op)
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
