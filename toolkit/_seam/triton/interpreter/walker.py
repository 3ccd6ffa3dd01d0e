"""Triton's front end, made to take branches and loops where it would emit them."""

import ast
import importlib
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler.code_generator import BoundJITMethod, CodeGenerator
from triton.language.core import _unwrap_if_constexpr as plain
from triton.language.semantic import TritonSemantic

from toolkit._seam.triton.interpreter import Fault, regions

RETURNS_KEEP_CONSTEXPR = hasattr(CodeGenerator, "handle_returns")

Place = tuple[tuple[Any, ast.AST], ...]  # for each active call, outermost first: its function and its current statement


class _Return(Exception):
    pass


class _Semantic(TritonSemantic):
    def multiple_of(self, x: Any, values: list[int]) -> Any:
        self.builder.create_multiple_of(x.handle, values)
        return x

    def max_contiguous(self, x: Any, values: list[int]) -> Any:
        return x

    max_constancy = max_contiguous


class CallStack:
    """What the functions of one running program share.

    `builder` also has `decide(operation, *handles)`, which gives a value that control flow depends on.
    `on_iteration` gets the variables after each iteration of a `while` loop, and those after the one before.
    """

    def __init__(self, builder: Any, on_iteration: Callable[[list[Any], list[Any]], None]) -> None:
        self.builder, self.semantic, self.on_iteration = builder, _Semantic(builder), on_iteration
        self.library = importlib.import_module(f"triton.language.extra.{builder.backend}.libdevice")
        self.place: Place = ()
        self._walkers: dict[int, Walker] = {}

    def call(self, function: Any, arguments: dict[str, Any]) -> Any:
        """Run a `@triton.jit` function."""
        if id(function) not in self._walkers:
            self._walkers[id(function)] = Walker(function, self)
        return self._walkers[id(function)].run({name: as_value(value) for name, value in arguments.items()})


def as_value(value: Any) -> Any:
    """A Python object as the front end holds it."""
    if isinstance(value, tuple):
        return tl.tuple([as_value(item) for item in value])
    return value if isinstance(value, (tl.core.base_value, tl.constexpr)) else tl.constexpr(value)


def describe(place: Place) -> list[tuple[str, int, str]]:
    """For each call: the function's name, the line counted from its `def`, and that line's text."""
    lines = [(function, getattr(node, "lineno", 1)) for function, node in place]
    return [(function.__name__, line, function.src.split("\n")[line - 1].strip()) for function, line in lines]


@cache
def _context() -> Any:
    return ir.context()


@lru_cache(maxsize=1024)
def _body(source: str) -> list[ast.stmt]:
    return ast.parse(source).body[0].body  # type: ignore[attr-defined]


