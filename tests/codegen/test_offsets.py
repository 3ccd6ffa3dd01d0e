"""`int32-overflow`: each kernel wraps at the size where its arithmetic says so, and not below it."""

import pytest
import torch
import triton
import triton.language as tl

from tests.codegen.support import line_with, meta, on_h100

PITCH = 2**15
FITS, WRAPS = 2**16, 2**16 + 1  # rows of PITCH elements


@triton.jit
def first_of(x, row, pitch):
    return tl.load(x + row * pitch)


@triton.jit
def rows(x, out, index, n, pitch, HOW: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 64)
    total = tl.zeros([64], tl.float32)
    if HOW == "plain":
        total += tl.load(x + row * pitch + columns)
    elif HOW == "widened first":
        total += tl.load(x + row.to(tl.int64) * pitch + columns)
    elif HOW == "widened too late":
        total += tl.load(x + (row * pitch).to(tl.int64) + columns)
    elif HOW == "in a helper":
        total += first_of(x, row, pitch)
    elif HOW == "masked tile":
        tile = row * 48 + tl.arange(0, 64)
        total += tl.sum(tl.load(x + tile[:, None] * pitch + columns[None, :], tile[:, None] < n, 0.0), 0)
    elif HOW == "branch":
        if row < n:
            total += tl.load(x + row * pitch + columns)
    elif HOW == "loop":
        for each in range(row, n, tl.num_programs(0)):
            total += tl.load(x + each * pitch + columns)
    elif HOW == "carried offset":
        at = columns
        for _ in range(n):
            total += tl.load(x + at)
            at += pitch
    elif HOW == "carried pointer":
        for _ in range(n):
            total += tl.load(x + columns)
            x += pitch
    elif HOW == "gather":
        total += tl.load(x + tl.load(index + row) * pitch + columns)
    elif HOW == "widened gather":
        total += tl.load(x + tl.load(index + row).to(tl.int64) * pitch + columns)
    elif HOW == "hash":
        total += tl.load(x + ((row * 1103515245 >> 8) & 1023) + columns)
    tl.store(out + columns, total)


@triton.jit
def returns_early(x, n, pitch):
    if tl.program_id(0) >= n:
        return
    tl.store(x + tl.program_id(0) * pitch, 0.0)


def overflows(compilation):
    assert all(kernel.binary for kernel in compilation.kernels)
    return [finding for finding in compilation.findings if finding.code == "int32-overflow"]


def of_rows(how, n, programs):
    index = meta(programs, dtype=torch.int32)
    return on_h100(rows, meta(n, PITCH), meta(64), index, n, PITCH, HOW=how, grid=(programs,))


@pytest.mark.contract
@pytest.mark.parametrize(
    ("how", "programs"),
    [
        ("plain", lambda n: n),
        ("widened too late", lambda n: n),
        ("in a helper", lambda n: n),
        ("masked tile", lambda n: triton.cdiv(n, 48)),
        ("branch", lambda n: n + (n == FITS)),
        ("loop", lambda n: 1),
        ("carried offset", lambda n: 1),
        ("gather", lambda n: 8),
    ],
)
def test_one_row_past_the_limit_wraps(how, programs):
    assert not overflows(of_rows(how, FITS, programs(FITS)))
    (found,) = overflows(of_rows(how, WRAPS, programs(WRAPS)))
    assert found.argument == "x" and found.line and "tl.int64" in found.advice


@pytest.mark.parametrize("how", ["widened first", "carried pointer", "widened gather", "hash"])
def test_a_large_tensor_alone_is_no_overflow(how):
    assert not overflows(of_rows(how, 80_000, 80_000))


def test_programs_that_return_early_do_not_count():
    assert not overflows(on_h100(returns_early, meta(FITS, PITCH), FITS, PITCH, grid=(2 * FITS,)))
    assert overflows(on_h100(returns_early, meta(100_000, PITCH), 100_000, PITCH, grid=(2 * FITS,)))


def test_in_a_graph_the_finding_names_the_line_and_the_element():
    def model(x):
        returns_early[(WRAPS,)](x, WRAPS, PITCH)

    c = on_h100(model, meta(WRAPS, PITCH))
    (found,) = overflows(c)
    assert found.line == line_with(c.kernel("returns_early"), "tl.store")
    assert "program (65536, 0, 0) needs element 2,147,483,648" in found.message


@pytest.mark.parametrize("place", [lambda fn: fn, torch.compiler.disable], ids=["in a graph", "outside"])
def test_a_large_launch_between_small_ones(place):
    @place
    def clear(*tensors):
        for x in tensors:
            returns_early[(len(x),)](x, len(x), PITCH)

    c = on_h100(lambda *tensors: clear(*tensors), meta(16, PITCH), meta(80_000, PITCH), meta(32, PITCH))
    (found,) = overflows(c)
    assert "program (79999, 0, 0)" in found.message
