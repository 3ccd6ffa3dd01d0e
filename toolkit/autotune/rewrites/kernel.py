"""What a rewrite is: a function, known by its name, that reads and edits the syntax of one generated kernel."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from toolkit.autotune.rewrites.syntax import (
    calls,
    expression,
    integer,
    match,
    reads,
    replaced,
    statements,
    text,
    writes,
)
from toolkit.errors import ToolkitError
from toolkit.kernels.source import KernelSource

Value = TypeVar("Value")
Config = dict[str, int]


class Declined(Exception):
    """A rewrite's precondition does not hold."""


def need(condition: Value | None, what: str) -> Value:
    """Decline the kernel unless the condition is true; return it otherwise."""
    if not condition:
        raise Declined(f"it needs {what}")
    return condition


class Kernel(KernelSource):
    """The module of one kernel. `body` is its list of statements; `axes` and `seeds` go to the tuner.

    >>> kernel = Kernel(source, name)
    >>> kernel.replace("libdevice.exp($x)", "tl.exp($x)")
    >>> kernel.source()
    """

    def __init__(self, source: str, name: str) -> None:
        super().__init__(source, name)
        try:
            self.decorator  # noqa: B018  (it raises for a module that holds no generated kernel of this name)
        except ValueError as error:
            raise Declined(str(error)) from None
        self.axes: dict[str, tuple[int, ...]] = {}
        self.seeds: list[Config] = []

    @property
    def body(self) -> list[ast.stmt]:
        return self.function.body

    def source(self) -> str:
        """The whole module, as edited."""
        return text(self.module) + "\n"

    def size(self, name: str) -> int | None:
        """The value of `xnumel`, `r0_numel` or another name, where it is fixed in the code."""
        return integer(self.definition(name))

    # ---- reading the code

    def walk(self) -> Iterator[ast.stmt]:
        """Every statement in the order of the text, those inside loops too."""
        return _walk(self.body)

    def row_loops(self) -> list[ast.For]:
        """The loops over the reduced axis."""
        return [s for s in self.body if isinstance(s, ast.For) and text(s.target) == "r0_offset"]

    def definition(self, name: str) -> ast.expr | None:
        """The expression that a name always stands for. None for parameters and for names that change."""
        values = {}
        for statement in self.walk():
            if isinstance(statement, ast.Assign):
                target = statement.targets[0]
            elif isinstance(statement, ast.AnnAssign | ast.AugAssign | ast.For):
                target = statement.target
            else:
                continue
            if isinstance(target, ast.Name) and target.id != name:
                continue
            if name in writes(target):
                if not isinstance(statement, ast.Assign | ast.AnnAssign) or not isinstance(target, ast.Name):
                    return None
                values[text(statement.value or target)] = statement.value
        value = next(iter(values.values())) if len(values) == 1 else None
        return None if value is None or name in reads(value) else value

    def resolve(self, node: ast.expr) -> ast.expr:
        """Follow names to the expression that made the value, past casts to float32."""
        while True:
            if isinstance(node, ast.Name) and (value := self.definition(node.id)) is not None:
                node = value
            elif holes := match("$x.to(tl.float32)", node):
                node = holes["x"]
            else:
                return node

    def downstream(self, names: Iterable[str]) -> set[str]:
        """The names themselves, and all that are computed from them."""
        return _reach(names, [(reads(s), writes(s)) for s in self.walk() if not isinstance(s, ast.For)])

    def upstream(self, names: Iterable[str]) -> set[str]:
        """The names themselves, and all that they are computed from."""
        return _reach(names, [(writes(s), reads(s)) for s in self.walk() if not isinstance(s, ast.For)])

    # ---- editing the code

    def replace(self, pattern: str, template: str, where: Callable[[ast.stmt], bool] = lambda _: True) -> int:
        """Rewrite each expression that matches, in the statements that `where` accepts. Returns how many did."""
        count = 0

        def change(node: ast.expr) -> str | None:
            nonlocal count
            if (holes := match(pattern, node)) is None:
                return None
            count += 1
            return re.sub(r"\$(\w+)", lambda hole: f"({text(holes[hole[1]])})", template)

        for statement in list(self.walk()):
            if not isinstance(statement, ast.For) and where(statement):
                replaced(statement, change)
        return count

    def splice(self, old: ast.stmt, new: str | list[ast.stmt]) -> None:
        """Put some statements, or none, in the place of one."""
        for block in [self.body, *(s.body for s in self.walk() if isinstance(s, ast.For))]:
            if old in block:
                place = block.index(old)
                block[place : place + 1] = statements(new) if isinstance(new, str) else new
                return
        raise ValueError(f"`{text(old)}` is no statement of this kernel")

    def add_helper(self, code: str) -> None:
        """Define a `@triton.jit` function ahead of the kernel, once."""
        for helper in statements(code):
            if all(getattr(node, "name", None) != getattr(helper, "name", "") for node in self.module.body):
                self.module.body.insert(self.module.body.index(self.function), helper)

    def add_tunable(self, name: str, values: Iterable[int]) -> None:
        """Give the kernel one more constexpr parameter, for which the tuner tries these values."""
        self.function.args.args.append(ast.arg(name, expression("tl.constexpr")))
        self.set_signature({**self.signature, name: "constexpr"})
        self.axes[name] = tuple(values)

    def set_signature(self, signature: dict[str, str]) -> None:
        entry = self.entries("triton_meta").get("signature")
        replaced(self.decorator, lambda node: repr(signature) if node is entry else None)

    def prune(self) -> None:
        """Drop the assignments that nothing reads. Fixed sizes stay."""
        parameters = set(self.signature)
        while True:
            used = reads(ast.Module(self.body, []))
            dead = [s for s in self.walk() if isinstance(s, ast.Assign | ast.AnnAssign) and not writes(s) & used]
            dead = [s for s in dead if not writes(s) & parameters and not _has_effect(s)]
            if not dead:
                return
            for statement in dead:
                self.splice(statement, [])


