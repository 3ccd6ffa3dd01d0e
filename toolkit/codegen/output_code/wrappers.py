"""Following a wrapper's `call` line by line, with shapes in the place of tensors, to list what it launches."""

import ast
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import sympy

from toolkit.codegen.output_code.symbols import RecordedSizes, expression, symbol

MAX_STATEMENTS = 2_000_000
_OPS = re.compile(r"(extern_kernels|torch\.ops|aten|inductor_ops|_quantized)\.")
_SAME_TENSOR = re.compile(r"copy_(if_)?misaligned|\.from_tensor$")
_SIZE_SYMBOL = re.compile(r"[su]\d+")


@dataclass(eq=False)
class WrapperTensor:
    """What the wrapper says of a tensor: a library's result gets its `shape` from the assertion after the call.

    A view has its buffer as `base`, and `offset` in elements.
    """

    name: str = ""
    shape: list[Any] | None = None
    strides: list[Any] | None = None
    dtype: str = ""
    offset: Any = 0
    base: "WrapperTensor | None" = None
    items: "dict[int, WrapperTensor]" = field(default_factory=dict)

    @property
    def storage(self) -> "WrapperTensor":
        return self.base or self

    def layout(self, sizes: RecordedSizes) -> tuple[list[int], list[int]] | None:
        if self.shape is None or self.strides is None or len(self.shape) != len(self.strides):
            return None
        shape, strides = ([sizes.value(n) for n in part] for part in (self.shape, self.strides))
        return None if None in (*shape, *strides) else (shape, strides)  # type: ignore[return-value]


