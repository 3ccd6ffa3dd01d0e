"""A tuned kernel as code to paste into a cell. A tuning holds a listing, which is parsed here and never run."""

import ast
import builtins
import re
import sys
from functools import cache

from toolkit._seam.inductor.preamble import IMPORTS
from toolkit.kernels.limits import OPTIONS
from toolkit.kernels.source import KernelSource
from toolkit.records.tuning import DEFAULT, Config, KernelTuning, TuningRecord
from toolkit.views import tuning as views

_PROGRAM = re.compile(r"(?m)^ +([xyz])offset = tl\.program_id\((\d)\)(?:\.to\(tl\.int64\))? \* ([XYZ]BLOCK)$")


def winner_code(record: TuningRecord, kernel: KernelTuning) -> str:
    """The winner's `CONFIG`. A generated kernel comes with it, and so does a function `launch` if its grid is known."""
    if (winner := kernel.winner) is None:
        return ""
    comment, config = views.winner_as_code(record, kernel).split("\n", 1)
    source = _read(kernel.source if winner.variant == DEFAULT else kernel.winning_source)
    # A template's blocks are constants in its text, and a tuning holds that text with Inductor's blocks.
    if source is None or kernel.kind == "hand-written" or winner.config.keys() - {*source.tunables, *OPTIONS}:
        lacking = "" if winner.variant == DEFAULT else "# This tuning does not hold the rewritten kernel. Tune again.\n"
        return f"{comment}\n{lacking}import triton\n\nCONFIG = {config}\n"
    return f"{comment}\n{definitions(source.text)}\n\nCONFIG = {config}\n\n\n{_launcher(source, winner.config)}\n"


def definitions(listing: str) -> str:
    """A kernel's listing with the imports, decorator and helpers that it needs. Any other text stays as it is."""
    if (source := _read(listing)) is None:
        return listing
    defined = {node.name for node in source.functions}
    needed, borrowed = {"triton", *_globals(source.module)}, dict[str, str]()
    # Older files hold a kernel without its helpers.
    while (lacking := needed - defined - IMPORTS.keys() - borrowed.keys()) and lacking & _helpers().keys():
        for name in sorted(lacking & _helpers().keys()):
            borrowed[name] = f"# Not in the saved tuning, so it is today's {name}.\n{ast.unparse(_helpers()[name])}"
            needed |= _globals(_helpers()[name])
    head = [f"# This tuning does not hold {name}, so define it here, or tune again." for name in sorted(lacking)]
    head += [line for name, line in IMPORTS.items() if name in needed]
    return "\n\n\n".join(["\n".join(head), *borrowed.values(), f"@triton.jit\n{listing.strip()}"]) + "\n"


def _read(listing: str) -> KernelSource | None:
    """A generated kernel's listing starts with its `def`."""
    if not (heading := re.match(r"def (\w+)\(", listing)):
        return None
    source = KernelSource(listing, heading[1])
    try:
        return source if source.functions else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _globals(tree: ast.AST) -> set[str]:
    """The names that code reads and never binds."""
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {node.id for node in names} - bound - vars(builtins).keys()


@cache
def _helpers() -> dict[str, ast.FunctionDef]:
    """The Triton functions that the built-in rewrites add, but for those that they fill in for each kernel."""
    from toolkit.autotune import rewrites

    modules = [module for name, module in [*sys.modules.items()] if name.startswith(f"{rewrites.__name__}.")]
    texts = [value for module in modules for value in vars(module).values() if isinstance(value, str)]
    sources = [KernelSource(text, "") for text in texts if text.lstrip().startswith("@triton.jit") and "{" not in text]
    return {node.name: node for source in sources for node in source.functions}


def _launcher(source: KernelSource, config: Config) -> str:
    """Only for the usual grid, which has a program for each block of each axis."""
    axes = sorted(_PROGRAM.findall(source.text), key=lambda axis: axis[1])
    usual = [int(number) for _, number, _ in axes] == list(range(source.text.count("program_id(")))
    if not (axes and usual and all(type(config.get(block)) is int for _, _, block in axes)):
        return "# Its grid is not the usual one. In tk.inspect(t.apply(fn), ...), its .script() launches it."
    fixed = dict(re.findall(r"(?m)^    (\w+numel) = (\d+)$", source.text))
    names = [name for name in source.parameters if name not in source.tunables]
    sizes = [(fixed.get(f"{axis}numel", f"{axis}numel"), block) for axis, _, block in axes]
    grid = ", ".join(f"triton.cdiv({size}, CONFIG.kwargs[{block!r}])" for size, block in sizes)
    return (
        f"def launch({', '.join(name for name in names if name not in fixed)}):\n"
        '    """The tensors must have the shapes, strides and dtypes that the kernel was tuned on."""\n'
        f"    grid = ({grid},)\n"
        f"    {source.name}[grid]({', '.join(fixed.get(name, name) for name in names)}, **CONFIG.all_kwargs())"
    )
