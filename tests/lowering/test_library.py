"""The ready-made ops, against loops over rows in plain PyTorch."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import toolkit as tk
from tests.lowering.harness import Case, check, each_form, randn, refusal
from toolkit import library, ops
from toolkit.library import jagged_segment_sum, jagged_to_padded_dense, padded_dense_to_jagged

OFFSETS = torch.tensor([1, 3, 3, 10, 11, 11])


def split(values, offsets):
    return [values[start:end] for start, end in itertools.pairwise(offsets.tolist())]


def padded(values, offsets, length, pad=0.0):
    result = values.new_full((len(offsets) - 1, length, *values.shape[1:]), pad)
    for k, row in enumerate(split(values, offsets)):
        result[k, : len(row)] = row[:length]
    return result


def jagged(dense, offsets, total):
    result = dense.new_zeros(total, *dense.shape[2:])
    for k, row in enumerate(split(torch.arange(total), offsets)):
        result[row[: dense.shape[1]]] = dense[k, : len(row)]
    return result


def summed(values, offsets, length=None):
    return torch.stack([row[:length].sum(0) for row in split(values, offsets)])


@tk.define
def pad_jagged(values, offsets, length: int, pad: float = 0.0):
    def element(row, step, col):
        at = offsets[row] + step
        return ops.masked(at < offsets[row + 1], lambda: values[at, col], pad)

    return tk.compute((offsets.shape[0] - 1, length, values.shape[1]), element)


@each_form
def test_library_ops(form):
    every_byte = torch.arange(256, dtype=torch.uint8).view(2, 128)
    nibbles = lambda x: torch.stack([x % 16, x // 16], -1).flatten(1).bfloat16() - 8
    after_bmm = lambda pad: lambda a, b, offsets: pad(torch.bmm(a, b).view(0, 1), offsets, 20, 7.0)
    pooled = lambda pad: lambda values, offsets: (pad(values, offsets, 9) * 2).sum(1)
    halves, empty = randn(260, 2, dtype=torch.bfloat16), torch.ones(0, 1, 1)
    cases = [
        Case("padding", jagged_to_padded_dense, padded, (randn(12, 2, 3), OFFSETS, 4, -1.0)),
        Case("integers", jagged_to_padded_dense, padded, (torch.arange(12), OFFSETS.int(), 8)),
        Case("L12", jagged_to_padded_dense, padded, (halves, torch.tensor([257, 259]), 4)),
        Case("L17", after_bmm(jagged_to_padded_dense), after_bmm(padded), (empty, empty, torch.zeros(1025).long())),
        Case("L17 by hand", after_bmm(pad_jagged), after_bmm(padded), (empty, empty, torch.zeros(1025).long())),
        Case("pooling by hand", pooled(pad_jagged), pooled(padded), (randn(12, 20), OFFSETS.int())),
        Case("the inverse", padded_dense_to_jagged, jagged, (randn(5, 4, 3), OFFSETS.int(), 12)),
        Case("sums", jagged_segment_sum, summed, (randn(12, 2, 3, dtype=torch.bfloat16), OFFSETS)),
        Case("sums of int8", jagged_segment_sum, summed, (torch.full((12,), 100, dtype=torch.int8), OFFSETS)),
        Case("truncated sums", jagged_segment_sum, summed, (randn(12, 3), OFFSETS.int(), 2)),
        Case("softcap", library.softcap, library.softcap.reference, (randn(70), 0.5), 2e-3),
        Case("gelu", library.gelu_tanh, lambda x: F.gelu(x, approximate="tanh"), (randn(70),), 2e-3),
        Case("int4", library.unpack_int4, nibbles, (every_byte,)),
        Case("int4 of int8", library.unpack_int4, lambda x: nibbles(x.byte()), (every_byte.char()[:, 121:],)),
    ]
    check(form, cases)


def test_no_rows():
    offsets = torch.zeros(1, dtype=torch.int64)
    assert jagged_to_padded_dense(torch.ones(0, 2), offsets, 3).shape == (0, 3, 2)
    assert padded_dense_to_jagged(torch.ones(0, 3, 2), offsets, 0).shape == (0, 2)
    assert jagged_segment_sum(torch.ones(0, 2), offsets).shape == (0, 2)
    assert "int32 or int64" in refusal(lambda: jagged_to_padded_dense(torch.ones(3), offsets.float(), 3))


def test_padding_and_its_neighbours_are_one_kernel_with_wide_loads():
    values, pos = (torch.empty(rows, 128, dtype=torch.bfloat16) for rows in (1000, 200))
    program = lambda values, offsets, pos: F.silu(jagged_to_padded_dense(values, offsets, 200) + pos)
    compilation = tk.inspect(program, values, torch.zeros(65, dtype=torch.int64), pos, target="h100")
    [kernel] = compilation.kernels
    assert not compilation.extern_calls and kernel.ptx.count(".v4.b32") == 3  # two loads and the store


BAD_OFFSETS = [(5, [0, 2, 8]), (0, [0, 2]), (5, [900000000, 900000002])]


@pytest.mark.parametrize(("count", "offsets"), BAD_OFFSETS)
@pytest.mark.parametrize("op", [jagged_to_padded_dense, pad_jagged, jagged_segment_sum], ids=lambda op: op.name)
def test_l16_eager_names_the_op(op, count, offsets):
    extra = () if op is jagged_segment_sum else (6,)
    assert refusal(lambda: op(torch.ones(count, 2), torch.tensor(offsets), *extra)).startswith(f"{op.name}: ")


@pytest.mark.parametrize(
    ("op", "count", "length", "pools"),
    [
        pytest.param(pad_jagged, 5, 3000, True, marks=pytest.mark.contract),
        (pad_jagged, 0, 6, False),
        (jagged_to_padded_dense, 5, 6, False),
    ],
)
def test_l16_emulate_names_the_op(op, count, length, pools):
    program = lambda values, offsets: op(values, offsets, length).sum(1) if pools else op(values, offsets, length)
    with pytest.raises(tk.ToolkitError, match=f"{op.name}: .*out of range"):
        tk.emulate(program, torch.ones(count, 2), torch.tensor([0, 2, 8]), options={"split_reductions": False})


def test_l16_compiled_cpu_code_stays_inside_and_alive():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        both = lambda values, offsets: (jagged_to_padded_dense(values, offsets, 64), pad_jagged(values, offsets, 64))
        compiled, surrounded = torch.compile(both, dynamic=False), torch.full((100, 512), 99.0)
        values = surrounded[40:45].fill_(1).requires_grad_()
        for offsets in ([0, 2, 8], [900000000, 900000002, 900000009], [-30, -20, 2**63 - 1]):
            results = compiled(values, torch.tensor(offsets))
            assert all(result.max() <= 1 for result in results)
            assert torch.autograd.grad(sum(map(torch.sum, results)), values)[0].isfinite().all()
    finally:
        torch.set_num_threads(threads)


ON_A_CARD = """
import torch
from toolkit.library import jagged_to_padded_dense as pad
args = torch.ones(5, 8, device="cuda"), torch.tensor([0, 2, 8], device="cuda"), 6
print(torch.compile(pad, options={"assert_indirect_indexing": False})(*args).sum().item(), flush=True)
torch.compile(pad)(*args).sum().item()
"""


@pytest.mark.gpu
def test_l16_a_gpu_asserts_by_name():
    run = subprocess.run([sys.executable, "-c", ON_A_CARD], capture_output=True, text=True, timeout=120)
    assert run.stdout.startswith("16.0") and run.returncode
    assert "jagged_to_padded_dense: the offsets are out of range" in run.stdout + run.stderr
