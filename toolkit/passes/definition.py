"""`@graph_pass`: a function of an FX graph, with a name, a stage and a digest."""

import functools
import uuid
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, get_args, overload

from torch.fx import Graph

from toolkit.compiler.plan import Stage
from toolkit.digests import digest
from toolkit.errors import ToolkitError
from toolkit.lowering.snapshot import Snapshot

PassFunction = Callable[[Graph], int | None]
# The latest pass of each name, which is how a saved tuning finds one of the user's.
DEFINED: dict[str, "Pass"] = {}


class Pass:
    """What `@graph_pass` gives. Calling it calls the function, with no checks."""

    def __init__(self, function: PassFunction, stage: Stage, name: str) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.stage, self.name = function, stage, name

    def __call__(self, graph: Graph) -> int | None:
        return self.function(graph)

    @property
    def digest(self) -> str:
        """Of the function's code, and of the globals, closure values and helpers that it would read now.

        If it reads an object whose state cannot be seen, no two digests are equal, so that nothing is cached.
        """
        return digest(_package_digest(), self.code_digest or uuid.uuid4().hex)

    @property
    def code_digest(self) -> str:
        """As `digest`, but the same in every version of the toolkit. Empty if it reads what cannot be seen."""
        snapshot = Snapshot(self.function)
        return snapshot.digest if snapshot.is_complete else ""

    def __repr__(self) -> str:
        return f"<{self.stage} pass {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """The decorator has taken the function's name, so pickle would not find the function by it."""
        module = getattr(self.function, "__module__", "__main__")
        if module != "__main__" and getattr(import_module(module), self.name, None) is self:
            return _imported, (module, self.name)
        return Pass, (self.function, self.stage, self.name)


def _imported(module: str, name: str) -> Pass:
    return getattr(import_module(module), name)


@functools.cache
def _package_digest() -> str:
    """A snapshot knows the toolkit's own functions by their names alone."""
    return digest(*(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))))


@overload
def graph_pass(function: PassFunction, /, *, stage: Stage = ..., name: str | None = ...) -> Pass: ...
@overload
def graph_pass(*, stage: Stage = ..., name: str | None = ...) -> Callable[[PassFunction], Pass]: ...
def graph_pass(function: Any = None, /, *, stage: Stage = "post_grad", name: str | None = None) -> Any:
    """Make a pass of a function that changes a `torch.fx.Graph` in place, and returns the number of places changed.

    A "pre_grad" pass sees the model's own calls. A "joint" pass sees the forward and backward passes as one graph of
    ATen ops, and a "post_grad" pass sees each of the two just before it is lowered.

    >>> @passes.graph_pass(stage="post_grad")
    ... def halve_by_multiplying(graph):
    ...     found = [(node, call) for node, call in passes.calls(graph, "div") if call.other == 2]
    ...     for node, call in found:
    ...         passes.replace(node, lambda x: x * 0.5, call.input)
    ...     return len(found)
    """
    if stage not in get_args(Stage):
        raise ToolkitError(f"stage is {stage!r:.40}. Use 'pre_grad', 'joint' or 'post_grad'.")
    if function is None:
        return functools.partial(graph_pass, stage=stage, name=name)
    if not callable(function):
        raise ToolkitError(f"graph_pass decorates a function, and got {function!r:.40}. Name the stage: stage='joint'.")
    name = str(name or getattr(function, "__name__", type(function).__name__))
    DEFINED[name] = Pass(function, stage, name)
    return DEFINED[name]
