"""A definition's parameters, the schema that they give, and the types of their arguments."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from toolkit.lowering.errors import DefinitionError
from toolkit.lowering.ir import Shape

REQUIRED = inspect.Parameter.empty
_TYPES = {"Tensor": "Tensor", "Value": "Tensor", "Any": "Tensor", "int": "SymInt", "float": "float", "bool": "bool"}
_TYPES |= {"str": "str", "dtype": "ScalarType"}


class Parameter(NamedTuple):
    """A parameter of an op. `type` is as its schema gives it, or empty for a Python function that has no schema."""

    name: str
    type: str
    default: Any = REQUIRED
    keyword_only: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")


# The last parameter of an op that draws random numbers.
SEED = Parameter("rng_seed", "Tensor?", None, keyword_only=True)


class TensorType(NamedTuple):
    """All that a trace knows of a tensor argument."""

    shape: Shape
    dtype: torch.dtype


def types_of(args: Sequence[Any]) -> list[Any]:
    """The arguments as a trace takes them."""
    return [TensorType(tuple(arg.shape), arg.dtype) if isinstance(arg, torch.Tensor) else arg for arg in args]


def binder(parameters: Sequence[Parameter]) -> Callable[..., list[Any]]:
    """A function with these parameters that returns its arguments. Dynamo is slow to trace `Signature.bind`."""
    kinds = {True: inspect.Parameter.KEYWORD_ONLY, False: inspect.Parameter.POSITIONAL_OR_KEYWORD}
    bare = inspect.Signature([inspect.Parameter(p.name, kinds[p.keyword_only]) for p in parameters])  # checks the names
    bind = eval(f"lambda {str(bare)[1:-1]}: [{', '.join(bare.parameters)}]")
    bind.__defaults__ = tuple(p.default for p in parameters if p.default is not REQUIRED and not p.keyword_only)
    bind.__kwdefaults__ = {p.name: p.default for p in parameters if p.default is not REQUIRED and p.keyword_only}
    return bind


def _text(annotation: Any) -> str:
    """Annotations are read as text, so that `from __future__ import annotations` changes nothing."""
    text = annotation.__name__ if type(annotation).__name__ in ("type", "_TensorMeta") else str(annotation)
    return re.sub(r"\w+\.(?=\w)|[\s'\"]", "", text)


def parameters(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    """Unannotated parameters are tensors. Those annotated int, float, bool, str or torch.dtype are scalars."""
    found = []
    for name, each in inspect.signature(function).parameters.items():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise DefinitionError(f"it takes {each}, but an op's schema is fixed. Name each parameter.")
        text = "Tensor" if each.annotation is REQUIRED else _text(each.annotation)
        base = re.sub(r"^Optional\[(.*)\]$", r"\1", text).replace("|None", "").replace("None|", "")
        if base not in _TYPES or not name.isascii():
            raise DefinitionError(
                f"the parameter `{name}: {text}` has no place in a schema. Use an ASCII name, and leave a tensor "
                "unannotated or annotate a scalar as int, float, bool, str or torch.dtype."
            )
        optional = "?" if base != text or each.default is None else ""
        found.append(Parameter(name, _TYPES[base] + optional, each.default, each.kind == each.KEYWORD_ONLY))
    if not any(parameter.is_tensor for parameter in found):
        raise DefinitionError("it has no tensor parameter, so no device to run on. Leave one parameter unannotated.")
    return tuple(found)


def declared_outputs(function: Callable[..., Any]) -> int | None:
    """How many outputs the return annotation promises: 0 if it says nothing, None for `tuple[Tensor, ...]`."""
    annotation = inspect.signature(function).return_annotation
    if (match := re.fullmatch(r"(?:tuple|list)(?:\[(.*)\])?", _text(annotation), re.IGNORECASE)) is None:
        return int(_text(annotation) == "Tensor")
    return None if not match[1] or "..." in match[1] or "," not in match[1] else match[1].count(",") + 1


def _literal(parameter: Parameter) -> str | None:
    default, kind = parameter.default, parameter.type.rstrip("?")
    if default is None or (kind, type(default)) in (("SymInt", int), ("bool", bool)):
        return repr(default)
    is_finite = kind == "float" and type(default) in (int, float) and math.isfinite(default)
    return repr(float(default)) if is_finite else None


def schema(parameters: Sequence[Parameter], outputs: int | None, written: Sequence[int] = ()) -> str:
    """Everything of a schema but the name. It has the defaults that a schema can spell."""
    entries: list[str] = []
    trailing = True
    for position, parameter in reversed(list(enumerate(parameters))):
        trailing = trailing and _literal(parameter) is not None
        kind = f"Tensor(a{position}!)" if position in written else parameter.type
        entries.insert(0, f"{kind} {parameter.name}{f'={_literal(parameter)}' if trailing else ''}")
    returns = "Tensor[]" if outputs is None else "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    return f"({', '.join(entries)}) -> {returns}"
