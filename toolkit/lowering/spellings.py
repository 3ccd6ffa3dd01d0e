"""The many ways to write one call, such as `a * b`, `a.mul(b)` and `torch.mul(a, other=b)`, bound to parameters.

A binding is only a guess. Before it carries arguments from one spelling to another, `effects.Effects.agree` confirms
that both reach the dispatcher as the same ops with the same arguments.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from toolkit._seam.inductor.lowering import schemas
from toolkit.lowering.dtypes import CAST_METHODS
from toolkit.lowering.nodes import example
from toolkit.lowering.signature import REQUIRED, Parameter

# The packages whose functions a graph may call without their being the user's.
TORCH_MODULES = ("torch", "_operator", "builtins", "math")
_ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_ALIASES |= {"floordiv": "floor_divide", "mod": "remainder", "negative": "neg", "absolute": "abs", "clip": "clamp"}
_ALIASES |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"}
_ALIASES |= {"special_erf": "erf", "special_expit": "sigmoid", "special_softmax": "softmax", "_softmax": "softmax"}
_BINARY = {"add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "matmul"}
# The keywords that torch's argument parser also takes, for NumPy's sake.
_NUMPY = {"axis": "dim", "keepdims": "keepdim", "x": "self", "a": "self", "x1": "self", "x2": "other"}
# What torch and torch.nn.functional name differently.
_SYNONYMS = {"input": "self", "train": "training"}
_NO_OPERANDS = ("inplace", "_stacklevel", "out")
_BACKEND_FLAGS = ("cudnn_enable", "cudnn_enabled")
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
_aten_signatures = functools.cache(schemas.signatures)


class Spelling(NamedTuple):
    """A call as it is written. A `target` that is a string names a method."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, node: Node) -> "Spelling":
        return cls(node.target, node.args, dict(node.kwargs))

    @property
    def nodes(self) -> list[Node]:
        """The nodes among the arguments, in the order that `map_aggregate` visits them."""
        nodes: list[Node] = []
        map_arg((self.args, self.kwargs), nodes.append)
        return nodes

    def run(self, value_of: Callable[[Node], Any]) -> Any:
        """Make the call, with a value in the place of each node."""
        args, kwargs = map_arg((self.args, self.kwargs), value_of)
        if isinstance(self.target, str):
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


class BoundCall(NamedTuple):
    """A spelling bound to one signature. `parameters` and `given` are keyed by names that all spellings share."""

    name: str
    source: Spelling
    parameters: dict[str, Parameter]
    given: dict[str, Any]

    def filled(self) -> dict[str, Any]:
        """The arguments, with the defaults of those that were not written."""
        return {key: f.default for key, f in self.parameters.items() if f.default is not REQUIRED} | self.given

    def essential(self) -> dict[str, Any]:
        """The arguments that can matter to the result and differ from their defaults."""
        return {
            key: value
            for key, value in self.given.items()
            if key not in _BACKEND_FLAGS
            and not (key in self.parameters and is_same(value, self.parameters[key].default))
        }

    def spell(self, values: dict[str, Any], by_name: frozenset[str] = frozenset()) -> Spelling:
        """A call of the same target on `values`. They go by position up to the first gap, or the first of `by_name`."""
        rest, args = dict(values), []
        for key, parameter in self.parameters.items():
            if parameter.keyword_only or key not in rest or key in by_name:
                break
            args.append(rest.pop(key))
        names = {key: parameter.name for key, parameter in self.parameters.items()}
        return Spelling(self.source.target, tuple(args), {names.get(key, key): value for key, value in rest.items()})

    def written(self) -> Spelling:
        """The call as its own target takes it. In `F.softmax`, `_stacklevel` stands before `dtype`."""
        return self.spell(self.given, frozenset({"dtype"} if inspect.isfunction(self.source.target) else ()))

    @property
    def is_operator(self) -> bool:
        """Whether it is one of Python's operators, whose operands mean the same in every spelling."""
        return getattr(self.source.target, "__module__", None) == "_operator"


