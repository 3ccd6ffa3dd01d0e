"""`%load_ext toolkit`: the magics `%%inspect` and `%%edit_kernel`."""

import ast
import difflib
import keyword
from collections.abc import Mapping
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from toolkit import machine
from toolkit.errors import ToolkitError
from toolkit.records.target import TARGETS, lookup
from toolkit.widgets.exploring import explore

_INSPECT = (
    f"Write %%inspect [TARGET] [-o NAME] [-e]. TARGET is cpu, {', '.join(TARGETS)}, or a variable that "
    "describes a GPU. -o keeps the compilation in a variable, and -e shows the explorer."
)
_EDIT_KERNEL = (
    "Write %edit_kernel KERNEL [-o NAME] [--tolerance 1e-3] [--no-check], with a KERNEL such as c.kernels[0]."
)


@magics_class
class ToolkitMagics(Magics):
    @magic_arguments()
    @argument("target", nargs="?", help="A GPU such as h100, or a variable that describes one.")
    @argument("-e", "--explore", action="store_true", help="Show the explorer rather than the summary.")
    @argument("-o", "--out", metavar="NAME", help="Keep the compilation in this variable.")
    @cell_magic
    def inspect(self, line: str, cell: str) -> Any:
        """Run the cell, and show all that torch.compile compiles in it, as `tk.inspect` does for one call.

        With a target the cell runs in a child process, so the variables that it sets are not kept.
        """
        given = _arguments(self.inspect, line, _INSPECT)
        _check_variable(given.out)
        machine.require("%%inspect", "torch", *["widgets"] * given.explore)
        from toolkit.codegen.inspecting import inspect_block

        shell: Any = self.shell
        target = _target(given.target, shell.user_ns)
        source = "\n" * (1 + _blank_lines(cell)) + shell.transform_cell(cell)  # lines count from the magic's own
        number = _running_cell(shell)
        file = shell.compile.cache(source, number, raw_code=source)
        tree = ast.parse(source, file)
        code, variables = compile(tree, file, "exec", dont_inherit=True), shell.user_ns
        names = dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        compilation = inspect_block(
            lambda: exec(code, shell.user_global_ns, variables),
            f"In[{number}]",
            [variables[name] for name in names if name in variables],
            target=target,
        )
        if given.out:
            variables[given.out] = compilation
        return explore(compilation) if given.explore else compilation

    @magic_arguments()
    @argument("kernel", help="An expression such as c.kernels[0].")
    @argument("-o", "--out", metavar="NAME", default="edited", help="Keep the edited kernel in this variable.")
    @argument("--tolerance", type=float, help="The relative difference allowed from the original's outputs.")
    @argument("--no-check", action="store_true", help="Do not compare the outputs.")
    @line_cell_magic
    def edit_kernel(self, line: str, cell: str | None = None) -> Any:
        """`%edit_kernel k` opens a kernel in its cell. Running that cell is `k.edit(...)`, and shows what changed."""
        given = _arguments(self.edit_kernel, line, _EDIT_KERNEL)
        _check_variable(given.out)
        from toolkit.codegen import diff
        from toolkit.codegen.kernel import Kernel

        shell: Any = self.shell
        if not isinstance(kernel := shell.ev(given.kernel), Kernel):
            raise UsageError(f"{given.kernel:.40} is no kernel. Name one from tk.inspect, such as c.kernels[0].")
        if cell is None:
            return shell.set_next_input(f"%%edit_kernel {line}\n{kernel.source}", replace=True)
        edited = kernel.edit(f"\n{cell}", not given.no_check, given.tolerance)  # lines count from the magic's own
        shell.user_ns[given.out] = edited
        return diff(edited)


def _arguments(magic: Any, line: str, allowed: str) -> Any:
    try:
        return parse_argstring(magic, line)
    except (UsageError, ValueError) as error:  # the second is a quote that is never closed
        raise UsageError(f"{error!s:.200}. {allowed}") from None


def _target(word: str | None, variables: dict[str, Any]) -> Any:
    if word is None:
        return None
    name = word.strip("'\"")
    target = name if name in (*TARGETS, "cpu") else variables.get(word, name)
    try:
        return "cpu" if isinstance(target, str) and target.lower() == "cpu" else lookup(target)
    except ToolkitError as error:
        if isinstance(target, Mapping):
            raise UsageError(f"{word}: {error}") from None
        close = difflib.get_close_matches(name.lower()[:40], TARGETS, n=1)
        why = f"is a {type(target).__name__}, and no GPU" if not isinstance(target, str) else "is no target"
        raise UsageError(f"{word:.40} {why}{f' (did you mean {close[0]!r}?)' if close else ''}. {_INSPECT}") from None


def _check_variable(name: str | None) -> None:
    if name is not None and (not name.isidentifier() or keyword.iskeyword(name)):
        raise UsageError(f"-o takes the name of a variable, not {name!r:.40}.")


def _blank_lines(cell: str) -> int:
    """IPython drops them from the top of a cell."""
    return cell[: len(cell) - len(cell.lstrip())].count("\n")


def _running_cell(shell: Any) -> int:
    """`execution_count` is this cell's number in some versions of IPython, and the next one's in others."""
    return len(shell.history_manager.input_hist_raw) - 1
