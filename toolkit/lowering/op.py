"""The op that a user holds, and the three ways to make one."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import cloudpickle
import torch

from toolkit._seam.dynamo import frames
from toolkit._seam.inductor.lowering import dispatch, schemas
from toolkit.lowering import impure, showing, signature, tracing
from toolkit.lowering.definition import Definition
from toolkit.lowering.dispatcher_op import op_for
from toolkit.lowering.errors import DefinitionError, current_line, first_line, placed
from toolkit.lowering.nesting import inline
from toolkit.lowering.snapshot import Snapshot
from toolkit.lowering.values import Traced, as_tuple
from toolkit.records.op import OpListing

Tolerance = tuple[float, float]
_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat)
_SCALARS: dict[str, tuple[type, ...]] = {
    "SymInt": (int, torch.SymInt),
    "float": _NUMBERS,
    "bool": (bool, torch.SymBool),
    "str": (str,),
    "ScalarType": (torch.dtype,),
}


class Op(dispatch.Handle):
    """A `torch.library` op made from one definition. Call it on tensors, eagerly or under `torch.compile`.

    `.overload` is the op in `torch.ops.toolkit`, `.schema` its schema, and `.loop_ir(*args)` what it lowers to.
    """

    def __init__(
        self, definition: Definition, outputs: int | None, reference: Any, tolerance: Tolerance | None, hint: str = ""
    ) -> None:
        super().__init__(definition.symbol)
        self.name = self.__name__ = self.__qualname__ = definition.name
        self.reference, self.tolerance, self._hint = reference, _checked_tolerance(tolerance), hint
        self._outputs = definition.count_outputs() if outputs == 0 else outputs
        self._bind = signature.binder(definition.op_parameters)
        self.__signature__ = inspect.signature(self._bind)
        self._types = {parameter.name: parameter.type for parameter in definition.op_parameters}
        self.is_random, self._written = definition.is_random, definition.written
        self._widens_numbers = not hint  # only assembly has a hint, and its operands must keep the tensors' width
        self._adopt(definition)

    def _adopt(self, definition: Definition) -> None:
        recipe = definition.recipe(self._outputs)
        self._definition, self._registered = definition, op_for(recipe)
        self._registered.renew(recipe)
        self._pure = self._registered.overload
        is_pure = not (self._written or self.is_random)
        self.point_at(
            self._pure if is_pure else impure.overload_around(self._registered, self._written, self.is_random)
        )
        if recipe.backward is None and self._outputs is not None:
            # A graph from the disk cache may name these without ever tracing the backward.
            if not recipe.is_pointwise:
                self._registered.gradients(self._outputs)
                self._registered.with_copies().gradients(2 * self._outputs)
            for position, parameter in enumerate(definition.parameters):
                if parameter.is_tensor:
                    self._registered.gradient(position, self._outputs)
        frames.drop_superseded(self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = _bound(self, args, kwargs)
        if not torch.compiler.is_dynamo_compiling() and (
            tracing.is_tracing() or any(isinstance(v, Traced) for v in values)
        ):
            return inline(self._definition, values)
        if self._written and isinstance(values[self._written[0]], (list, tuple)):
            rests = impure.run(self._pure, self._written, self.is_random, _one_call_each(self, values))
            result = [list(each) for each in zip(*rests, strict=True)]
        else:
            result = self.overload(*_as_arguments(self, values))
        if isinstance(result, list):
            return None if not result else tuple(result) if len(result) > 1 else result[0]
        return result

    def register_backward(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Replace the derived backward. `backward(grad, *args)` is PyTorch code that gives each tensor's gradient.

        >>> @rounded.register_backward
        ... def _(grad, x):
        ...     return grad
        """
        old = self._definition
        old.snapshot.resolve()
        snapshot = Snapshot((old.snapshot.value[0], checked_callable(backward, "backward"), old.snapshot.digest))
        self._adopt(replace(old, snapshot=snapshot))
        return backward

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DefinitionError(
            f"{self.name} takes all its forms from its definition. Edit that, or use its register_backward."
        )

    register_kernel = register_fake = register_autograd = register_vmap = register_autocast = _refuse
    register_torch_dispatch = set_kernel_enabled = _refuse

    @property
    def schema(self) -> str:
        return schemas.text(self.overload)

    def loop_ir(self, *args: Any, **kwargs: Any) -> OpListing:
        """The schema, and Inductor's loop IR for these arguments. With none, for those of the last call or a guess."""
        types = self._registered.last_types
        if args or kwargs:
            types = signature.types_of(_as_arguments(self, _bound(self, args, kwargs)))
        return showing.listing(self._definition, self.schema, types, strict=bool(args or kwargs))

    def __repr__(self) -> str:
        return f"<op {self.schema}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self.loop_ir()))

    def _repr_html_(self) -> str | None:
        return self.loop_ir()._repr_html_()

    def frozen(self) -> "Op":
        """This op as it is now, whatever backward it is given later."""
        twin = Op.__new__(Op)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: Any) -> "Op":
        return self

    def __reduce__(self) -> Any:
        if getattr(sys.modules.get(self.__module__), self.name, None) is self and self.__module__ != "__main__":
            return self.name
        old = self._definition
        parts = (old.name, old.is_pointwise, old.parameters, old.snapshot.value, old.line, old.written, old.says_random)
        return _rebuilt, (cloudpickle.dumps((parts, self._outputs, self.reference, self.tolerance, self._hint)),)