def is_same(a: Any, b: Any) -> bool:
    """Whether two constants are equal."""
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(is_same, a, b))
    return isinstance(a, (type(None), bool, int, float, str)) and bool(a == b)


def name_of(target: Any) -> tuple[str, bool] | None:
    """The op that a node's target or a pattern is, and whether it is in place. None for a function of the user's."""
    name = target if isinstance(target, str) else schemas.op_name(target)
    if not name:
        home = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
        if not inspect.isroutine(target) or inspect.ismethod(target):
            return None
        if home.partition(".")[0] not in TORCH_MODULES:
            return None
        name = str(target.__name__)
    if name.startswith("__") or name in ("and_", "or_"):
        name = name.strip("_")
    in_place = name == "setitem"
    if name[0] == "i" and name[1:] in _BINARY:
        name, in_place = name[1:], True
    elif name.endswith("_") and "." not in name:
        name, in_place = name[:-1], True
    return _ALIASES.get(name, name), in_place


def op_of(node: Node) -> str | None:
    """The name of the op that a node calls."""
    named = name_of(node.target) if node.op in ("call_function", "call_method") else None
    return named and named[0]


def is_in_place(node: Node) -> bool:
    """Whether the spelling says that the call overwrites its first operand."""
    if op_of(node) is None:
        return False
    if inspect.isfunction(node.target) and "inplace" in (own := list(inspect.signature(node.target).parameters)):
        return bool((dict(zip(own, node.args, strict=False)) | node.kwargs).get("inplace"))
    return (name_of(node.target) or ("", False))[1]


def shared_name(parameter: str) -> str:
    """The name of a parameter in `BoundCall.given`."""
    return _SYNONYMS.get(parameter, parameter)


def dispatched(name: str, arguments: dict[str, Any]) -> str:
    """An op that reached the dispatcher, as text that is equal for its aliases and its in-place form."""
    kept = {shared_name(key): value for key, value in arguments.items() if key not in _BACKEND_FLAGS}
    return f"{(name_of(name) or (name,))[0]}{sorted(kept.items())}"


def bindings(node: Node, beside: str | None = None) -> Iterator[BoundCall]:
    """The ways in which the arguments of `node` fit its op's signatures, the likeliest first.

    A shorthand, such as `x.float()`, is read as what it stands for, unless it is to be compared `beside` itself.
    """
    if (name := op_of(node)) is None:
        return
    source = Spelling(node.target, node.args, {key: v for key, v in node.kwargs.items() if key != "out"})
    if name != beside:
        source = _expanded(name, source)
        name = (name_of(source.target) or (name,))[0]
    for parameters in signatures(source.target):
        if (given := _bind(parameters, source)) is not None:
            if "_stacklevel" in parameters and given.get("dim") is None and hasattr(example(given["self"]), "ndim"):
                given["dim"] = int(example(given["self"]).ndim not in (0, 1, 3))  # softmax's implicit dimension
            yield BoundCall(name, source, operands(parameters), operands(given))
    yield by_position(name, source)


def by_position(name: str, source: Spelling) -> BoundCall:
    """The binding for when no signature is known."""
    parameters = {str(k): Parameter(str(k), "", REQUIRED, False) for k in range(len(source.args))}
    return BoundCall(
        name, source, parameters, dict(zip(parameters, source.args, strict=True)) | operands(source.kwargs)
    )


def operands(parameters: dict[str, Any]) -> dict[str, Any]:
    """All but the parameters that say where the result goes, or how to warn."""
    return {key: value for key, value in parameters.items() if key not in _NO_OPERANDS}


