"""Measure the toolkit beside its rivals, and print the table."""

import argparse
import datetime
import os
import platform
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import import_module
from typing import Any

import torch

from toolkit.errors import ToolkitError
from toolkit.machine import current_platform, require
from toolkit.records import files
from toolkit.records.benchmark import BenchmarkRun, Figures, Row
from toolkit.records.machine import Platform

# Each is a module here with NEEDS_GPU and CASES. A case returns its figures, and raises if a result is wrong.
# With SIDE_BY_SIDE, its cases take turns at timing by themselves.
SECTIONS = (
    "tuning",
    "carry_over",
    "approximate",
    "steps",
    "whole_steps",
    "shipping",
    "profiles",
    "estimates",
    "efficiencies",
    "lowerings",
    "language",
    "throughput",
    "strategies",
    "inspection",
    "emulation",
    "families",
    "planted_faults",
    "false_alarms",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m toolkit.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="the cases to run (default: all of the section's)")
    parser.add_argument("--section", choices=SECTIONS, default=SECTIONS[0], help="default: %(default)s")
    parser.add_argument("--list", action="store_true", help="print the section's cases")
    parser.add_argument("--out", metavar="FILE", help="save the results, after each case")
    parser.add_argument("--resume", action="store_true", help="keep the cases that --out's file has, and run the rest")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="compile N cases at once, in processes")
    parser.add_argument("--merge", nargs="+", metavar="FILE", help="run nothing: print saved results as one")
    return parser


def _platform(on_gpu: bool) -> Platform:
    return current_platform(
        torch.cuda.get_device_name() if on_gpu else f"{platform.machine()} CPU, {os.cpu_count()} cores"
    )


def _rows(options: argparse.Namespace, section: Any, names: Sequence[str]) -> Iterator[Row]:
    """Each as soon as it is there."""

    def in_a_process(name: str) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            command = "-m", __package__, "--section", options.section, name, "--out", (path := f"{folder}/row.json")
            status = subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL).returncode
            if os.path.exists(path):
                return files.read(path).rows[0]
        return Row(options.section, name, _platform(section.NEEDS_GPU), "", {}, f"its process ended with {status}")

    if options.jobs == 1:
        yield from (_measure(options.section, name, section.CASES[name], section.NEEDS_GPU) for name in names)
        return
    with ThreadPoolExecutor(options.jobs) as pool:
        yield from (job.result() for job in as_completed([pool.submit(in_a_process, name) for name in names]))


def _measure(section: str, name: str, case: Callable[[], Figures], on_gpu: bool) -> Row:
    print(f"{name} ...", file=sys.stderr, flush=True)
    figures: Figures = {}
    error = ""
    try:
        figures = {key: value if isinstance(value, str) else float(value) for key, value in case().items()}
    except Exception as failure:
        traceback.print_exc()
        error = " ".join(f"{type(failure).__name__}: {failure}".split())[:120]
    return Row(section, name, _platform(on_gpu), datetime.date.today().isoformat(), figures, error)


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
        if options.resume and not options.out:
            raise ToolkitError("--resume continues a file. Name it with --out.")
        if options.jobs < 1 or (options.jobs > 1 and section.NEEDS_GPU and not getattr(section, "SIDE_BY_SIDE", False)):
            raise ToolkitError(f"The cases of {options.section} would disturb each other's times. Leave --jobs at 1.")
        run = _merge([options.out] if options.resume and os.path.exists(options.out) else [])
        here = options.section, _platform(section.NEEDS_GPU)
        done = {row.case for row in run.rows if (row.section, row.platform) == here and not row.error}
        for row in _rows(options, section, [name for name in options.cases or section.CASES if name not in done]):
            run = run.merged(BenchmarkRun((row,)))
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
