"""The kernels that a wrapper defines: as strings that it compiles, or as functions of its own."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.kernels.source import KernelSource


@dataclass(frozen=True)
class KernelDefinition:
    """`name` is the wrapper's. It has Triton's `source`, or else `cpp`. `comment` is the text just above it."""

    name: str
    comment: str
    source: KernelSource | None = None
    cpp: str = ""


def definitions_in(module: ast.Module, lines: list[str]) -> Iterator[KernelDefinition]:
    start = 0
    parts: list[ast.stmt] = []  # a kernel that is a function reaches from its imports to its last helper
    for at, statement in enumerate(module.body):
        match statement:
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(func=ast.Attribute(attr=how), args=[first, ast.Constant(value=str(text)), *_]),
            ) if how in ("triton", "cpp_pybinding"):
                comment = _comment_above(statement.lineno, lines)
                if how == "triton":
                    yield KernelDefinition(name, comment, KernelSource(text, str(getattr(first, "value", name))))
                else:
                    yield KernelDefinition(name, comment, cpp=text.strip("\n"))
        if isinstance(statement, (ast.Import, ast.ImportFrom)) and not parts:
            follows_an_import = at and isinstance(module.body[at - 1], (ast.Import, ast.ImportFrom))
            start = start if follows_an_import and not _comment_above(statement.lineno, lines) else statement.lineno
        elif _is_jitted(statement) or (parts and _is_constant(statement)):
            parts.append(statement)
        following = module.body[at + 1 : at + 2]
        if parts and not (following and (_is_jitted(following[0]) or _is_constant(following[0]))):
            text = "\n".join(lines[max(start, 1) - 1 : parts[-1].end_lineno]) + "\n"
            for kernel in (
                part for part in parts if isinstance(part, ast.FunctionDef) and len(part.decorator_list) > 1
            ):
                yield KernelDefinition(kernel.name, _comment_above(start, lines), KernelSource(text, kernel.name))
            parts = []


def _is_jitted(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.FunctionDef) and any(
        ast.unparse(decorator).startswith("triton.jit") for decorator in statement.decorator_list[-1:]
    )


def _is_constant(statement: ast.stmt) -> bool:
    """A global that a hand-written kernel reads."""
    value = statement.value if isinstance(statement, (ast.Assign, ast.AnnAssign)) else None
    return value is not None and (not isinstance(value, ast.Call) or "constexpr" in ast.unparse(value.func))


def _comment_above(line: int, lines: list[str]) -> str:
    first = line - 1
    while first > 0 and re.match("#(?! AOT ID)", lines[first - 1]):
        first -= 1
    return "\n".join(lines[max(first, 0) : max(line - 1, 0)])