def _rebuilt(state: bytes) -> Op:
    (name, is_pointwise, parameters, value, *others), *rest = cloudpickle.loads(state)
    return Op(Definition(name, is_pointwise, parameters, Snapshot(value), *others), *rest)


def _bound(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """An argument for each parameter."""
    try:
        return op._bind(*args, **kwargs)
    except TypeError as error:
        problem = f"{str(error).partition('() ')[2]}. Its parameters are {inspect.signature(op._bind)}."
    raise DefinitionError(f"{op.name}: {problem} {op._hint}".strip())


def _one_call_each(op: Op, values: list[Any]) -> list[list[Any]]:
    """The arguments for each tensor of the lists. What is not a list goes to every call."""
    count, is_list = len(values[op._written[0]]), [isinstance(value, (list, tuple)) for value in values]
    for k, name in enumerate(op._types):
        if (is_list[k] and len(values[k]) != count) or (k in op._written and not is_list[k]):
            raise DefinitionError(f"{op.name}: {name} must be a list of {count} tensors, as the first that it mutates.")
    return [_as_arguments(op, [v[n] if is_list[k] else v for k, v in enumerate(values)]) for n in range(count)]


def _as_arguments(op: Op, values: list[Any]) -> list[Any]:
    """As in PyTorch, a number or a 0-d CPU tensor may stand for a tensor on any device."""
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if not tensors:
        raise DefinitionError(f"{op.name}: none of its arguments is a tensor. Pass at least one.")
    for position in op._written:
        if not isinstance(values[position], torch.Tensor):
            raise DefinitionError(f"{op.name}: it writes to {list(op._types)[position]}, so that must be a tensor.")
    like, arguments = tensors[0], []
    for tensor in tensors:
        if like.ndim == 0 and (like.device.type == "cpu" or tensor.ndim > 0):
            like = tensor
    for (name, kind), value in zip(op._types.items(), values, strict=True):
        if value is None and kind.endswith("?"):
            pass
        elif not kind.startswith("Tensor"):
            if not isinstance(value, _SCALARS[kind.rstrip("?")]):
                value = _as_scalar(op, name, kind, value)
        elif isinstance(value, _NUMBERS):
            value = torch.full((), value, dtype=_number_dtype(op, value, like, tensors), device=like.device)
        elif not isinstance(value, torch.Tensor):
            raise DefinitionError(
                f"{op.name}: {name} must be a tensor, not {type(value).__name__}. "
                "A scalar parameter needs an annotation, such as `: int`."
            )
        elif value.ndim == 0 and value.device.type == "cpu" and like.device.type != "cpu":
            value = value.to(like.device)
        arguments.append(value)
    return arguments


def _as_scalar(op: Op, name: str, kind: str, value: Any) -> Any:
    if type(value).__module__ == "numpy" and isinstance(value.item(), _SCALARS[kind.rstrip("?")]):
        return value.item()
    wanted = kind.rstrip("?").replace("SymInt", "int").replace("ScalarType", "torch.dtype")
    raise DefinitionError(f"{op.name}: {name} is annotated {wanted}, and got a {type(value).__name__}.")


def _number_dtype(op: Op, number: Any, like: torch.Tensor, tensors: list[torch.Tensor]) -> torch.dtype:
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if isinstance(number, bool):
        return torch.bool
    if not isinstance(number, (float, torch.SymFloat)) and not (floats and not op._widens_numbers):
        fits_any = like.dtype == torch.bool or like.is_floating_point() or (op._widens_numbers and like.ndim > 0)
        return torch.int64 if fits_any else like.dtype
    if not floats:
        return torch.get_default_dtype()
    if torch.float64 in floats:
        return torch.float64
    # A 0-d tensor does not promote one with dimensions, so the number can keep its precision.
    return torch.float32 if op._widens_numbers and like.ndim > 0 and like.is_floating_point() else floats[0]


def _checked_tolerance(tolerance: Any) -> Tolerance | None:
    if tolerance is None:
        return None
    is_pair = isinstance(tolerance, (tuple, list)) and len(tolerance) == 2
    if not is_pair or not all(isinstance(each, (int, float)) and 0 <= each < math.inf for each in tolerance):
        raise DefinitionError(f"tolerance is {tolerance!r:.40}. It must be (rtol, atol), two numbers of at least 0.")
    return float(tolerance[0]), float(tolerance[1])


def checked_callable(function: Any, what: str) -> Any:
    if function is not None and not callable(function):
        raise DefinitionError(f"{what} must be a function, not {function!r:.40}.")
    return function


def identifier(name: Any) -> str:
    """A name for the dispatcher and for generated code. Inductor splits kernel names at double underscores."""
    if not isinstance(name, str):
        raise DefinitionError(f"name must be a string, not {name!r:.40}.")
    cleaned = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:60]
    is_usable = cleaned[:1].isalpha() and cleaned != "lambda"
    return cleaned if is_usable else f"op_{cleaned}".removesuffix("_lambda").strip("_")