@dataclass(frozen=True)
class WrapperCall:
    """A launch or an extern call, in the function `scope`. `handle` names it in the provenance file."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: WrapperTensor
    scope: str
    handle: str


class WrapperWalk:
    """Both branches of a `cond` count, and a loop's body counts once, as in `tk.inspect`."""

    def __init__(self, module: ast.Module, lines: list[str], kernels: Collection[str]) -> None:
        self.sizes, self._lines, self._kernels = RecordedSizes(), lines, set(kernels)
        self.calls: list[WrapperCall] = []
        self.functions = {
            function.name: function
            for top in module.body
            for function in (top.body if isinstance(top, ast.ClassDef) else [top])
            if isinstance(function, ast.FunctionDef)
        }
        self._alternatives = dict(
            re.findall(r"(?m)^(\w+) = async_compile\.multi_kernel\(.*\[\s*(\w+)", "\n".join(lines))
        )
        self._names: dict[str, Any] = {}
        self._scopes: list[str] = []
        self._statements = 0

    def run(self) -> None:
        """The example inputs come first, for the sizes that `call` was compiled with."""
        for name in ("get_args", "benchmark_compiled_module", "call"):
            for statement in self.functions[name].body if name in self.functions else ():
                self._statement(statement)

    def _enter(self, name: str, given: Any) -> Any:
        if name in self._scopes:
            return None
        outer, self._names = self._names, {**self._names, "args": given, "return": None}
        self._scopes.append(name)
        for statement in self.functions[name].body:
            self._statement(statement)
        self._scopes.pop()
        result, self._names = self._names["return"], outer
        return result

    def _statement(self, statement: ast.stmt) -> None:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise ValueError(f"it takes more than {MAX_STATEMENTS:,} steps")
        match statement:
            case ast.Assign(targets=[target], value=value):
                self._assign(target, self._value(value))
            case ast.Expr(value=value):
                self._value(value)
            case ast.Return(value=ast.expr() as value):
                self._names["return"] = self._value(value)
            case ast.With() | ast.If() | ast.While() | ast.For() | ast.Try():
                for inner in (*statement.body, *getattr(statement, "orelse", ())):
                    self._statement(inner)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            is_known = isinstance(value, list) and len(value) == len(target.elts)
            for at, each in enumerate(target.elts):
                example = self._names.get(getattr(each, "id", ""), WrapperTensor())
                self._assign(each, value[at] if is_known else example)
        elif isinstance(target, ast.Name) and _SIZE_SYMBOL.fullmatch(target.id):
            self._names[target.id] = symbol(target.id)
            if isinstance(value, sympy.Expr) and (number := self.sizes.value(value)) is not None:
                self.sizes.values[symbol(target.id)] = number
        elif isinstance(target, ast.Name):
            if isinstance(value, WrapperTensor):
                value = replace(value, name=target.id, base=value.storage) if value.name else value
                value.name = target.id
            elif isinstance(value, sympy.Expr) and self.sizes.value(value) is None:
                value = symbol(target.id)  # so that no expression grows from line to line
            self._names[target.id] = value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=value) if type(value) is not int:
                return value
            case ast.Name(id=name):
                return self._names.get(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [self._value(item) for item in items]
            case ast.Attribute(value=ast.Name(id="torch"), attr=dtype):
                return dtype
            case ast.Subscript(value=whole, slice=ast.Constant(value=int(at))):
                if isinstance(found := self._value(whole), WrapperTensor):
                    return found.items.setdefault(at, WrapperTensor())
                return found[at] if isinstance(found, list) and at < len(found) else None
            case ast.Call() if (result := self._call(node)) is not NotImplemented:
                return result
            case ast.Constant() | ast.UnaryOp() | ast.BinOp() | ast.Call():
                return expression(node, lambda part: self._names.get(getattr(part, "id", "")))
        return None

    def _call(self, node: ast.Call) -> Any:
        callee = ast.unparse(node.func)
        if callee in ("max", "min", "int", "float") or callee.startswith("math."):
            return NotImplemented
        args = [self._value(arg) for arg in node.args]
        kwargs = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        owner, _, method = callee.rpartition(".")
        name = self._alternatives.get(owner, owner) if method == "run" else callee
        if found := re.fullmatch(r"self\.partitions\[(\d+)\]", callee):
            name = f"partition_{found[1]}"
        if name in self._kernels or (_OPS.match(callee) and callee != "aten.view.dtype"):
            return self._note(name, args, kwargs, node)
        if "stream" in kwargs or callee.startswith("cpp_fused"):
            raise ValueError(f"it launches {name:.60}, but has no Triton or C++ source for it")
        if method == "copy_":
            return self._note("aten.copy_", [self._names.get(owner), *args], {}, node)
        if found := re.match(r"(workspace\w*)\[.*?\.view\(.*?, (.*?)\)\.(\w+)(\(|$)", callee):
            result = self._note(f"torch.{found[3]}", [self._names.get(found[1])], {}, node)
            result.shape, result.strides = [self._value(ast.parse(found[2], mode="eval").body)], [1]
            return result
        if name in self.functions:
            return self._enter(name, args[0] if args else None)
        if isinstance(tensor := self._names.get(owner), WrapperTensor) and method in ("size", "stride"):
            numbers = tensor.shape if method == "size" else tensor.strides
            return numbers[int(args[0])] if numbers and args else numbers
        return self._tensor(callee, args, kwargs)

    def _note(self, name: str, args: list[Any], kwargs: dict[str, Any], node: ast.Call) -> WrapperTensor:
        above = "\n".join(self._lines[max(node.lineno - 4, 0) : node.lineno - 1])
        handles = re.findall(rf"\[Provenance debug handles\] ({re.escape(name)}:\d+)", above)
        scope = self._scopes[-1] if self._scopes else ""
        self.calls.append(WrapperCall(name, args, kwargs, WrapperTensor(), scope, handles[-1] if handles else ""))
        return self.calls[-1].result

    def _tensor(self, callee: str, args: list[Any], kwargs: dict[str, Any]) -> WrapperTensor:
        """An allocation, a view, or an assertion of a tensor's layout. Of any other result nothing is known."""
        match callee, args:
            case "assert_size_stride_grouped", [list(tensors), list(shapes), list(strides), *_]:
                for each in zip(tensors, shapes, strides, strict=True):
                    self._tensor("assert_size_stride", list(each), {})
            case "assert_size_stride" | "assert_tensor_metadata", [WrapperTensor() as tensor, shape, strides, *rest]:
                for known in (tensor, tensor.storage) if tensor.storage.shape is None else (tensor,):
                    if known.layout(self.sizes) is None:
                        known.shape, known.strides = shape, strides
                    known.dtype = rest[0] if callee == "assert_tensor_metadata" else known.dtype
            case "reinterpret_tensor", [WrapperTensor() as of, list(shape), list(strides), offset]:
                return WrapperTensor("", shape, strides, of.dtype, of.offset + offset, of.storage)
            case "torch.as_strided", [WrapperTensor() as of, list(shape), list(strides), *_]:  # example inputs
                return WrapperTensor("", shape, strides, of.dtype)
            case "aten.view.dtype", [WrapperTensor() as of, str(dtype)]:
                return replace(of, name="", dtype=dtype, base=of.storage)
            case "alloc_from_pool", [_, _, str(dtype), list(shape), list(strides)]:
                return WrapperTensor("", shape, strides, dtype)
            case _, [list(shape), list(strides), *rest] if re.match(r"(empty|rand)_strided", callee):
                return WrapperTensor("", shape, strides, str(kwargs.get("dtype") or rest[0]))
            case _, [WrapperTensor() as tensor, *_] if _SAME_TENSOR.search(callee):
                return tensor
        return WrapperTensor()


def distinct_elements(shape: list[int], strides: list[int]) -> int:
    return math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
