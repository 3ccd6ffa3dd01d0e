"""Measure the toolkit beside its rivals, and print the table."""

import argparse
import datetime
import os
import platform
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module

import torch

from toolkit.errors import ToolkitError
from toolkit.machine import current_platform, require
from toolkit.records import files
from toolkit.records.benchmark import BenchmarkRun, Figures, Row

# Each is a module here with NEEDS_GPU and CASES. A case returns its figures, and raises if a result is wrong.
SECTIONS = (
    "tuning",
    "carry_over",
    "approximate",
    "steps",
    "lowerings",
    "throughput",
    "strategies",
    "inspection",
    "emulation",
    "families",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m toolkit.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the cases to run (default: all of the section's)")
    parser.add_argument("--section", choices=SECTIONS, default=SECTIONS[0], help="default: %(default)s")
    parser.add_argument("--list", action="store_true", help="print the section's cases")
    parser.add_argument("--out", metavar="FILE", help="save the results, after each case")
    parser.add_argument("--merge", nargs="+", metavar="FILE", help="run nothing: print saved results as one")
    return parser


def _measure(section: str, name: str, case: Callable[[], Figures], on_gpu: bool) -> Row:
    machine = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU, {os.cpu_count()} cores"
    figures: Figures = {}
    error = ""
    try:
        figures = {key: value if isinstance(value, str) else float(value) for key, value in case().items()}
    except Exception as failure:
        traceback.print_exc()
        error = " ".join(f"{type(failure).__name__}: {failure}".split())[:120]
    return Row(section, name, current_platform(machine), datetime.date.today().isoformat(), figures, error)


def _merge(paths: Sequence[str]) -> BenchmarkRun:
    run = BenchmarkRun(())
    for path in paths:
        if not isinstance(saved := files.read(path), BenchmarkRun):
            raise ToolkitError(f"{path} holds no benchmark results. Merge files that --out wrote.")
        run = run.merged(saved)
    return run


def _run(options: argparse.Namespace) -> int:
    if options.merge:
        run = _merge(options.merge)
    else:
        section = import_module(f"toolkit.benchmarks.{options.section}")
        if options.list:
            print(*section.CASES, sep="\n")
            return 0
        if unknown := [name for name in options.cases if name not in section.CASES]:
            raise ToolkitError(f"{options.section} has no case {unknown[0]!r}. It has {', '.join(section.CASES)}.")
        if section.NEEDS_GPU:
            require(f"The {options.section} section", "gpu", "triton", otherwise="--merge prints saved results.")
        run = BenchmarkRun(())
        for name in options.cases or section.CASES:
            print(f"{name} ...", file=sys.stderr, flush=True)
            run = BenchmarkRun((*run.rows, _measure(options.section, name, section.CASES[name], section.NEEDS_GPU)))
            if options.out:
                run.save(options.out)
    print(run)
    if options.out:
        run.save(options.out)
    return int(any(row.error for row in run.rows))


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if a case failed, and 2 if the call itself was wrong."""
    try:
        return _run(_parser().parse_args(argv))
    except ToolkitError as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
