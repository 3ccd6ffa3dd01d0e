"""Dataclasses to JSON values and back, checked against their annotations. Decoding runs nothing from the data."""

import math
import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, Literal

KeyOrder = Callable[[tuple[str, ...]], tuple[str, ...]]


class Mismatch(ValueError):
    """A JSON value does not have the type that its field declares."""


def encode(value: Any) -> Any:
    """The JSON form of a record. JSON has no NaN or infinity, so they become {"float": "nan"} and so on."""
    if is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in fields(value) if f.init}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(float(value))}
    return value


def decode(kind: Any, value: Any, where: str = "data", order: KeyOrder = tuple) -> Any:
    """Build a `kind`: a dataclass, tuple, dict with string keys in their `order`, union, Literal, None or scalar."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if kind is float:
        if type(value) is float or (type(value) is int and abs(value) < 2**1000):
            return float(value)
        if isinstance(value, dict) and value.get("float") in ("nan", "inf", "-inf"):
            return float(value["float"])
    elif kind in (int, str, bool, type(None)):
        if type(value) is kind:
            return value
    elif origin in (types.UnionType, typing.Union):
        if type(value) in parts:
            return value
        options = [part for part in parts if part is not type(None)]
        for option in options:
            try:
                return decode(option, value, where, order)
            except Mismatch:
                if len(options) == 1:
                    raise
    elif origin is Literal:
        if value in parts:
            return value
    elif origin is tuple and isinstance(value, list):
        kinds = [parts[0]] * len(value) if parts[-1] is Ellipsis else parts
        if len(kinds) == len(value):
            return tuple(decode(kinds[i], item, f"{where}[{i}]", order) for i, item in enumerate(value))
    elif origin is dict and isinstance(value, dict):
        return {key: decode(parts[1], value[key], f"{where}.{key:.40}", order) for key in order(tuple(value))}
    elif is_dataclass(kind) and isinstance(value, dict):
        return _decode_fields(kind, value, where, order)
    wanted = kind.__name__ if isinstance(kind, type) else kind
    raise Mismatch(f"{where} should be {wanted}, but is {value!r:.40}")


@cache
def _layout(kind: type) -> tuple[dict[str, Any], set[str]]:
    hints = typing.get_type_hints(kind)
    stored = [f for f in fields(kind) if f.init]
    required = {f.name for f in stored if f.default is MISSING and f.default_factory is MISSING}
    return {f.name: hints[f.name] for f in stored}, required


def _decode_fields(kind: Any, value: dict[str, Any], where: str, order: KeyOrder) -> Any:
    hints, required = _layout(kind)
    if missing := required - value.keys():
        raise Mismatch(f"{where} lacks {min(missing)!r}")
    if unknown := value.keys() - hints.keys():
        raise Mismatch(f"{where} has the unknown field {min(unknown)!r:.40}")
    values = {name: decode(hints[name], item, f"{where}.{name}", order) for name, item in value.items()}
    try:
        return kind(**values)
    except ValueError as error:  # a record's own __post_init__ checks what its types cannot say
        raise Mismatch(f"{where}: {error}") from None
