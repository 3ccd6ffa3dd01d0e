"""What the dispatcher knows of an op: its name, its overloads and their schemas."""

import gc
import inspect
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef


def qualified_name(target: Any) -> str:
    """'aten.tanh' for a packet, 'aten.tanh.default' for an overload, and '' for what is neither."""
    return str(target) if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) else ""


def op_name(target: Any) -> str:
    """'tanh' for one of ATen's ops, 'mylib.double' for another's, and '' for what is no op."""
    name = qualified_name(target._opoverload if isinstance(target, CustomOpDef) else target)
    return ".".join(name.split(".")[:2]).removeprefix("aten.")


def text(overload: Any) -> str:
    return str(overload._schema)


def _schemas(name: str) -> list[Any]:
    return torch._C._jit_get_schemas_for_operator(name.replace(".", "::") if "." in name else f"aten::{name}")


def _has_out(schema: Any) -> bool:
    return any(argument.is_out for argument in schema.arguments)


def signatures(name: str) -> list[list[tuple[str, str, Any, bool]]]:
    """The (name, type, default, keyword_only) of each parameter of each overload, less those that write to out=."""

    def described(argument: Any) -> tuple[str, str, Any, bool]:
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        return argument.name, str(argument.real_type), default, argument.kwarg_only

    return [[*map(described, schema.arguments)] for schema in _schemas(name) if not _has_out(schema)]


def gives_new_tensor(name: str) -> bool:
    """Whether the schemas of an op say that its result is no view of an argument."""
    schemas = [schema for schema in _schemas(name) if not schema.is_mutable]
    return bool(schemas) and all(result.alias_info is None for schema in schemas for result in schema.returns)


def overloads(op: Any) -> list[Any]:
    """The overloads that an op stands for. A packet's out= variants are left out."""
    if isinstance(op, CustomOpDef):  # the two differ once an earlier op of its name has been collected
        return list(dict.fromkeys([op._opoverload, torch._library.utils.lookup_op(op._qualname)]))
    if isinstance(op, torch._ops.OpOverload):
        return [op]
    every = [getattr(op, name) for name in op.overloads()]
    return [each for each in every if torch._C._dispatch_has_kernel(each.name()) and not _has_out(each._schema)]


def keep_overload_objects() -> None:
    """When a replaced custom op is collected, `torch.ops` makes a new object for its successor, with no lowering."""
    for each in gc.get_objects():
        if type(each) is torch.library.Library and each.m is None:  # it was destroyed, and its finalizer is yet to run
            each._op_defs.clear()


def with_defaults(overload: Any, args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Every argument of the schema. Graphs and the dispatcher leave out those that equal their defaults."""
    return torch._library.utils.fill_defaults(overload._schema, args, kwargs)
