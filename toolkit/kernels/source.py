"""The one reader of the module that holds a Triton kernel. It parses the text, and never runs it."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from toolkit.records.kernel import MemoryAccess


class KernelSource:
    """A module as Inductor writes it: imports, helpers, and the function `name` under a `triton_heuristics` decorator.

    >>> KernelSource(kernel.module, kernel.function).signature
    {'in_ptr0': '*bf16', 'out_ptr0': '*bf16', 'xnumel': 'i32', 'XBLOCK': 'constexpr'}
    """

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name

    @cached_property
    def module(self) -> ast.Module:
        return ast.parse(self.text)

    @property
    def functions(self) -> list[ast.FunctionDef]:
        """The kernel and its helpers, in the order of the text."""
        return [node for node in self.module.body if isinstance(node, ast.FunctionDef)]

    @cached_property
    def function(self) -> ast.FunctionDef:
        named = [node for node in self.functions if node.name == self.name]
        if not named:
            raise ValueError(f"it needs a function named {self.name}")
        return named[-1]

    # ---- what Inductor says about the kernel

    @cached_property
    def decorator(self) -> ast.Call:
        for node in self.function.decorator_list:
            if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("triton_heuristics."):
                return node
        raise ValueError("it needs a kernel that Inductor generated")

    @property
    def kind(self) -> str:
        """The decorator's name, such as "pointwise" or "persistent_reduction"."""
        return ast.unparse(self.decorator.func).removeprefix("triton_heuristics.")

    @property
    def label(self) -> str:
        """The kind as a compilation names it, such as "hand_written" or "scan"."""
        if self.meta("inductor_meta", "RSPLIT_SIZE"):
            return "mix_order_reduction"
        if "reduction" in self.kind and "tl.associative_scan(" in self.text:
            return "scan"
        return {"user_autotune": "hand_written", "fixed": "fixed_config"}.get(self.kind, self.kind)

    def entries(self, table: str) -> dict[str, ast.expr]:
        """The decorator's `triton_meta`, `inductor_meta` or `size_hints`, with each value as syntax."""
        return _entries(next((keyword.value for keyword in self.decorator.keywords if keyword.arg == table), None))

    def meta(self, table: str, key: str) -> Any:
        """An entry of one of those tables, if it is plain data."""
        try:
            return ast.literal_eval(self.entries(table).get(key, "None"))
        except ValueError:
            return None

    @property
    def signature(self) -> dict[str, str]:
        """Each parameter's type, such as "*bf16", "i32" or "constexpr"."""
        return self.meta("triton_meta", "signature") or {}

    @property
    def constants(self) -> dict[str, str]:
        """The code of each value that Inductor has fixed, by parameter."""
        fixed = _entries(self.entries("triton_meta").get("constants"))
        return {name: ast.unparse(value) for name, value in fixed.items()}

    @property
    def parameters(self) -> list[str]:
        return [parameter.arg for parameter in self.function.args.args]

    @property
    def tunables(self) -> list[str]:
        """The constexpr parameters, which a config sets."""
        return [parameter.arg for parameter in self.function.args.args if parameter.annotation is not None]

    @property
    def compute_capability(self) -> int:
        """90 for an H100, and 0 for a GPU that does not run PTX."""
        device = ast.unparse(self.entries("triton_meta").get("device", ast.Constant(None)))
        found = re.search(r"type='cuda'.*\bcc=(\d+)", device)
        return int(found[1]) if found else 0

    def is_aligned(self, parameter: str) -> bool:
        """Whether Inductor promises that a pointer, or a size, is a multiple of 16."""
        promises = (self.meta("triton_meta", "configs") or [{}])[0]
        return ["tt.divisibility", 16] in promises.get((self.parameters.index(parameter),), [])

    # ---- the code

    @cached_property
    def listing_lines(self) -> tuple[int, ...]:
        """For each line of `listing`, its number in the module, or 0 for a blank line between functions."""
        jitted = [node for node in self.functions if node.decorator_list]
        numbers = list(range(self.function.lineno, (jitted[-1].end_lineno or 0) + 1))
        for helper in jitted[: jitted.index(self.function)]:
            numbers += [0, 0, *range(helper.decorator_list[0].lineno, (helper.end_lineno or 0) + 1)]
        return tuple(numbers)

    @property
    def listing(self) -> str:
        """What users are shown: the kernel without its decorators, followed by its helpers."""
        lines = self.text.split("\n")
        return "\n".join(lines[number - 1] if number else "" for number in self.listing_lines)

    def memory_lines(self, pointers: list[str]) -> list[tuple[MemoryAccess, str | None]]:
        """The loads, stores and atomics at their lines of `listing`, each with the variable that it assigns.

        An address belongs to the parameters that flow into it by anything but a load.
        """
        defined = {node.name: node for node in self.functions}
        listed = {number: line for line, number in enumerate(self.listing_lines, 1)}
        found: dict[tuple[Any, ...], tuple[MemoryAccess, str | None]] = {}

        def visit(function: ast.FunctionDef, held: dict[str, set[str]], depth: int, loop: int | None) -> None:
            def roots(node: ast.AST) -> set[str]:
                if isinstance(node, ast.Name):
                    return held.get(node.id, set())
                if isinstance(node, ast.Call) and (_access_kind(node) or getattr(node.func, "id", None) in defined):
                    return set()
                if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
                    return set()
                return set().union(*map(roots, ast.iter_child_nodes(node)))

            for statement, own_loop in simple_statements(function):
                within = own_loop if depth == 0 else loop
                targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
                names = [n.id for target in targets if target for n in ast.walk(target) if isinstance(n, ast.Name)]
                for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
                    options = {k.arg: k.value for k in call.keywords}
                    if kind := _access_kind(call):
                        owner = roots(call.func)  # a descriptor's own load or store
                        address = call.args[0] if call.args else options.get("pointer", call)
                        policy = str(getattr(options.get("eviction_policy"), "value", ""))
                        for name in sorted(owner or roots(address)):
                            access = MemoryAccess(name, kind, listed[call.lineno], within, policy)
                            found[access.line, call.col_offset, name] = access, names[0] if names else None
                    elif (callee := defined.get(getattr(call.func, "id", ""))) and depth < 8:
                        given = dict(zip((a.arg for a in callee.args.args), call.args, strict=False)) | options
                        visit(callee, {str(key): roots(value) for key, value in given.items()}, depth + 1, within)
                if (value := getattr(statement, "value", None)) is not None and (flowing := roots(value)):
                    held.update({name: held.get(name, set()) | flowing for name in names})

        visit(self.function, {name: {name} for name in pointers}, 0, None)
        return [found[key] for key in sorted(found)]


def _entries(node: ast.expr | None) -> dict[str, ast.expr]:
    pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
    return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}


def _access_kind(call: ast.Call) -> Any:
    name = getattr(call.func, "attr", "").removesuffix("_tensor_descriptor")
    return "atomic" if name.startswith("atomic_") else name if name in ("load", "store") else None


def simple_statements(function: ast.FunctionDef) -> Iterator[tuple[ast.stmt, int | None]]:
    """The statements that hold no others, in order, each with the number of the outermost loop around it."""
    loops = 0
    for top in function.body:
        is_loop = isinstance(top, (ast.For, ast.While))
        loops += is_loop
        simple = [node for node in ast.walk(top) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
        for statement in sorted(simple, key=lambda node: node.lineno):
            yield statement, loops if is_loop else None
