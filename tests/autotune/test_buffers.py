"""The check of a trial, on the CPU: real Triton kernels through the emulator, and PyTorch stand-ins for launches."""

import pytest
import torch
import triton

from tests.autotune import kernels
from toolkit import memory
from toolkit.autotune import jobs
from toolkit.autotune.measure.buffers import GUARD_BYTES, CopiesDamaged, GuardedBuffers
from toolkit.autotune.measure.float64 import Float64Reference
from toolkit.compiler.state import SavedState
from toolkit.emulator.launching import run_jit


def buffers_for(zeroed=(), **tensors):
    views, buffers = jobs.describe(tensors.items(), jobs.Buffer)
    return GuardedBuffers(jobs.Job("key", views, buffers, zeroed=zeroed), torch.device("cpu"))


def add_one(buffers, block, programs=None, fault=""):
    grid = (programs or triton.cdiv(1000, block),)
    return lambda: run_jit(kernels.add_one, grid, *buffers.args, 1000, BLOCK=block, FAULT=fault)


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        ({"block": 128}, ""),
        ({"block": 256, "programs": 3}, "leaves 232 of the 1,000 elements of out unwritten"),
        ({"block": 256, "fault": "second half"}, "leaves 500 of the 1,000 elements of out unwritten"),
        ({"block": 256, "fault": "adds two"}, "1,000 of the 1,000 elements of out differ from the reference"),
        ({"block": 256, "fault": "writes its input"}, "writes to x, which the reference only reads"),
    ],
)
def test_a_fault_shows_though_the_output_already_holds_the_answer(launch, reason):
    x = torch.randn(1000)
    buffers = buffers_for(x=x, out=x + 1)
    assert buffers.learn(add_one(buffers, 256), reads=[0], writes=[1]).value.unwritten == 0
    assert buffers.judge(add_one(buffers, **launch)).reason == reason
    assert buffers.judge(add_one(buffers, 512)).status is None  # the fault left nothing behind


@pytest.mark.parametrize(("factor", "status"), [(1 + 1e-5, None), (1.01, "wrong")])
def test_float16_subnormals_may_round_the_other_way_and_no_more(factor, status):
    exact = torch.randn(8, 32000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).softmax(-1)
    buffers = buffers_for(out=torch.zeros(8, 32000, dtype=torch.float16))
    buffers.learn(lambda: buffers.args[0].copy_(exact), reads=[], writes=[0])
    assert buffers.judge(lambda: buffers.args[0].copy_(exact * factor)).status == status


