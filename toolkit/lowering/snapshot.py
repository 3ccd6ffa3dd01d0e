"""A copy of a definition with the globals, closure values and helpers that it reads, so that an op keeps its values.

Its digest describes the copy, and so tells apart ops that are alive together. It need not see what is read from
elsewhere, such as a file: the keys of the disk caches hold a fingerprint of each trace.
"""

import argparse
import contextlib
import copy
import dis
import enum
import itertools
import sys
import types
from collections.abc import Iterator
from functools import partial, update_wrapper
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from toolkit._seam.inductor.lowering import dispatch, schemas
from toolkit.lowering.fingerprint import digest

# Code in these is not copied.
_LIBRARIES = {"numpy", "sympy", "toolkit", "torch", "triton"} | sys.stdlib_module_names
_BY_REPR = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device, np.generic)
_BY_REPR += (torch.finfo, torch.iinfo, torch.Size, PurePath)  # type: ignore[assignment]
_MAX_OBJECTS, _MAX_DEPTH, _MAX_ELEMENTS = 20_000, 40, 1 << 16
_PLAIN_DATA = (*_BY_REPR, tuple, list, dict, set, frozenset, np.ndarray)
_late_names = itertools.count()


def _module_name(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
    return name if isinstance(name, str) else type(thing).__module__


def _is_library(thing: Any) -> bool:
    module = _module_name(thing)
    return module.partition(".")[0] in _LIBRARIES and not module.startswith(("toolkit.library", "toolkit.bench"))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _global_names(code: types.CodeType) -> list[str]:
    instructions = (instruction for each in _codes(code) for instruction in dis.get_instructions(each))
    return sorted({each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


class Snapshot:
    """A private copy of `value` in `.value`, and a digest of all that it holds.

    Unless it `is_complete`, it knows some object only by its address, which means nothing once the snapshot is gone.
    """

    def __init__(self, value: Any) -> None:
        self._tokens: list[str] = []
        self._seen: dict[int, tuple[int, Any, Any]] = {}
        self._attributes: set[str] = set()
        self._modules: list[tuple[types.ModuleType, types.ModuleType]] = []  # each with its copy
        self._late: list[Any] = []  # fills in a name that was not defined yet
        self._depth = 0
        self.is_complete = True
        self.value = self._take(value)
        self._fill_modules()
        self.digest = digest(self._tokens)

    def resolve(self) -> None:
        """Take the names that were defined after the snapshot, such as a helper further down a file."""
        self._late = [fill for fill in list(self._late) if not fill()]

    def _note(self, *tokens: object) -> None:
        self._tokens += map(str, tokens)

    def _shared(self, value: Any) -> Any:
        """What cannot be copied is known by its address. The snapshot keeps it alive, so no other object has that."""
        self._note(id(value))
        self.is_complete = False
        return value

    def _take(self, value: Any) -> Any:
        if isinstance(value, _BY_REPR):
            self._note(type(value).__name__, repr(value))
            return value
        if id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
            return self._seen[id(value)][2]
        if len(self._seen) > _MAX_OBJECTS or self._depth > _MAX_DEPTH:
            return self._shared(value)
        self._depth += 1
        try:
            self._remember(value, value)
            self._note("<", type(value).__qualname__)
            result = self._remember(value, self._copy(value))
            self._note(">")
            return result
        finally:
            self._depth -= 1

    def _remember(self, value: Any, result: Any) -> Any:
        self._seen[id(value)] = (self._seen.get(id(value), (len(self._seen),))[0], value, result)
        return result

    def _copy(self, value: Any) -> Any:
        if isinstance(value, dispatch.Handle):
            self._note(value.overload)
            return value.frozen()  # type: ignore[attr-defined]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._take, value))
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return self._take(type(value))._make(map(self._take, value))
        if type(value) in (set, frozenset):
            return type(value)(map(self._take, sorted(value, key=repr)))
        if isinstance(value, dict):
            result = self._remember(value, copy.copy(value))
            for key, item in list(value.items()):
                self._take(key)
                result[key] = self._take(item)
            if not _is_library(type(value)):
                self._shared(value)
            return result
        if isinstance(value, partial):
            return partial(self._take(value.func), *self._take(value.args), **self._take(value.keywords))
        if isinstance(value, types.MethodType):
            return types.MethodType(self._take(value.__func__), self._take(value.__self__))
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return self._data(value)
        return self._object(value)

    def _function(self, function: Any) -> Any:
        code, scope = function.__code__, function.__globals__
        module = sys.modules.get(scope.get("__name__"))
        if module is not None and _is_library(module):
            self._note(module.__name__, code.co_qualname, code.co_firstlineno)
            if not function.__closure__ or "<locals>" not in code.co_qualname or module.__name__.startswith("toolkit"):
                self._note(function.__name__)
                return function
            own_scope, names = scope, []
        else:
            for each in _codes(code):
                constants = [sorted(map(repr, c)) if type(c) is frozenset else c for c in each.co_consts]
                self._note(each.co_code, each.co_names, each.co_varnames, each.co_freevars, each.co_exceptiontable)
                constants = [c for c in constants if type(c) is not type(code)]
                self._note(each.co_argcount, each.co_kwonlyargcount, constants)
                self._attributes.update(each.co_names, (c for c in each.co_consts if isinstance(c, str)))
            own_scope = {key: scope[key] for key in ("__builtins__", "__name__", "__package__") if key in scope}
            names = _global_names(code)
            if {"eval", "exec", "globals"} & set(names):  # these look names up as the function runs
                own_scope = self._shared(dict(scope))
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        result = self._remember(function, types.FunctionType(code, own_scope, function.__name__, None, cells))
        update_wrapper(result, function)
        del result.__wrapped__
        for name in names:
            if name in scope or name not in function.__builtins__:
                self._fill(partial(own_scope.__setitem__, name), partial(scope.__getitem__, name))
        for own, cell in zip(cells, function.__closure__ or (), strict=True):
            self._fill(partial(setattr, own, "cell_contents"), partial(getattr, cell, "cell_contents"))
        result.__defaults__, result.__kwdefaults__ = map(self._take, (function.__defaults__, function.__kwdefaults__))
        vars(result).update(self._take(dict(vars(function))))
        return result

    def _fill(self, put: Any, get: Any) -> None:
        def fill() -> bool:
            try:
                value = get()
            except (KeyError, ValueError):
                return False
            put(self._take(value))
            return True

        if not fill():
            self._note("late", next(_late_names))
            self._late.append(fill)

    def _module(self, module: types.ModuleType) -> Any:
        self._note(module.__name__)
        if _is_library(module):
            return module
        result = types.ModuleType(module.__name__)
        vars(result)["__getattr__"] = partial(getattr, module)
        self._modules.append((module, result))
        return result

    def _fill_modules(self) -> None:
        """Copy each module's plain data, and whatever else of it any of the code names, which may be more code."""
        while missing := [
            (name, value, own)
            for module, own in self._modules
            for name, value in sorted(vars(module).items())
            if name not in vars(own) and not name.startswith("__")
            if name in self._attributes or isinstance(value, _PLAIN_DATA)
        ]:
            for name, value, own in missing:
                self._note(own.__name__, name)
                setattr(own, name, self._take(value))

    def _class(self, kind: type) -> Any:
        self._note(kind.__module__, kind.__qualname__)
        if _is_library(kind):
            return kind
        members = {}
        for base in reversed(kind.__mro__):
            self._note(base.__qualname__)
            for name, member in () if _is_library(base) else list(vars(base).items()):
                is_method = isinstance(member, (types.FunctionType, staticmethod, classmethod, property))
                if is_method or not name.startswith(("__", "_abc_")):
                    self._note(name)
                    members[name] = self._take(member)
        if type(kind) is not type or any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1]):
            return kind  # making a subclass would run the user's code
        return type(kind.__name__, (kind,), {**members, "__module__": kind.__module__})

    def _data(self, data: Any) -> Any:
        is_tensor = isinstance(data, torch.Tensor)
        if np.prod(data.shape) > _MAX_ELEMENTS or (is_tensor and type(data) not in (torch.Tensor, torch.nn.Parameter)):
            return self._shared(data)
        with contextlib.suppress(Exception), dispatch.outside_any_trace():
            self._note(data.dtype, data.shape, data.tolist())
            return data.detach().clone() if is_tensor else data.copy()
        return self._shared(data)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, (staticmethod, classmethod)):
            return kind(self._take(value.__func__))
        if isinstance(value, property):
            return property(self._take(value.fget))
        if isinstance(value, enum.Enum):
            self._note(value.name)
            self._take(value.value)
            return value
        if kind.__name__ == "_lru_cache_wrapper":
            return self._take(value.__wrapped__)
        if isinstance(value, (types.SimpleNamespace, argparse.Namespace, torch.nn.Module)) or not _is_library(kind):
            if not hasattr(value, "__dict__") or any(vars(base).get("__slots__") for base in kind.__mro__):
                return self._shared(value)
            kind = self._take(kind)
            try:
                result = self._remember(value, kind() if kind is types.SimpleNamespace else object.__new__(kind))
            except TypeError:  # it has state in C
                return self._shared(value)
            vars(result).update(self._take(dict(vars(value))))
            return result
        owner = getattr(value, "__self__", None) if isinstance(value, types.BuiltinMethodType) else None
        if owner is not None and not isinstance(owner, (types.ModuleType, type)) and _module_name(value) == "builtins":
            return getattr(self._take(owner), value.__name__)  # such as the `get` of a dict
        if callable(value) and hasattr(value, "__name__") and _is_library(value):
            self._note(_module_name(value), value.__name__, schemas.qualified_name(value))
        elif kind.__name__.endswith(("_descriptor", "_tuplegetter")) or _module_name(kind) == "logging":
            self._note(kind.__name__)
        elif _module_name(kind).partition(".")[0] in ("sympy", "fractions", "decimal", "typing", "re"):
            self._note(repr(value))
        else:
            return self._shared(value)
        return value
