"""What is wrong on a GPU, or undefined there, raises with the kernel and the line."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

import toolkit as tk
from toolkit._seam.triton.interpreter.builder import ProgramBuilder
from toolkit.emulator.errors import EmulationError, OutOfBounds
from toolkit.emulator.launching import run_jit
from toolkit.emulator.operations import OPERATIONS
from toolkit.errors import ToolkitWarning

pytestmark = pytest.mark.contract


@triton.jit
def fetch(pointer, at):
    return tl.load(pointer + at)


@triton.jit
def copy(source, target, shift, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = fetch(source, i + shift)
    tl.store(target + i, value)


def test_a_stray_store_names_the_kernel_the_line_the_argument_and_the_index():
    whole = torch.zeros(16)
    with pytest.raises(OutOfBounds) as caught:
        tk.emulate(copy, torch.ones(12), whole[:10], 0, grid=(3,), BLOCK=4)
    assert str(caught.value) == (
        "In program (2, 0, 0) of the kernel copy, 2 of the 4 addresses of this store are out of bounds: target[10] is "
        "outside a tensor of 10 elements (shape (10,)). Look at its mask and its index.\n"
        "  copy, line 4: tl.store(target + i, value)"
    )
    assert whole[8:].sum() == 0


@pytest.mark.parametrize("shift", [-1, 4, 2**40])
def test_a_stray_load_is_seen_even_where_another_argument_lies(shift):
    whole = torch.zeros(12)
    with pytest.raises(OutOfBounds, match=rf"(?s)source\[{shift}\].*copy, line 3.*fetch, line 2: return tl.load"):
        run_jit(copy, (1,), whole[4:8], whole[8:], shift, 4)


def test_the_gaps_of_a_view_are_outside_it_unless_its_storage_is_allowed():
    whole, out = torch.arange(12.0).view(3, 4), torch.zeros(8)
    with pytest.raises(OutOfBounds, match=r"source\[3\] falls between the elements .* strides \(4, 1\)"):
        tk.emulate(copy, whole[:, :3], out, 0, grid=(2,), BLOCK=4)
    tk.emulate(copy, whole[:, :3], out, 0, grid=(2,), config={"BLOCK": 4}, bounds="storage")
    assert out.tolist() == list(range(8))


@triton.jit
def faulty(x, n, FAULT: tl.constexpr):
    i = tl.arange(0, 4)
    if FAULT == "assertion":
        tl.device_assert(i < n, "too far")
    elif FAULT == "hint":
        tl.load(x + tl.multiple_of(n + i, 4))
    elif FAULT == "alignment":
        tl.load((x.to(tl.pointer_type(tl.int8)) + 1).to(tl.pointer_type(tl.float32)))
    elif FAULT == "atomic":
        tl.atomic_add(x + 8, 1.0)
    elif FAULT == "spin":
        while tl.load(x, volatile=True) == 0:
            pass
    elif FAULT == "loop":
        for _ in range(n):
            i = i * 0.5
    elif FAULT == "types":
        tl.exp(i)
    elif FAULT == "asm":
        tl.inline_asm_elementwise("vote.sync.ballot.b32 $0, 1, -1;", "=r,r", [i], tl.int32, True, 1)


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("assertion", "an assertion failed: too far"),
        ("hint", "tl.multiple_of is false"),
        ("alignment", "misaligned address"),
        ("atomic", r"this atomic is out of bounds: x\[8\]"),
        ("spin", "this loop never ends"),
        ("loop", "changes the type of i"),
        ("types", "Expected dtype .* but got int32"),
        ("asm", "vote.sync.ballot.b32 is a warp-level instruction"),
    ],
)
def test_a_fault_is_named(fault, says):
    with pytest.raises(EmulationError, match=rf"(?s){says}.*\n  faulty, line \d+: "):
        run_jit(faulty, (3,), torch.zeros(8), 3, fault)


@pytest.mark.parametrize(
    ("args", "options", "says"),
    [
        ((0, 4), {}, "grid= goes with a @triton.jit kernel"),
        ((0,), {"grid": (1,)}, "missing 1 required positional argument: 'BLOCK'"),
        ((0, 4), {"grid": 4}, "Give a tuple"),
        ((0, 4), {"grid": (1, 65536)}, "past a GPU's limit"),
        ((0, 4), {"grid": (1,), "BLOKC": 4}, "BLOKC"),
        (([0], 4), {"grid": (1,)}, "shift is a list"),
    ],
)
def test_a_bad_launch_is_refused(args, options, says):
    with pytest.raises(tk.ToolkitError, match=says):
        tk.emulate(copy, torch.zeros(4), torch.zeros(4), *args, **options)


def test_an_operation_that_triton_renames_or_adds_is_noticed():
    """Triton's own operations misread bf16 and signs, and some use raw addresses. Only these may be inherited."""
    inherited = """
        get_program_id get_num_programs make_range reshape trans gather expand_dims broadcast cat split print barrier
        idiv dot_scaled make_block_ptr advance tensor_pointer_load tensor_pointer_store atomic_load atomic_store
        load store descriptor_load descriptor_store descriptor_gather descriptor_scatter
    """
    theirs = {name for name in vars(InterpreterBuilder) if name.startswith("create_")} - vars(ProgramBuilder).keys()
    assert "create_fadd" in theirs
    assert {name.removeprefix("create_") for name in theirs} - OPERATIONS.keys() <= {*inherited.split()}


