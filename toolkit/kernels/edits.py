"""A generated kernel that was edited by hand: the user's text, and how it goes into Inductor's module."""

import ast
import os
from dataclasses import dataclass
from pathlib import Path

from toolkit.digests import digest_of_text
from toolkit.errors import FileError, ToolkitError
from toolkit.kernels.source import KernelSource

MOST_CHARACTERS = 1_000_000
_PREFIX = "edit:"
_SOURCES: dict[str, str] = {}  # of each edit that this process has read, by its name


@dataclass(frozen=True)
class Edit:
    """A saved tuning holds the `name` alone, which is a digest of the code. Comments and layout are not in it."""

    name: str
    source: str = ""

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Edit":
        """From the text of the kernel and its helpers, or from a file that has it."""
        source = _read(given)
        tree = _parse(source)
        kernel = _kernel_in(tree)
        kernel.name, kernel.decorator_list = "kernel", []
        _SOURCES[name := _PREFIX + digest_of_text(ast.unparse(tree))[:16]] = source
        return cls(name, source)

    @classmethod
    def named(cls, name: str) -> "Edit | None":
        """The edit that a tuning's variant names. None if that is no edit."""
        return cls(name, _SOURCES.get(name, "")) if name.startswith(_PREFIX) else None

    def apply(self, text: str, kernel_name: str) -> str:
        """Inductor's module with the edited functions. Its decorator stays, since the wrapper relies on that."""
        if not (source := self.source or _SOURCES.get(self.name)):
            raise ToolkitError(
                f"it is {self.name:.40}, and a saved tuning holds no code. Make that edit again with kernel.edit "
                "before the first call, or give its file to python -m toolkit run --edit."
            )
        original, tree = KernelSource(text, kernel_name), _parse(source)
        kernel, lines, own_lines = _kernel_in(tree), source.split("\n"), text.split("\n")
        _check_signature(original, kernel)
        defined = {kernel_name, *(node.name for node in tree.body if isinstance(node, ast.FunctionDef))}
        replaced = {number for each in original.functions if each.name in defined for number in _span(each)}
        kept = [line for number, line in enumerate(own_lines, 1) if number not in replaced]
        decorators = own_lines[_span(original.function)[0] - 1 : original.function.lineno - 1]
        heading = lines[kernel.lineno - 1].replace(kernel.name, kernel_name, 1)
        return "\n".join([*kept, *lines[: _span(kernel)[0] - 1], *decorators, heading, *lines[kernel.lineno :], ""])

    def line_of(self, offset: int, text: str) -> int | None:
        """The user's line that has this text, `offset` lines below the `def` of one of the functions."""
        lines = self.source.split("\n")
        numbers = (node.lineno + offset for node in _parse(self.source).body if isinstance(node, ast.FunctionDef))
        return next((n for n in numbers if n <= len(lines) and lines[n - 1].strip() == text.strip()), None)


def _read(given: object) -> str:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and "\n" not in given and "def " not in given):
        try:
            with Path(given).expanduser().open(encoding="utf-8-sig") as file:
                given = file.read(MOST_CHARACTERS + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "it is not UTF-8 text"
            raise FileError(f"Cannot read {given!s:.200}: {reason}. Give the kernel's text, or its file.") from None
    if not isinstance(given, str):
        raise ToolkitError(f"An edit is the changed text of kernel.source, or a file, not a {type(given).__name__}.")
    if len(given) > MOST_CHARACTERS:
        raise ToolkitError(
            f"An edit has at most {MOST_CHARACTERS:,} characters. Give the kernel and its helpers alone."
        )
    return str(given).replace("\r\n", "\n")


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError as error:
        where = f"at line {error.lineno}: {(error.text or '').strip():.200}"
        raise ToolkitError(f"The edit is not valid Python ({error.msg}), {where}") from None


def _kernel_in(tree: ast.Module) -> ast.FunctionDef:
    """In `kernel.source` it is the function with no decorator, and in `kernel.module` the one with Inductor's."""
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    found = [node for node in functions if node.name.startswith("triton_")] or [
        node for node in functions if not node.decorator_list or _heuristics(node)
    ]
    if len(found := found or functions) != 1:
        raise ToolkitError(
            f"An edit holds one kernel, and this has {len(found)}. Keep the kernel's name, and put @triton.jit on "
            "each helper."
        )
    return found[0]


def _heuristics(function: ast.FunctionDef) -> list[str]:
    decorators = map(ast.unparse, function.decorator_list)
    return [text for text in decorators if text.startswith("triton_heuristics.")]


def _span(function: ast.FunctionDef) -> range:
    first = function.decorator_list[0] if function.decorator_list else function
    return range(first.lineno, (function.end_lineno or 0) + 1)


def _check_signature(original: KernelSource, kernel: ast.FunctionDef) -> None:
    if (given := ast.unparse(kernel.args)) != (expected := ast.unparse(original.function.args)):
        raise ToolkitError(
            f"The edit takes ({given:.300}), but Inductor's wrapper passes ({expected:.300}). Keep the parameters "
            "as they are, and set a constant of your own in the body."
        )
    others = {*map(ast.unparse, kernel.decorator_list)} - {*map(ast.unparse, original.function.decorator_list)}
    if others:
        raise ToolkitError(
            f"The edit's decorator @{min(others):.40} is not Inductor's, which always stays. Edit kernel.source, "
            "which has none, and choose a config with kernel.compile(...)."
        )
