"""Holding an edited kernel to the original: it must compile, and give the same outputs on made-up arguments."""

import ast
import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from toolkit import machine
from toolkit.codegen.script import DTYPES
from toolkit.emulator.checking.gpu_worker import GpuWorker
from toolkit.emulator.launching import run_generated
from toolkit.errors import ToolkitError
from toolkit.kernels.edits import Edit
from toolkit.kernels.generated import GeneratedKernel, generated_kernel
from toolkit.kernels.source import KernelSource
from toolkit.numerics import closeness, distances
from toolkit.processes.failures import CompileFailed
from toolkit.records.kernel import Argument, KernelRecord
from toolkit.records.target import Target
from toolkit.triton_configs import as_config

MOST_EMULATED = 1 << 26  # elements of one argument
_TRITON_ERROR = re.compile(r"CompilationError: at (\d+):\d+:\n(?:.*\n)*?(.*)\n *\^\n?(.*)")
_UNCHECKED = "Pass check=False to take it unchecked."

Launch = Callable[[Any, tuple[Any, ...], Any], None]


def edited_record(original: KernelRecord, edit: Edit) -> KernelRecord:
    """The record of the edited kernel, yet to be compiled. Lines that have not changed keep their origins."""
    module = KernelSource(edit.apply(original.module, original.function), original.function)
    origins = dict(zip(original.source.split("\n"), original.line_origins, strict=False))
    pointers = [argument.name for argument in original.arguments if argument.role == "pointer"]
    return replace(
        original,
        source=module.listing,
        module=module.text,
        module_lines=module.listing_lines,
        line_origins=tuple(map(origins.get, module.listing.split("\n"))),
        accesses=tuple(access for access, _ in module.memory_lines(pointers)),
        config_basis="chosen",
        binary=None,
        failure=None,
        findings=(),
    )


def at_users_line(error: ToolkitError, edit: Edit) -> CompileFailed:
    """Triton counts lines from a function's `def`, and reports a helper's error inside that of its caller."""
    details = getattr(error, "details", "")
    found = ((edit.line_of(int(at) - 1, text), text, why) for at, text, why in _TRITON_ERROR.findall(details))
    line, text, why = next((each for each in found if each[0]), (None, "", ""))
    cause = why or next(iter(re.findall(r"(?m)^[\w.]*(?:Error|Exception): (?!at \d).*", details)), "")
    where = f", at line {line}: {text.strip():.200}\n{cause:.500}" if line else f": {error}"
    failure = CompileFailed(f"The edit does not compile{where}")
    failure.details = details
    return failure


def compare(original: KernelRecord, edited: KernelRecord, target: Target, tolerance: float | None) -> None:
    """Raise unless both kernels leave the same values in all arguments."""
    if torch.cuda.is_available() and machine.target_of().name == target.name:
        with contextlib.closing(GpuWorker()) as worker:
            _compare(original, edited, partial(_launch_on_gpu, worker), tolerance)
    elif max(argument.elements for argument in original.arguments) > MOST_EMULATED:
        raise ToolkitError(f"The emulator checks an edit on at most {MOST_EMULATED:,} elements a tensor. {_UNCHECKED}")
    else:
        _compare(original, edited, run_generated, tolerance)


def _compare(original: KernelRecord, edited: KernelRecord, launch: Launch, tolerance: float | None) -> None:
    before, after = (generated_kernel(each.module, each.function) for each in (original, edited))

    def results(kernel: GeneratedKernel, is_positive: bool, integers: int) -> dict[str, Any]:
        arguments = _arguments(original, before, is_positive, integers)
        launch(kernel.autotuner, tuple(arguments.values()), original.config)
        return arguments

    for is_positive in (False, True):  # positive floats reach what lies behind a root or a logarithm
        for integers in (2, 1):  # they may be indices: 0 and 1 where the original takes them, or else 0
            try:
                expected = results(before, is_positive, integers)
                break
            except ToolkitError as error:
                if integers == 1:
                    raise ToolkitError(f"The original fails on made-up data: {error!s:.300}\n{_UNCHECKED}") from None
        for name, got in results(after, is_positive, integers).items():
            if isinstance(got, torch.Tensor) and name not in before.scratch:
                _require_close(original.describe(name), got, expected[name], tolerance)


def _launch_on_gpu(worker: GpuWorker, kernel: Any, args: tuple[Any, ...], config: Any) -> None:
    with worker.launch_after(kernel, as_config(config), args):
        pass


def _arguments(record: KernelRecord, kernel: GeneratedKernel, is_positive: bool, integers: int) -> dict[str, Any]:
    """What the wrapper passes, by name. Outputs start out random too, so that what is left unwritten shows."""
    generator = torch.Generator().manual_seed(0)

    def value(argument: Argument) -> Any:
        if argument.role == "descriptor":
            raise ToolkitError(f"The TMA descriptor {argument.name} cannot be made up for a check. {_UNCHECKED}")
        if argument.role not in ("pointer", "workspace"):
            return record.sizes.get(argument.name, _literal(argument))
        dtype, offset = getattr(torch, DTYPES[argument.type.lstrip("*k")]), int(not argument.divisible_by_16)
        values = torch.zeros(offset + argument.elements, device="cpu")
        if argument.role == "pointer" and dtype.is_floating_point:
            values.normal_(generator=generator)
        elif argument.role == "pointer":
            values.random_(integers, generator=generator)
        return (values.abs() if is_positive else values).to(dtype)[offset:]

    given = {each.name: value(each) for each in record.arguments if each.name not in kernel.tunables}
    return given | {name: record.sizes[name] for name in kernel.meta("inductor_meta", "extra_launcher_args") or ()}


def _literal(argument: Argument) -> Any:
    try:
        return ast.literal_eval(argument.value)
    except (ValueError, SyntaxError):
        return 1.0 if argument.type.startswith(("fp", "bf")) else 1


def _require_close(name: str, got: torch.Tensor, expected: torch.Tensor, tolerance: float | None) -> None:
    """By the rule that the tuner holds two configs to."""
    if (dtype := expected.dtype).is_floating_point:
        relative = closeness.tolerances(dtype).reordered if tolerance is None else tolerance
        absolute = closeness.allowed_between_configs(dtype, relative, distances.typical_size(expected), 0)
        got, expected = distances.widen(got), distances.widen(expected)
        wrong = ~torch.isclose(got, expected, relative, absolute, equal_nan=True)
    else:
        wrong = got != expected
    if wrong.any():
        at = int(wrong.byte().argmax())
        raise ToolkitError(
            f"The edit changes {int(wrong.sum()):,} of the {wrong.numel():,} elements of {name}. Element {at} is "
            f"{got[at].item():.6g}, where the original gives {expected[at].item():.6g}. If you mean that, pass a "
            "relative tolerance=, or check=False."
        )
