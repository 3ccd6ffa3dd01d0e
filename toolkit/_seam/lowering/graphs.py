"""Reading Dynamo's graphs, and compiling with a pass over them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._guards import CompileContext
from torch._inductor import config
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


def compilation() -> Hashable:
    """What tells apart two compilations of one frame."""
    return str(CompileContext.current_trace_id())


def uncompiled(model: Any) -> Any:
    """A module as it was before torch.compile. torch.compile unwraps a function by itself."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model


class _Passes:
    """Inductor pickles its options into a cache key. The graph that these leave is in that key, so they need not be."""

    def __init__(self, *passes: Callable[[torch.fx.Graph], None]) -> None:
        self.passes = passes

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self.passes:
            each(graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Passes, ()

    def __deepcopy__(self, memo: Any) -> "_Passes":
        return self


def compile_with_pass(model: Any, rewrite: Callable[[torch.fx.Graph], None], settings: Mapping[str, Any]) -> Any:
    """`torch.compile(model, **settings)`, with `rewrite` run on each graph before any cache is asked."""
    settings = dict(settings)
    options = dict(
        torch._TorchCompileInductorWrapper(settings.pop("mode", None), settings.pop("options", None), None).config
    )
    earlier = options.get("pre_grad_custom_pass", config.pre_grad_custom_pass) or ()

    options["pre_grad_custom_pass"] = _Passes(*(earlier if isinstance(earlier, (tuple, list)) else (earlier,)), rewrite)
    if hasattr(config, "pre_grad_pass_timing"):  # where the pass may be left until after a cache miss
        options["pre_grad_pass_timing"] = "early"
    return torch.compile(model, options=options, **settings)


def presenting(compiled: Any, call: Callable[..., Any], mixin: type, **attributes: Any) -> Any:
    """What passes for `compiled`, with `mixin` and `attributes`, but runs `call`.

    An enclosing torch.compile breaks its graph at it, where it would otherwise inline the model without the pass.
    """
    call = torch.compiler.disable(call)
    if isinstance(compiled, OptimizedModule):
        result = OptimizedModule.__new__(type(mixin.__name__, (mixin, OptimizedModule), {}))
        vars(result).update(vars(compiled), forward=call, **attributes)  # setattr would reach the user's module
        return result
    result = type(mixin.__name__, (mixin,), {"__call__": staticmethod(call)})()
    original = compiled._torchdynamo_orig_callable
    vars(result).update(
        attributes, _torchdynamo_orig_callable=original, get_compiler_config=compiled.get_compiler_config
    )
    return result
