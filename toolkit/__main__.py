"""Profile or tune a script that is not edited, or run it with a tuning. Under torchrun, use `torchrun -m toolkit`."""

import argparse
import ast
import inspect
import os
import runpy
import sys
import types
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import toolkit
from toolkit import machine
from toolkit._seam.exceptions import wrapped_by
from toolkit.errors import ToolkitError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m toolkit", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script with a tuning installed")
    run.add_argument("--strict", action="store_true", help="stop if the tuning does not apply")
    run.add_argument("--edit", action="append", default=[], metavar="FILE", help="an edited kernel that it names")
    about = "a file that defines passes or rewrites of your own that it names"
    run.add_argument("--define", action="append", default=[], metavar="FILE", help=about)
    run.add_argument("tuning", metavar="TUNING.json")
    for name, out in (("profile", "profile.json"), ("tune", "tuning.json")):
        command = commands.add_parser(name, help=f"{name} the compiled calls of one step, save the result, and stop")
        command.add_argument("--step", type=int, default=3, help="which step, from 1 (default: %(default)s)")
        command.add_argument("--out", default=out, metavar="FILE", help="default: %(default)s")
        command.add_argument("--target", metavar="GPU", help="time nothing, and compile for this GPU, such as h100")
        about = f"an option of tk.{name}, such as dynamic=True"
        command.add_argument("--set", action="append", default=[], type=_setting, metavar="NAME=VALUE", help=about)
    for command in commands.choices.values():
        command.add_argument("script", metavar="script.py")
        command.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r:.40} has no value. Write it as budget_s=60")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _run_script(script: str, arguments: Sequence[str]) -> None:
    """As `python script.py` does."""
    # Dynamo and pickle look for the script's names in this module, after the script has been stopped too.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path = os.path.abspath(script)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except SystemExit as end:
        if end.code:
            raise


def _run(given: argparse.Namespace) -> None:
    machine.require("python -m toolkit run", "torch", "triton")
    from toolkit.autotune.shippable import Shippable
    from toolkit.compiler import installing
    from toolkit.kernels.edits import Edit

    for path in given.edit:
        Edit.of(Path(path))
    for path in given.define:
        runpy.run_path(path)
    if not isinstance(tuning := toolkit.load(given.tuning), Shippable):
        raise ToolkitError(f"{given.tuning} holds no tuning. Make one with: python -m toolkit tune {given.script}")
    with installing.install(replace(tuning.tuned_plan(), strict=given.strict), check_now=False):
        _run_script(given.script, given.arguments)


def _measure(given: argparse.Namespace) -> None:
    from toolkit import shipping

    tool, out = getattr(toolkit, given.command), Path(given.out).absolute()  # the script may change the folder
    settings = dict(given.set) | ({"target": given.target} if given.target else {})
    if unknown := settings.keys() - inspect.signature(tool).parameters.keys():
        raise ToolkitError(f"tk.{given.command} has no option {min(unknown)!r:.40}. See help(tk.{given.command}).")
    if out.is_dir() or not os.access(out.parent, os.W_OK):
        raise ToolkitError(f"Cannot write {out}. Name a file that you can write with --out.")
    script = partial(_run_script, given.script, given.arguments)
    result = shipping.capture(script, given.step, then=lambda step: getattr(step, given.command)(**settings))
    if os.environ.get("RANK", "0") == "0":
        result.save(out)
        print(f"{result!r}\n\nSaved in {given.out}")


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is the script's own, or 2 for an error of the toolkit's."""
    given = _parser().parse_args(argv)
    try:
        for path in (given.script, *vars(given).get("define", ())):
            if not os.path.isfile(path):
                raise ToolkitError(f"There is no script {path}. Options go before a script's name, and its own after.")
        (_run if given.command == "run" else _measure)(given)
    except Exception as error:
        # Dynamo wraps what its backend raises.
        if not isinstance(own := wrapped_by(error) or error, ToolkitError):
            raise
        print(f"toolkit: {own}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
