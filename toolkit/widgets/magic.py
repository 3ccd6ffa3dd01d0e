"""`%load_ext toolkit`: the cell magic `%%inspect`."""

import ast
import keyword
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring

from toolkit import machine
from toolkit.widgets.exploring import explore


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
        given = parse_argstring(self.inspect, line)
        if given.out is not None and (not given.out.isidentifier() or keyword.iskeyword(given.out)):
            raise UsageError(f"-o takes the name of a variable, not {given.out!r:.40}.")
        machine.require("%%inspect", "torch", *["widgets"] * given.explore)
        from toolkit.codegen import TARGETS
        from toolkit.codegen.inspecting import inspect_block

        shell: Any = self.shell
        source = "\n" * (1 + _blank_lines(cell)) + shell.transform_cell(cell)  # lines count from the magic's own
        number = _running_cell(shell)
        file = shell.compile.cache(source, number, raw_code=source)
        tree = ast.parse(source, file)
        code, variables = compile(tree, file, "exec", dont_inherit=True), shell.user_ns
        names = dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        target = given.target if given.target in (*TARGETS, "cpu") else variables.get(given.target, given.target)
        compilation = inspect_block(
            lambda: exec(code, shell.user_global_ns, variables),
            f"In[{number}]",
            [variables[name] for name in names if name in variables],
            target=target,
        )
        if given.out:
            variables[given.out] = compilation
        return explore(compilation) if given.explore else compilation


def _blank_lines(cell: str) -> int:
    """IPython drops them from the top of a cell."""
    return cell[: len(cell) - len(cell.lstrip())].count("\n")


def _running_cell(shell: Any) -> int:
    """`execution_count` is this cell's number in some versions of IPython, and the next one's in others."""
    return len(shell.history_manager.input_hist_raw) - 1