def _positions(mutates: Any, parameters: Sequence[signature.Parameter]) -> tuple[int, ...]:
    names = as_tuple(mutates)
    tensors = {parameter.name: k for k, parameter in enumerate(parameters) if parameter.type == "Tensor"}
    if not all(isinstance(name, str) and name in tensors and names.count(name) == 1 for name in names):
        raise DefinitionError(f"mutates is {mutates!r:.60}. It must name some of {', '.join(tensors)}, each once.")
    return tuple(tensors[name] for name in names)


def _from_function(function: Any, is_pointwise: bool, *options: Any) -> Any:
    if function is None:
        return lambda function: _from_function(function, is_pointwise, *options)
    name, backward, reference, tolerance, mutates, random = options
    if isinstance(function, Op) or not callable(function):
        raise DefinitionError(f"A definition is a Python function, not {function!r:.60}. Options go by keyword.")
    name = identifier(name or getattr(function, "__name__", "op"))
    line = first_line(function) or current_line()
    try:
        parameters, outputs = signature.parameters(function), signature.declared_outputs(function)
        written = _positions(mutates, parameters)
    except (DefinitionError, ValueError) as error:
        raise DefinitionError(placed(name, line, str(error))) from None
    backward, reference = checked_callable(backward, "backward"), checked_callable(reference, "reference")
    described = [(p.name, p.type, p[3]) for p in parameters]
    snapshot = Snapshot((function, backward, is_pointwise, outputs, described, written, bool(random)))
    definition = Definition(name, is_pointwise, parameters, snapshot, line, written, bool(random))
    op = Op(definition, outputs, reference, tolerance)
    op.__doc__, op.__module__ = function.__doc__, getattr(function, "__module__", None) or op.__module__
    op.__signature__ = inspect.signature(function)
    return op


def pointwise(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    backward: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: Tolerance | None = None,
    mutates: str | Sequence[str] = (),
    random: bool = False,
) -> Any:
    """Make an op from a function of one element of each tensor. Tensors broadcast and promote as in PyTorch.

    `backward(grad, *args)` replaces the derived one. `reference` and `tolerance=(rtol, atol)` are for `tk.check`.
    The arguments that `mutates` names are overwritten with the function's first results. `random=True` is for a
    function that draws random numbers for some shapes or dtypes only.

    >>> @tk.pointwise
    ... def softcap(x, cap: float = 50.0):
    ...     return cap * ops.tanh(x / cap)
    """
    return _from_function(function, True, name, backward, reference, tolerance, mutates, random)


def define(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    backward: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: Tolerance | None = None,
    mutates: str | Sequence[str] = (),
    random: bool = False,
) -> Any:
    """Make an op from a function of whole tensors, which builds its results with `tk.compute`.

    Unannotated parameters are tensors. The options are those of `tk.pointwise`.

    >>> @tk.define
    ... def row_norm(x):
    ...     return tk.compute(x.shape[:1], lambda i: ops.sqrt(ops.reduce("sum", x.shape[1], lambda k: x[i, k] ** 2)))
    """
    return _from_function(function, False, name, backward, reference, tolerance, mutates, random)
