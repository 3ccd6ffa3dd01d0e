"""Reading Dynamo's graphs."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef

REQUIRED = inspect.Parameter.empty


class Formal(NamedTuple):
    """A parameter of an op. `type` is as its schema prints it, or empty for a Python function."""

    name: str
    type: str
    default: Any
    keyword_only: bool


def op_name(target: Any) -> str | None:
    """'tanh' for one of ATen's ops, 'mylib.double' for another's, and None for what is no op."""
    target = target._opoverload if isinstance(target, CustomOpDef) else target
    packet = target.overloadpacket if isinstance(target, torch._ops.OpOverload) else target
    return str(packet).removeprefix("aten.") if isinstance(packet, torch._ops.OpOverloadPacket) else None


def _schemas(name: str) -> list[Any]:
    return torch._C._jit_get_schemas_for_operator(name.replace(".", "::") if "." in name else f"aten::{name}")


@functools.cache
def _aten_signatures(name: str) -> list[list[Formal]]:
    return _signatures(name)


def _signatures(name: str) -> list[list[Formal]]:
    return [
        [
            Formal(a.name, str(a.real_type), a.default_value if a.has_default_value() else REQUIRED, a.kwarg_only)
            for a in schema.arguments
        ]
        for schema in _schemas(name)
        if not any(argument.is_out for argument in schema.arguments)
    ]


def signatures(name: str) -> list[list[Formal]]:
    """The parameters of each overload of an op, less those that write to out=."""
    return _signatures(name) if "." in name else _aten_signatures(name)  # other ops can be defined again


def gives_new_tensor(name: str) -> bool:
    """Whether the schemas of an op say that its result is no view of an argument."""
    schemas = [schema for schema in _schemas(name) if not schema.is_mutable]
    return bool(schemas) and all(result.alias_info is None for schema in schemas for result in schema.returns)


def example(value: Any) -> Any:
    """The fake tensor or number that Dynamo recorded for a node. Anything else stands for itself."""
    return value.meta.get("example_value", value) if isinstance(value, torch.fx.Node) else value


def hint(number: Any) -> Any:
    """What a symbolic number is in the call being compiled, or None if that depends on data."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number