def test_atomic_sums_start_afresh_and_the_users_tensors_are_untouched():
    x, total = torch.ones(8), torch.zeros(1)
    buffers = buffers_for(x=x, total=total)
    launch = lambda block: lambda: run_jit(kernels.atomic_sum, (8 // block,), *buffers.args, 8, BLOCK=block)
    buffers.learn(launch(8), reads=[0, 1], writes=[1])
    assert buffers.judge(launch(2)).status is None and buffers.judge(launch(4)).status is None
    assert buffers.args[1].item() == 8 and total.item() == 0


@pytest.mark.parametrize("place", [-1, 16, 16 + GUARD_BYTES // 4 - 1])
def test_a_store_beside_a_tensor_is_out_of_bounds(place):
    buffers = buffers_for(out=torch.zeros(16))
    (out,) = buffers.args
    buffers.learn(lambda: out.fill_(1), reads=[], writes=[0])
    stray = out.as_strided((1,), (1,), out.storage_offset() + place)
    assert buffers.judge(lambda: (out.fill_(1), stray.fill_(1))).status == "out-of-bounds"


def test_a_store_between_the_rows_of_a_view_is_wrong():
    buffers = buffers_for(out=torch.zeros(4, 10)[:, 1:8])
    (out,) = buffers.args
    assert (out.stride(), out.data_ptr() % 16) == ((10, 1), 4)
    buffers.learn(lambda: out.fill_(1), reads=[], writes=[0])
    assert buffers.judge(lambda: out.as_strided((4, 8), (10, 1)).fill_(1)).status == "wrong"


def test_damage_to_the_expected_results_is_not_blamed_on_later_configs():
    buffers = buffers_for(out=torch.zeros(16))
    buffers.learn(lambda: buffers.args[0].fill_(1), reads=[], writes=[0])
    with pytest.raises(CopiesDamaged):
        buffers.judge(lambda: buffers.expected[0].zero_())


def test_an_output_that_is_read_after_all_is_not_poisoned():
    buffers = buffers_for(out=torch.ones(16))
    (out,) = buffers.args
    buffers.learn(lambda: out.mul_(2), reads=[], writes=[0])
    assert buffers.judge(lambda: out.mul_(2)).status is None and buffers.judge(lambda: out.mul_(3)).status == "wrong"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_one_rounding_passes_and_one_wrong_element_beside_a_huge_one_does_not(dtype):
    right = torch.tensor([1.0] * 62 + [-torch.finfo(dtype).max, torch.nan], dtype=torch.float64)
    buffers = buffers_for(out=torch.zeros(64).to(dtype))
    write = lambda first: lambda: buffers.args[0].copy_(torch.cat([right.new_tensor([first]), right[1:]]))
    buffers.learn(write(1.0), reads=[], writes=[0])
    assert buffers.judge(write(1 + torch.finfo(dtype).eps)).status is None
    assert buffers.judge(write(1.5)).status == "wrong"


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64])
def test_integers_must_be_written_and_equal(dtype):
    buffers = buffers_for(out=torch.ones(16, dtype=dtype))
    (out,) = buffers.args
    buffers.learn(lambda: out.fill_(1), reads=[], writes=[0])
    assert "unwritten" in buffers.judge(lambda: out[1:].fill_(1)).reason
    assert "differ" in buffers.judge(lambda: (out.fill_(1), out[3].zero_())).reason


def test_the_distance_from_float64_is_that_of_the_outputs():
    x = torch.randn(500).bfloat16()
    buffers = buffers_for(x=x, out=torch.empty_like(x))
    launch = lambda x, out: out.copy_(x.exp())
    buffers.learn(lambda: launch(*buffers.args), reads=[0], writes=[1])
    exact = x.double().exp().float().double()  # the twin stores a 16-bit output as float32
    error = float((x.exp() - exact).norm() / exact.norm())
    twin = lambda x, out: launch(x.double(), out)
    assert Float64Reference(buffers, twin).inductor_errors == {torch.bfloat16: pytest.approx(error)}


@pytest.mark.parametrize("in_place", [False, True])
def test_the_padding_between_rows_does_not_hide_an_error(in_place):
    x, padded = torch.randn(20, 50), torch.full((20, 64), 1e38)
    buffers = buffers_for(x=x, out=padded[:, :50].copy_(x))
    launch = lambda x, out: out.exp_() if in_place else out.copy_(x.exp())
    buffers.learn(lambda: launch(*buffers.args), reads=[0, 1][: 1 + in_place], writes=[1])
    reference = Float64Reference(buffers, launch)
    buffers.args[1].copy_(x.exp() * (1 + 1e-5))
    assert reference.errors() == {torch.float32: pytest.approx(1e-5, rel=0.05)}
    assert reference.objection(reference.errors(), slack=0) and not reference.objection(reference.errors(), slack=1e-4)


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1 + 1e-5, False)])
def test_a_narrow_output_does_not_hide_the_error_of_a_wide_one(factor, passes):
    x = torch.randn(500)
    buffers = buffers_for(x=x, narrow=torch.empty_like(x).bfloat16(), wide=torch.empty_like(x))
    launch = lambda x, narrow, wide, factor=1: (narrow.copy_(x.exp()), wide.copy_(x.exp() * factor))
    buffers.learn(lambda: launch(*buffers.args), reads=[0], writes=[1, 2])
    reference = Float64Reference(buffers, launch)
    launch(*buffers.args, factor)
    assert (reference.objection(reference.errors(), slack=0) == "") == passes


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.uint8])
def test_a_fingerprint_shows_a_swap_a_sign_and_the_last_byte(dtype):
    values = torch.arange(1, 24).to(dtype)
    changed = [values.roll(4), torch.cat([-values[:2], values[2:]]), torch.cat([values[:-1], values[:1]])]
    first, again, *others = (memory.fingerprint(memory.storage_bytes(t)) for t in (values, values.clone(), *changed))
    assert first.equal(again) and not any(map(first.equal, others))


def test_saved_state_restores_views_and_gradients():
    storage = torch.randn(50)
    view, weight, before = storage.as_strided((4, 5), (8, 1), 3), torch.ones(3, requires_grad=True), storage.clone()
    state = SavedState()
    state.keep([view, weight, "not a tensor"])
    view.mul_(2)
    weight.sum().backward()
    state.restore()
    assert torch.equal(storage, before) and weight.grad is None