@pytest.mark.skipif(not hasattr(tl, "atomic_poll"), reason="came with Triton 3.9")
def test_a_poll_for_a_later_program_raises_and_does_not_hang():
    @triton.jit
    def relay(flags, step):
        tl.atomic_poll(flags + tl.program_id(0) + step, 1)
        tl.store(flags + tl.program_id(0) + 1, 1)

    flags = torch.tensor([1, 0, 0], dtype=torch.int32)
    with pytest.raises(tk.ToolkitError, match="waits for a later program"):
        tk.emulate(relay, flags, 2, grid=(1,))
    tk.emulate(relay, flags, 0, grid=(2,))
    assert flags.tolist() == [1, 1, 1]


def test_an_integer_that_overflows_its_declared_type_is_refused():
    @triton.jit
    def fill(out, n: tl.int8):
        tl.store(out, n)

    run_jit(fill, (1,), out := torch.zeros(1), -128)
    assert out.item() == -128
    with pytest.raises(EmulationError, match="n is 128, which does not fit its type int8"):
        run_jit(fill, (1,), out, 128)


def test_triton_is_left_as_it_was():
    def state():
        return [dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype, triton.JITFunction)]

    run_jit(copy, (1,), torch.zeros(4), torch.zeros(4), 0, 4)
    before = state()
    with pytest.raises(OutOfBounds):
        run_jit(copy, (2,), torch.zeros(4), torch.zeros(4), 0, 4)
    assert all(a.keys() == b.keys() and all(a[k] is b[k] for k in a) for a, b in zip(before, state(), strict=True))
    with pytest.raises(ValueError, match="triton.jit"):
        tl.arange(0, 4)


def test_a_stray_load_can_warn_once_for_its_line_but_a_stray_store_raises():
    whole, out = torch.arange(6.0), torch.zeros(12)
    with pytest.raises(OutOfBounds, match='bounds="warn"'):
        tk.emulate(copy, whole[:4], out, 0, grid=(3,), BLOCK=4)
    with pytest.warns(ToolkitWarning, match=r"(?s)program \(1, 0, 0\).*source\[4\].*fetch, line 2") as caught:
        tk.emulate(copy, whole[:4], out, 0, grid=(3,), BLOCK=4, bounds="warn")
    assert len(caught) == 1 and out[:6].equal(whole) and out[6:].isnan().all()
    with pytest.raises(OutOfBounds, match="this store"):
        tk.emulate(copy, out, whole, 0, grid=(3,), BLOCK=4, bounds="warn")
