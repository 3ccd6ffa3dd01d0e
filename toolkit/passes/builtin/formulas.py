"""An element of a mask as a formula of its position, which holds for every size, and so under dynamic shapes.

A formula takes one sympy expression for each axis. A bool is 0 or 1. What cannot be decided raises LookupError.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from toolkit._seam.dynamo import fake_tensors
from toolkit._seam.inductor.lowering import schemas
from toolkit.lowering.spellings import Spelling
from toolkit.passes.constants import constant, steps_to
from toolkit.passes.editing import modes_at
from toolkit.passes.reading import value

Formula = Callable[[Sequence[Any]], Any]
_COMPARISONS = {"lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge, "eq": sympy.Eq, "ne": sympy.Ne}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_LOGIC = {"bitwise_and": min, "logical_and": min, "bitwise_or": max, "logical_or": max}
_FILLS = {"ones": 1, "zeros": 0, "full": "fill_value", "scalar_tensor": "s"}
_COPIES = ("expand", "clone", "alias", "detach", "_to_copy")


def position() -> sympy.Symbol:
    return sympy.Dummy(integer=True, nonnegative=True)


def formula_of(node: Node, at: Node) -> Formula:
    """For the data of `node` as `at` reads it, broadcast to any number of axes."""
    if (steps := steps_to(node, at)) is None:
        raise LookupError(node)
    scalars = {step: constant(step, at) for step in steps if getattr(value(step), "ndim", None) == 0}
    formulas, values = _Formulas(), {}
    for step in steps:
        if (data := scalars.get(step)) is not None:
            values[step] = value(step)
            formulas.add(value(step), _filled(data.tolist()))
        else:
            with modes_at(step), fake_tensors.OpWatcher(formulas.record):
                values[step] = Spelling.of(step).run(lambda each: values.get(each, value(each)))
    return formulas.of(values[node])


def _filled(number: Any) -> Formula:
    expression = sympy.sympify(fake_tensors.expression(int(number) if isinstance(number, bool) else number))
    return lambda index: expression


def _decided(condition: Any) -> Any:
    if condition not in (sympy.true, sympy.false):
        raise LookupError(condition)
    return sympy.Integer(bool(condition))


def _truth(number: Any) -> Any:
    return _decided(sympy.Ne(number, 0))


def _put(index: Sequence[Any], axis: int, *items: Any) -> list[Any]:
    return [*index[:axis], *items, *index[axis + 1 :]]


class _Formulas:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, Formula]] = {}

    def add(self, tensor: Tensor, formula: Formula) -> None:
        self._known[id(tensor)] = tensor, formula

    def of(self, operand: Any) -> Formula:
        if not isinstance(operand, Tensor):
            return _filled(operand)
        formula, is_one = self._known[id(operand)][1], [isinstance(n, int) and n == 1 for n in operand.shape]
        if any(fake_tensors.hint(size) is None for size in operand.shape):  # it may be 1, and so be broadcast
            raise LookupError(operand.shape)
        return lambda index: formula(
            [sympy.S.Zero if one else at for one, at in zip(is_one, index[len(index) - len(is_one) :], strict=True)]
        )

    def record(self, op: Any, given: dict[str, Any], written: list[Any], result: Any) -> None:
        if written:
            raise LookupError(op)
        if isinstance(result, Tensor):
            if result.dtype not in (torch.bool, torch.int32, torch.int64) and not result.is_floating_point():
                raise LookupError(result.dtype)
            self.add(result, self._made(schemas.op_name(op), given, result))

    def _made(self, name: str, given: dict[str, Any], result: Tensor) -> Formula:
        """Floats are only ever filled in and picked, as their arithmetic rounds."""
        is_integer = result.dtype in (torch.int32, torch.int64)
        if (fill := _FILLS.get(name.removeprefix("new_").removesuffix("_like"))) is not None:
            number = given[fill] if isinstance(fill, str) else fill
            if not result.is_floating_point() and number not in (0, 1):
                raise LookupError(number)
            return _filled(number)
        if name == "arange" and is_integer:
            start, step = (self.of(given.get(key, default))(()) for key, default in (("start", 0), ("step", 1)))
            return lambda index: start + step * index[0]
        if name == "cat":
            return self._prepended(*given["tensors"], axis=given["dim"] % result.ndim)
        x, source = self.of(given["self"]), given["self"]
        if name in _COPIES:
            if source.dtype in (result.dtype, torch.bool) or (
                source.is_floating_point() and result.is_floating_point()
            ):
                return x
            if result.dtype == torch.bool and not source.is_floating_point():
                return lambda index: _truth(x(index))
        elif name in ("bitwise_not", "logical_not") and source.dtype == torch.bool:
            return lambda index: 1 - x(index)
        elif name in ("where", "masked_fill"):
            keys = ("condition", "self", "other") if name == "where" else ("mask", "value", "self")
            test, yes, no = (self.of(given[key]) for key in keys)
            if result.is_floating_point():
                return lambda index: yes(index) if _truth(test(index)) else no(index)
        elif name in ("tril", "triu"):
            compare, diagonal = sympy.Le if name == "tril" else sympy.Ge, self.of(given["diagonal"])(())
            return lambda index: x(index) if _decided(compare(index[-1] - index[-2], diagonal)) else sympy.S.Zero
        elif "other" in given:
            y = self.of(given["other"])
            if name in _COMPARISONS and _compares_exactly(source, given["other"]):
                return lambda index: _decided(_COMPARISONS[name](sympy.expand(x(index) - y(index)), 0))
            if name in _LOGIC and source.dtype == result.dtype == torch.bool:
                return lambda index: _LOGIC[name](_truth(x(index)), _truth(y(index)))
            if name in _ARITHMETIC and result.dtype == torch.int64 and given.get("alpha", 1) == 1:
                return lambda index: _ARITHMETIC[name](x(index), y(index))
        else:
            return self._moved(name, given, x, result)
        raise LookupError(name)

    def _moved(self, name: str, given: dict[str, Any], x: Formula, result: Tensor) -> Formula:
        axis = given.get("dim", 0) % result.ndim if result.ndim else 0
        if name == "unsqueeze":
            return lambda index: x(_put(index, axis))
        if name == "view":  # one that only adds or drops axes of size 1
            old, new = ([k for k, n in enumerate(t.shape) if str(n) != "1"] for t in (given["self"], result))
            if [str(given["self"].size(k)) for k in old] == [str(result.size(k)) for k in new]:
                places = dict(zip(old, new, strict=True))
                return lambda index: x([index[places[k]] if k in places else 0 for k in range(given["self"].ndim)])
        if name == "slice" and isinstance(start := given["start"] or 0, int) and start >= 0 and given["step"] == 1:
            return lambda index: x(_put(index, axis, index[axis] + start))
        if name == "index" and len(given["indices"]) == given["self"].ndim:
            picks = [self.of(each) for each in given["indices"] if each is not None and each.dtype == torch.int64]
            if len(picks) == given["self"].ndim:
                return lambda index: x([_nonnegative(pick(index)) for pick in picks])
        if name == "cumsum" and result.dtype == torch.int64:
            return lambda index: _summed(x, index, axis)
        raise LookupError(name)

    def _prepended(self, *pieces: Tensor, axis: int) -> Formula:
        """One element in front that continues the rest, as `torch.diff` is given."""
        if len(pieces) != 2 or str(pieces[0].size(axis)) != "1" or pieces[0].dtype != pieces[1].dtype:
            raise LookupError("cat")
        first, rest = map(self.of, pieces)

        def element(index: Sequence[Any]) -> Any:
            continued = rest(_put(index, axis, (place := position()) - 1))
            if continued.subs(place, 0) != first(index):
                raise LookupError("cat")
            return continued.subs(place, index[axis])

        return element


def _compares_exactly(tensor: Tensor, other: Any) -> bool:
    if tensor.is_floating_point():
        return isinstance(other, (int, float)) and other == 0
    return not other.is_floating_point() if isinstance(other, Tensor) else isinstance(other, (int, torch.SymInt))


def _nonnegative(index: Any) -> Any:
    if not index.is_nonnegative:
        raise LookupError(index)
    return index


def _summed(x: Formula, index: Sequence[Any], axis: int) -> Any:
    if not (term := x(_put(index, axis, position()))).is_number:
        raise LookupError(term)
    return term * (index[axis] + 1)