class Walker(CodeGenerator):
    """Runs the calls of one function."""

    def __init__(self, function: Any, stack: CallStack) -> None:
        settings = {"options": stack.builder.options, "codegen_fns": {}, "is_gluon": False, "file_name": ""}
        modules = {"triton.language.extra.libdevice": stack.library}
        scope, name = function.get_capture_scope(), function.__name__
        super().__init__(_context(), None, scope, name, function, module_map=modules, module=object(), **settings)
        self.stack, self.builder, self.semantic = stack, stack.builder, stack.semantic
        self.builder.module_map = modules
        self.lscope: dict[str, Any] = {}
        self._callers: Place = ()

    def run(self, arguments: dict[str, Any]) -> Any:
        outer = self.lscope, self._callers
        self.lscope, self._callers, result = arguments, self.stack.place, tl.constexpr(None)
        try:
            self.visit_compound_statement(_body(self.jit_fn.src))
        except _Return as returned:
            result = returned.args[0]
        except regions.NeedsScalars:
            self.stack.place = self._callers
            raise
        finally:
            callers, (self.lscope, self._callers) = self._callers, outer
        self.stack.place = callers
        return result

    def visit(self, node: Any) -> Any:
        if node is None:
            return None
        if isinstance(node, ast.stmt):
            self.stack.place = (*self._callers, (self.jit_fn, node))
        visitor = getattr(self, f"visit_{type(node).__name__}", None) or self.generic_visit
        return visitor(node)

    def _maybe_set_loc_to_name(self, value: Any, name: str) -> None:
        """There is no IR to name."""

    def call_JitFunction(self, fn: Any, args: Any, kwargs: dict[str, Any], caller_context: Any = None) -> Any:
        bound = fn.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return self.stack.call(fn, bound.arguments)

    def call_Function(self, node: Any, fn: Any, args: list[Any], kws: dict[str, Any]) -> Any:
        if isinstance(fn, BoundJITMethod) and id(fn.__func__) in regions.BUILTINS:
            fn, args = fn.__func__, [fn.__self__, *args]
        if id(fn) in regions.BUILTINS:
            return regions.BUILTINS[id(fn)](self, *args, **kws)
        return super().call_Function(node, fn, args, kws)

    def get_Attribute(self, lhs: Any, attr: str) -> Any:
        if isinstance(lhs, tl.tensor) and attr in ("reduce", "associative_scan"):
            return BoundJITMethod(lhs, getattr(tl.core, attr))
        return super().get_Attribute(lhs, attr)

    def visit_Return(self, node: ast.Return) -> None:
        def decay(value: Any) -> Any:
            if isinstance(value, tl.tuple):
                return tl.core.tuple([decay(item) for item in value], value.type if value.type.fields else None)
            return self.semantic.to_tensor(value) if isinstance(plain(value), (int, float)) else value

        value = self.visit(node.value)
        raise _Return(as_value(value if RETURNS_KEEP_CONSTEXPR else decay(value)))

    def _is_true(self, condition: Any) -> bool:
        if not isinstance(condition, tl.tensor):
            return bool(plain(condition))
        if condition.type.is_block() and condition.type.numel != 1:
            raise regions.NeedsScalars("a condition must be a scalar. Use tl.where on blocks")
        return self.builder.decide("is_true", self.semantic.cast(condition, tl.int1).handle)

    def visit_If(self, node: ast.If) -> None:
        self.visit_compound_statement(node.body if self._is_true(self.visit(node.test)) else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self.visit(node.test)
        value = self.visit(node.body if self._is_true(condition) else node.orelse)
        return self.semantic.to_tensor(value) if isinstance(condition, tl.tensor) else value

    def _iterate(self, body: list[ast.stmt], **counter: Any) -> None:
        """One iteration of a loop. Names that it makes end with it, and those that it carries keep their types."""
        before, place = self.lscope, self.stack.place
        self.lscope = {**before, **counter}
        self.visit_compound_statement(body)
        self.stack.place = place
        for name in before.keys() - counter.keys():
            old, new = before[name], self.lscope[name]
            if old is not new and isinstance(old, tl.tensor) and old.type != new.type:
                raise Fault(f"the loop changes the type of {name} from {old.type} to {new.type}, which Triton refuses")
            before[name] = new
        self.lscope = before

    def _counter(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        bounds = [self.semantic.to_tensor(bound) for bound in (start, stop, step)]
        if any(bound.type.is_block() and bound.type.numel != 1 for bound in bounds):
            raise regions.NeedsScalars("the bounds of a loop must be scalars")
        promote = self.semantic.integer_promote_impl
        kind = promote(promote(bounds[0].dtype, bounds[1].dtype), bounds[2].dtype)
        at, end, stride = (self.builder.create_unsplat(self.semantic.cast(bound, kind).handle) for bound in bounds)
        for _ in range(self.builder.decide("trip_count", at, end, stride)):
            yield tl.tensor(at, kind)
            at = self.builder.create_add(at, stride)

    def visit_For(self, node: Any) -> None:
        kind, bounds = self.visit(node.iter.func), [self.visit(bound) for bound in node.iter.args]
        if kind not in (range, tl.range, tl.static_range):
            raise Fault("Triton loops over range, tl.range and tl.static_range alone")
        loop = (tl.range if kind is range else kind)(*bounds, **dict(map(self.visit, node.iter.keywords)))
        if kind is tl.static_range:
            for i in range(plain(loop.start), plain(loop.end), plain(loop.step)):
                self.lscope[node.target.id] = tl.constexpr(i)
                self.visit_compound_statement(node.body)
        else:
            for counter in self._counter(loop.start, loop.end, loop.step):
                self._iterate(node.body, **{node.target.id: counter})

    def visit_While(self, node: ast.While) -> None:
        def variables(values: Any) -> Iterator[Any]:
            for value in values:
                if isinstance(value, tl.tuple):
                    yield from variables(value)
                elif isinstance(value, tl.core.base_value) and not isinstance(value, tl.constexpr):
                    handles: list[Any] = []
                    value._flatten_ir(handles)
                    yield from (getattr(handle, "data", handle) for handle in handles)

        before: list[Any] = []
        while self._is_true(getattr(condition := self.visit(node.test), "condition", condition)):
            self._iterate(node.body)
            now = list(variables(self.lscope.values()))
            self.stack.on_iteration(now, before)
            before = now
