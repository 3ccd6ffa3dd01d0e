"""An AOTInductor package with a plan inside: its substitutions, passes, settings and winners."""

import functools
import os
import re
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from toolkit._seam.inductor import packaging
from toolkit._seam.inductor.backend import check_options
from toolkit._seam.inductor.interception import intercept
from toolkit.compiler.callables import split
from toolkit.compiler.counting import MatchCounter
from toolkit.compiler.installing import Installation, SharedSwitch, run_pass
from toolkit.compiler.plan import Plan, TunedPlan
from toolkit.errors import FileError, ToolkitError
from toolkit.patching import Patches
from toolkit.processes.failures import shorten


class _FunctionModule(torch.nn.Module):
    """torch.export takes modules alone."""

    def __init__(self, fn: Any) -> None:
        super().__init__()
        self.fn, self.owner = fn, getattr(fn, "__self__", None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def export(
    fn: Any,
    args: tuple[Any, ...],
    path: Path,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    options: Mapping[str, Any] | None,
    tuned: TunedPlan | None = None,
) -> Path:
    """Write `fn` with its own plan on top of `tuned`. A file that is there stays until the new one is whole."""
    original, own = split(fn)
    if not callable(original) or not isinstance(args, (tuple, list)):
        raise ToolkitError('export takes a model, a tuple of its arguments and a file: (model, (x,), "model.pt2").')
    if path.suffix != ".pt2" or path.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileError(f"Cannot write {path}. Name a file that ends in .pt2, in a folder that you can write to.")
    installation = Installation(tuned) if (tuned := tuned or own.tuned) else None
    installed = [installation] if installation and installation.holds_here() else []
    plan = replace(own, tuned=None).then(Plan(check_options(options)))
    plan = installed[0].tuned.plan.then(plan) if installed else plan
    counter = MatchCounter(plan.substitutions) if plan.substitutions else None
    changes = [counter.rewrite] if counter else []
    changes += [functools.partial(run_pass, each) for each in plan.passes if each.stage == "pre_grad"]
    plan = replace(plan, passes=tuple(each for each in plan.passes if each.stage != "pre_grad"))
    module = original if isinstance(original, torch.nn.Module) else _FunctionModule(original)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, Patches() as patches, torch.no_grad():
        draft = os.path.join(folder, path.name)
        try:
            program = packaging.export(module, tuple(args), dict(kwargs or {}), dynamic_shapes, changes)
            switch = SharedSwitch(installed, plan)
            intercept(patches, switch.backend, switch.refuse)
            packaging.compile_and_package(program, draft)
        except Exception as error:
            raise shorten(error) from None
        if counter:
            counter.after_call()
        _refuse_calls_into_the_toolkit(draft)
        if installation:
            installation.finish()
        os.replace(draft, path)
    return path


def _refuse_calls_into_the_toolkit(package: str) -> None:
    """AOTInductor lists the ops that it leaves to the dispatcher of the process that loads the package."""
    with zipfile.ZipFile(package) as archive:
        lists = (archive.read(name).decode() for name in archive.namelist() if name.endswith(".json"))
        if found := re.search(r'"target": "(toolkit\w*::\w+)', "".join(lists)):
            raise ToolkitError(
                f"The package would call {found[1]} in Python, and so need the toolkit: that op has no lowering for "
                "this device, or these arguments. Export on the GPU that it is written for, or without it."
            )
