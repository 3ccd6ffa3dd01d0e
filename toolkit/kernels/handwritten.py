"""A `@triton.jit` kernel as it stands now, in a form that another process can compile and launch.

Triton remembers a kernel's helpers from its first launch, and finds source through files that a cell does not have.
So the kernel, its helpers and the globals that they name are copied as text and values, and built again.
"""

import ast
import linecache
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module
from typing import Any

import cloudpickle
import torch
import triton

from toolkit._seam.triton import jit
from toolkit.digests import digest_of_text
from toolkit.records.target import Target
from toolkit.records.tuning import Config

_LIBRARIES = {"triton", "torch", "numpy", *sys.stdlib_module_names}


@dataclass(frozen=True)
class KernelCopy:
    """Functions as (name, text, scope), the kernel first. A scope says how to get each global again."""

    functions: tuple[tuple[str, str, tuple[Any, ...]], ...]

    @classmethod
    def of(cls, kernel: Any) -> "KernelCopy":
        order, functions = [kernel], []

        def entry(value: Any, paths: list[list[str]]) -> tuple[Any, ...]:
            if isinstance(value, types.ModuleType):
                if value.__name__.split(".")[0] in _LIBRARIES:
                    return "import", value.__name__, None
                return "module", value.__name__, scope(vars(value), paths)
            if (python := jit.python_function(value)) is None:
                return "value", cloudpickle.dumps(value)
            if python.__module__.split(".")[0] in _LIBRARIES:
                return "import", python.__module__, python.__name__
            if not any(value is known for known in order):
                order.append(value)
            return "function", next(i for i, known in enumerate(order) if known is value)

        def scope(names: dict[str, Any], paths: list[list[str]]) -> tuple[Any, ...]:
            roots = sorted({path[0] for path in paths if path} & names.keys())
            return tuple((root, entry(names[root], [p[1:] for p in paths if p[:1] == [root]])) for root in roots)

        for function in order:  # grows as helpers are found
            decorator, source, names = jit.definition(function)
            functions.append((function.__name__, f"@{decorator}\n{source}", scope(names, _paths(source))))
        return cls(tuple(functions))

    @cached_property
    def digest(self) -> str:
        return digest_of_text(repr(self.functions))

    @property
    def source(self) -> str:
        return "\n\n".join(text.split("\n", 1)[1] for _, text, _ in self.functions)

    def build(self) -> Any:
        """A new JITFunction, which has compiled nothing."""
        return _build(self)


def _paths(source: str) -> list[list[str]]:
    """Each name in the text, with the attributes that follow it."""
    paths = []
    for node in ast.walk(ast.parse(source)):
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path, node = [node.attr, *path], node.value
        if isinstance(node, ast.Name):
            paths.append([node.id, *path])
    return paths


@lru_cache(maxsize=64)
def _build(copy: KernelCopy) -> Any:
    built: dict[int, Any] = {}

    def value(kind: str, first: Any, second: Any = None) -> Any:
        if kind == "import":
            return getattr(import_module(first), second) if second else import_module(first)
        if kind == "module":
            module = types.ModuleType(first)
            vars(module).update({name: value(*entry) for name, entry in second})
            return module
        return build(first) if kind == "function" else cloudpickle.loads(first)

    def build(index: int) -> Any:
        if index not in built:
            name, text, scope = copy.functions[index]
            path = f"<kernel {copy.digest}-{index}>"
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
            names = {key: value(*entry) for key, entry in scope if entry != ("function", index)}
            names |= {"triton": triton, "__name__": f"tuned_{copy.digest}_{index}"}
            exec(compile(text, path, "exec", dont_inherit=True), names)
            built[index] = names[name]
        return built[index]

    return build(0)


@dataclass(frozen=True)
class Pointer:
    """All that compiling needs to know of a tensor argument. Its `repr` is in the keys of stored trials."""

    dtype: torch.dtype
    misalignment: int
    storage_bytes: int

    def data_ptr(self) -> int:
        return self.misalignment

    def ptr_range(self) -> int:
        return self.storage_bytes


@dataclass(frozen=True)
class HandWrittenKernel:
    """One config's launch: `arguments` by name with Pointers for tensors, and the grid that the config gives."""

    copy: KernelCopy
    target: Target
    arguments: dict[str, Any]
    grid: tuple[int, int, int]

    def compile(self, config: Config) -> Any:
        """Triton's CompiledKernel, specialised as a launch would be. Needs no GPU."""
        keywords = {**self.arguments, **config}
        settings = {name: value for name, value in keywords.items() if not isinstance(value, Pointer)}
        return jit.compile_for(self.copy.build(), self.target, keywords, settings)

    def launcher(self, config: Config, device: int) -> Callable[..., object]:
        """`launch(*tensors, stream=)` on the current GPU, for the tensor arguments in the order of the parameters."""
        given = {**self.arguments, **config}
        parameters = self.copy.build().signature.parameters
        values = [given.get(name, parameter.default) for name, parameter in parameters.items()]
        run = self.compile(config)[self.grid]

        def launch(*tensors: torch.Tensor, stream: int) -> None:
            rest = iter(tensors)
            run(*(next(rest) if isinstance(value, Pointer) else value for value in values), stream=stream)

        return launch
