"""Record what a GPU computes for every PTX form that the evaluator knows, through Triton's inline asm.

python -m tests.emulator.record_ptx                 # on a GPU: replaces the recording that the tests compare with
python -m tests.emulator.record_ptx --assemble      # anywhere: only compiles the kernels, for sm_90
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import tempfile
from functools import cache
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.emulator import ptx_cases
from toolkit.machine import current_platform

BLOCK, CASES_A_KERNEL = 128, 48


@cache
def batches():
    """Many forms share a kernel. A program has one of its own, so that no neighbour changes its layout."""
    forms = [case for case in ptx_cases.all_cases() if case not in ptx_cases.PROGRAMS]
    shared = [forms[i : i + CASES_A_KERNEL] for i in range(0, len(forms), CASES_A_KERNEL)]
    return shared + [[program] for program in ptx_cases.PROGRAMS]


def compiled(number, target, count):
    """The kernel of one batch. Its int64 matrix has a row for each case's outputs and then for its inputs.

    All kernels share that signature, because Triton builds a C launcher for each signature.
    """
    cases, rows = batches()[number], itertools.count()
    lines = [f"i = tl.program_id(0) * {BLOCK} + tl.arange(0, {BLOCK})"]
    for case in cases:
        places = [f"(matrix + {next(rows) * count}).to(tl.pointer_type(tl.{dtype})) + i" for dtype in case.dtypes]
        loads = ", ".join(f"tl.load({place})" for place in places[len(case.outputs) :])
        dtypes = "".join(f"tl.{dtype}, " for dtype in case.outputs)
        call = f"{case.asm!r}, {case.constraints!r}, [{loads}], ({dtypes}), True, {case.pack}"
        lines.append(f"y = tl.inline_asm_elementwise({call})")
        lines += [f"tl.store({place}, y[{k}])" for k, place in enumerate(places[: len(case.outputs)])]
    head = "import triton\nimport triton.language as tl\n@triton.jit\ndef forms(matrix):"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "forms.py")).write_text("\n    ".join([head, *lines]) + "\n")
        spec = importlib.util.spec_from_file_location("forms", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    source = triton.compiler.ASTSource(module.forms, {"matrix": "*i64"}, attrs={(0,): [["tt.divisibility", 16]]})
    # One warp gives each thread four consecutive elements, so that `pack` groups neighbours.
    return triton.compile(source, target=target, options={"num_warps": 1 if cases[0].pack > 1 else 4})


def build(job):
    try:
        compiled(*job)
    except Exception as error:
        return f"{batches()[job[0]][0].name} and its batch: {error}"
    return None


def record(built, count):
    tables, results = {}, {}
    for cases, kernel in zip(batches(), built, strict=True):
        rows = []
        for case in cases:
            if case.inputs not in tables:
                tables[case.inputs] = ptx_cases.values(case.inputs, count)
            rows += [torch.empty(0)] * len(case.outputs) + ptx_cases.inputs_of(case, tables[case.inputs])
        matrix = torch.zeros(len(rows), 8 * count, dtype=torch.uint8)
        for row, tensor in zip(matrix, rows, strict=True):
            row[: tensor.nbytes] = tensor.view(torch.uint8)
        kernel[count // BLOCK, 1, 1](matrix := matrix.cuda())
        written = iter(matrix.cpu().numpy())
        for case in cases:
            parts = [next(written)[: count * getattr(torch, dtype).itemsize] for dtype in case.dtypes]
            results[case] = [part.copy() for part in parts[: len(case.outputs)]]
    return tables, results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--assemble", action="store_true")
    parser.add_argument("--count", type=int, default=1536, help=f"values a case, a multiple of {BLOCK}")
    parser.add_argument("--jobs", type=int, help="processes that compile (default: one a core)")
    parser.add_argument("--out", default=ptx_cases.RECORDING)
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:  # forked before CUDA starts
        major, minor = (9, 0) if options.assemble else torch.cuda.get_device_capability()
        target = GPUTarget("cuda", 10 * major + minor, 32)
        jobs = [(number, target, options.count) for number in range(len(batches()))]
        failures = [failure for failure in pool.map(build, jobs, 1) if failure]
    if failures:
        raise SystemExit("\n".join(failures))
    if not options.assemble:
        tables, results = record([compiled(*job) for job in jobs], options.count)  # now from Triton's cache
        ptx_cases.write(options.out, str(current_platform(torch.cuda.get_device_name())), tables, results)
    print(f"{sum(map(len, batches()))} cases in {len(jobs)} kernels")


if __name__ == "__main__":
    main()