def _expanded(name: str, source: Spelling) -> Spelling:
    target, args, kwargs = source
    if kwargs:
        return source
    if name in CAST_METHODS and len(args) == 1:
        return Spelling("to", (args[0], CAST_METHODS[name]), {})
    if name == "type_as" and all(isinstance(example(arg), torch.Tensor) for arg in args):
        tensor, other = map(example, args)
        return Spelling("to", (args[0], other.dtype), {}) if tensor.device == other.device else source
    if name == "square":
        return Spelling(torch.pow, (*args, 2), {})
    if isinstance(target, str) and target.startswith("__r") and name[1:] in _BINARY:
        return Spelling(getattr(operator, f"__{name[1:]}__"), args[::-1], {})
    return source


def overloads_of(name: str) -> list[list[Parameter]]:
    """The parameters of each overload of an op. Only ATen's are cached, as other ops can be defined again."""
    found = schemas.signatures(name) if "." in name else _aten_signatures(name)
    return [[Parameter(*each) for each in overload] for overload in found]


def signatures(target: Any) -> list[dict[str, Parameter]]:
    """The parameter lists that a function, or the method of that name, takes."""
    name = (name_of(target) or ("",))[0]
    own = inspect.signature(target).parameters.values() if inspect.isfunction(target) else None
    if own is not None and not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in own):
        found = [[Parameter(p.name, "", p.default, p.kind == p.KEYWORD_ONLY) for p in own]]
    else:
        found = overloads_of(schemas.op_name(target) or name)
    renamed = {"indices": "self"} if name == "embedding" else {}
    keyed = [{renamed.get(f.name, shared_name(f.name)): f for f in parameters} for parameters in found]
    if isinstance(target, str) or inspect.ismethoddescriptor(target):  # x.where(c, y) is where(c, x, y)
        return [
            {"self": parameters["self"]} | parameters if "self" in parameters else parameters for parameters in keyed
        ]
    return keyed


def _bind(parameters: dict[str, Parameter], source: Spelling) -> dict[str, Any] | None:
    positional, args = [key for key, parameter in parameters.items() if not parameter.keyword_only], source.args
    if len(positional) == 2 and len(args) > 2 and parameters[positional[1]].type.startswith("List"):
        args = (args[0], args[1:])  # x.view(2, 3)
    if len(args) > len(positional):
        return None
    given = dict(zip(positional, args, strict=False))
    keys = _NUMPY | {"input": "self"} | {parameter.name: key for key, parameter in parameters.items()}
    for keyword, value in source.kwargs.items():
        if (key := keys.get(keyword)) not in parameters or key in given:
            return None
        given[key] = value
    for key, parameter in parameters.items():
        if not (_fits(given[key], parameter.type) if key in given else parameter.default is not REQUIRED):
            return None
    return given


def fits(call: BoundCall) -> bool:
    """Whether each argument has the type of its parameter."""
    return all(_fits(value, call.parameters[key].type) for key, value in call.given.items())


def _fits(value: Any, kind: str) -> bool:
    """Enough of a type check to tell overloads apart. A number may stand for a tensor, as in `x + 1`."""
    value = example(value)
    if not kind or isinstance(value, Node):  # a pattern's nodes have no values yet
        return True
    if value is None:
        return kind.startswith("Optional")
    kind = kind.removeprefix("Optional[").rstrip("]")
    if isinstance(value, (tuple, list)):
        return kind.startswith("List[") and all(_fits(each, kind.removeprefix("List[")) for each in value)
    accepted: dict[str, Any] = {
        "Tensor": (torch.Tensor, *_NUMBERS),
        "bool": (bool, torch.SymBool),
        "ScalarType": torch.dtype,
        "Device": (torch.device, str, int),
        "MemoryFormat": torch.memory_format,
        "Layout": torch.layout,
        "str": str,
        **dict.fromkeys(("number", "float"), _NUMBERS),
    }
    if kind in ("int", "SymInt", "List[int", "List[SymInt"):
        return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)
    return isinstance(value, accepted.get(kind, torch.Generator))