def _walk(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        if isinstance(statement, ast.For):
            yield from _walk(statement.body)


def _reach(names: Iterable[str], flows: list[tuple[set[str], set[str]]]) -> set[str]:
    found = set(names)
    while more := {name for before, after in flows if before & found for name in after} - found:
        found |= more
    return found


def _has_effect(statement: ast.stmt) -> bool:
    return any(re.search("atomic|assert|asm|store", text(call.func)) for call in calls(statement))


Edit = Callable[[Kernel], None]


@dataclass(frozen=True)
class Rewrite:
    name: str
    edit: Edit
    summary: str
    approximate: bool
    built_in: bool


REWRITES: dict[str, Rewrite] = {}


def rewrite(edit: Edit | None = None, *, approximate: bool = False) -> Callable:
    """Add a rewrite under its function's name; a second definition replaces the first.

    The function edits a `Kernel`, or declines it through `need`. The first paragraph of its docstring says what it
    does and why that is faster.

    >>> @rewrite(approximate=True)
    ... def hardware_log(kernel):
    ...     '''Takes logarithms with one instruction.'''
    ...     need(kernel.replace("tl_math.log($x)", "libdevice.fast_logf($x)"), "a logarithm")
    """

    def register(edit: Edit) -> Edit:
        name = getattr(edit, "__name__", "")
        if not name.isidentifier():
            raise ToolkitError("A rewrite is saved by its name, and this one has none. Define it with `def`.")
        built_in = (edit.__module__ or "").startswith(f"{__package__}.rules.")
        if not built_in and name in REWRITES and REWRITES[name].built_in:
            raise ToolkitError(f"{name} is a built-in rewrite, which saved tunings may name. Choose another name.")
        summary = " ".join((inspect.getdoc(edit) or "A rewrite of your own.").split("\n\n")[0].split())
        REWRITES[name] = Rewrite(name, edit, summary, approximate, built_in)
        return edit

    return register if edit is None else register(edit)


def lookup(name: str) -> Rewrite:
    if not isinstance(name, str) or name not in REWRITES:
        raise ToolkitError(
            f"No rewrite is named {name!r}. If it is your own, run its definition first. Known: {', '.join(REWRITES)}."
        )
    return REWRITES[name]
