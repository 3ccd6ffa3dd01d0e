"""tk.check passes right ops and catches planted faults. With a GPU, the GPU form runs on it."""

import ctypes
import time
from pathlib import Path

import pytest
import torch

import toolkit as tk
from tests.emulator import lowerings
from toolkit.library import jagged_to_padded_dense, tanh_approx

GPU, EAGER = {"forms": ["gpu"]}, {"forms": ["eager"]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def statuses(report, form):
    return {case.name: case.verdicts[form].status for case in report.cases}


def failed(report):
    return [case.name for case in report.failures]


@pytest.fixture(scope="module")
def approximate():
    return tk.check(tanh_approx, torch.linspace(-4, 4, 600).view(6, 100), target="h100")


def test_a_right_op_passes_every_case_in_every_form(approximate):
    table = approximate.assert_ok().table().set_index("case")
    assert approximate and approximate.fused
    assert {"bfloat16", "size 0, last axis", "size 1", "large, last axis", "strided", "misaligned"} < set(table.index)
    assert {"dynamic shapes, resized", "fused", "alone", "gradient"} < set(table.index)
    assert (table.drop("float64")[["eager", "cpu", "gpu"]] == "ok").all(axis=None)
    assert table.status["float64"] == "skipped" and "the op refuses it" in table.note["float64"]
    assert 0.4 < table.gpu_ulp["example"] <= 0.5


def test_the_report_shows_a_declared_tolerance_and_marks_the_estimate(approximate):
    assert "rtol=0.000488, atol=1e-05 (declared by the op)" in repr(approximate)
    assert "emulated as exact. The tolerance also holds" in approximate._repr_html_()
    curve = approximate.record.curve
    assert max(curve.error_ulp) <= 0.5 and 2**12 < max(curve.allowed_ulp) < 2**13 + 1  # 2**-11 is 2**12 to 2**13 ULP
    labels = [line.get_label() for line in approximate.plot().axes[0].lines]
    assert ["estimated" in label for label in labels] == [False, True, False]


def test_a_report_saves_and_loads(approximate, tmp_path):
    loaded = tk.load(approximate.save(tmp_path / "check.json"))
    assert loaded.record == approximate.record and loaded.ok


def test_a_file_of_the_first_version_still_loads():
    report = tk.load(Path(__file__).parents[1] / "samples" / "check.v1.json")
    assert failed(report) == ["example"] and "Smallest failing input" in repr(report)
    assert report.plot().axes[0].lines


def test_a_tolerance_that_only_holds_in_emulation_is_called_out():
    op = tk.inline_asm("tanh.approx.f32 $0, $1;", reference=torch.tanh)
    report = tk.check(op, torch.randn(50), target="h100", vary=(), **GPU)
    assert report.ok and "allows a GPU more error than this tolerance" in repr(report)


def test_an_off_by_one_index_is_caught_and_cut_down():
    report = tk.check(lowerings.off_by_one, torch.randn(4, 50), vary=())
    assert [statuses(report, form)["example"] for form in ("eager", "cpu", "gpu")] == ["ok", "failed", "failed"]
    assert report.failing_input[0].shape == (2, 2)
    with pytest.raises(AssertionError, match=r"(?s)off_by_one: FAILED.*f32\[2, 2\].*the output at \[\d, 0\] is"):
        report.assert_ok()


def test_a_missing_mask_is_caught_though_the_values_are_right():
    report = tk.check(lowerings.no_mask, torch.randn(4, 50), vary=(), **GPU)
    assert "out of bounds: in_ptr0[200]" in report.failures[0].note
    assert report.failing_input[0].shape == (2, 2)


def test_a_wrong_gradient_is_caught_with_no_reference():
    @tk.pointwise(backward=lambda grad, x: grad * 2 * x)
    def cube(x):
        return x * x * x

    report = tk.check(cube, torch.randn(20), vary=["gradients"], forms=["eager", "gpu"])
    assert failed(report) == ["gradient", "gradient, example"] and statuses(report, "gpu")["gradient"] == "failed"
    assert "the gradient of tensor 0" in report.smallest_failure.problem


def test_a_gradient_that_is_cut_off_is_caught():
    report = tk.check(lambda x, y: x * y.detach(), *torch.randn(2, 9), reference=torch.mul, vary=["gradients"], **EAGER)
    assert failed(report) == ["gradient", "gradient, example", "gradient, broadcast"]
    assert "tensor 1" in report.failures[0].note


def test_a_wrong_dtype_is_caught():
    widens = tk.check(lambda x: x.float().exp(), torch.randn(9), reference=torch.exp, vary=["dtypes"], **EAGER)
    assert failed(widens) == ["float16", "bfloat16", "float64"]
    assert widens.failures[1].note == "the output has the dtype f32, not bf16"
    narrows = tk.check(lambda x: x.half().exp().to(x.dtype), torch.randn(9), reference=torch.exp, vary=(), **EAGER)
    assert failed(narrows) == ["example"] and narrows.max_ulp > 1000


def test_a_result_that_depends_on_the_layout_is_caught():
    def in_memory_order(x):
        return x.as_strided((x.numel(),), (1,)).argmax()

    report = tk.check(in_memory_order, torch.randn(2, 3, 4, 5), vary=["layouts"], **EAGER)
    assert {"transposed", "channels last"} <= set(failed(report)) and not {"example", "misaligned"} & set(
        failed(report)
    )


@pytest.mark.contract
def test_the_reference_is_eager_and_never_stock_compile():
    x = torch.zeros(1, 2, 2, 2).to(memory_format=torch.channels_last)
    x[0, 1, 0, 0] = 1
    fn = lambda x: (x * 2).argmax()
    report = tk.check(torch.compile(fn), x, vary=(), forms=["eager", "gpu"])
    # Some versions of Inductor count in memory order here, and give 1.
    compiled = tk.emulate(fn, x).item()
    assert report.cases[0].note == ("" if compiled == 4 else f"the output is {compiled}, not 4 (1 of 1 are wrong)")


def test_broadcasting_in_the_wrong_order_is_caught():
    def takes_the_first_shape(x, y):
        return (x + y)[..., : x.shape[-1]]

    report = tk.check(takes_the_first_shape, *torch.randn(2, 2, 3), reference=torch.add, vary=["broadcast"], **EAGER)
    assert failed(report) == ["broadcast first"] and "shape [2, 1], not [2, 3]" in report.failures[0].note


def test_a_change_to_an_argument_is_caught():
    x = torch.randn(9)
    before = x.clone()
    report = tk.check(torch.relu_, x, reference=torch.relu, vary=(), **EAGER)
    assert "tensor 0, changed in place" in report.failures[0].note and torch.equal(x, before)


def test_a_crash_and_a_hang_are_failed_rows():
    def fragile(x):
        if x.numel() == 0:
            ctypes.string_at(0)
        if x.dtype == torch.float16:
            time.sleep(600)
        return x + 1

    options = {"vary": ["dtypes", "sizes"], "dtypes": [torch.float16], "timeout_s": 2, **EAGER}
    report = tk.check(fragile, torch.randn(9), reference=lambda x: x + 1, **options)
    assert {case.name: case.note for case in report.failures} == {
        "float16": "it did not end in 2 s",
        "size 0": "it crashed: its process was killed by SIGSEGV",
    }
    assert statuses(report, "eager")["large"] == "ok"


def test_a_lowering_that_crashes_the_compiler_fails_only_its_case():
    def element(load, sizes, index):
        return ctypes.string_at(0) if sizes == [1] else load(index)

    op = lowerings.lowered("crashes", torch.clone, element)
    report = tk.check(op, torch.randn(9), vary=["sizes"], **GPU)
    assert failed(report) == ["size 1"] and "SIGSEGV" in report.failures[0].note


def test_indices_and_offsets_stay_valid():
    def reference(values, offsets, length):
        assert offsets[0] == 0 and offsets[-1] == len(values) and (offsets.diff() >= 0).all()
        at = offsets[:-1, None] + torch.arange(length)
        padded = torch.cat([values, values.new_zeros(1, values.shape[1])])
        return padded[torch.where(at < offsets[1:, None], at, -1)]

    args = torch.randn(9, 4), torch.tensor([0, 2, 2, 7, 8, 9]), 3
    jagged = tk.check(jagged_to_padded_dense, *args, reference=reference, **EAGER)
    assert set(statuses(jagged, "eager").values()) == {"ok"} and "int32" in statuses(jagged, "eager")
    gather = tk.check(lambda table, ids: table[ids], torch.randn(50, 8), torch.tensor([49, -3, 7, 7]), **EAGER)
    assert [case.name for case in gather.cases if case.status != "ok"] == ["size 0, first axis"]


@pytest.mark.parametrize(("count", "offsets"), [(5, [0, 2, 8]), (0, [0, 2]), (5, [7, 9])])
def test_an_example_that_is_out_of_range_raises_and_names_the_op(count, offsets):
    with pytest.raises(tk.ToolkitError, match="jagged_to_padded_dense"):
        tk.check(jagged_to_padded_dense, torch.randn(count, 2), torch.tensor(offsets), 6)


def test_rounding_in_long_sums_is_no_fault_but_a_small_bias_is():
    x, y = torch.randn(2, 4, 300)
    dot = lambda x, y: (x * y).sum(-1)
    tk.check(dot, x, y, vary=["dtypes", "sizes"], forms=["eager", "gpu"]).assert_ok()
    biased = lambda x, y: dot(x, y) * 1.0001
    assert not tk.check(biased, x, y, reference=dot, vary=(), **EAGER)
    assert tk.check(biased, x, y, reference=dot, tolerance=(2e-4, 1e-5), vary=(), **EAGER)


def test_the_report_says_when_only_rounding_excuses_an_error():
    cancels, x = (lambda x: (x + 4096) - 4096), torch.randn(9)
    report = tk.check(cancels, x, vary=(), **GPU).assert_ok()
    assert report.table().excused[0] > 0 and "no more than rounding explains" in repr(report)
    assert not tk.check(cancels, x, vary=(), slack=False, **EAGER)


def test_rounding_excuses_neither_a_few_ulp_in_a_pointwise_op_nor_another_rule_for_ties():
    scaled = tk.check(lambda x: x * (1 + 3e-6), torch.randn(50) * 1000, reference=torch.clone, vary=(), **EAGER)
    assert not scaled and "GPU form: not run" in repr(scaled)
    ties = tk.check(lambda x: (x + 0.5).floor(), torch.tensor([0.3, 1.5, 2.5]), reference=torch.round, vary=(), **EAGER)
    assert ties.failing_input[0].tolist() == [2.5]


def test_an_opaque_op_is_said_not_to_fuse():
    op = torch.library.custom_op("planted::opaque", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(torch.empty_like)
    report = tk.check(torch.ops.planted.opaque, torch.randn(9), vary=["fused", "gradients"], **GPU)
    assert report.ok and report.fused is False and "no kernel of its own" in repr(report)
    assert statuses(report, "gpu")["gradient"] == "skipped"


def test_ptx_that_the_target_lacks_fails():
    asm = "{ .reg .b16 t; cvt.rn.bf16.f32 t, $1; tanh.approx.bf16 t, t; cvt.f32.bf16 $0, t; }"
    element = lambda load, sizes, index: lowerings.ops.inline_asm_elementwise(load(index), asm=asm)
    op = lowerings.lowered("hopper_only", torch.tanh, element)
    report = tk.check(op, torch.randn(1), target="a100", tolerance=(0.02, 0), vary=(), **GPU)
    assert not report.ok and "sm_90" in report.failures[0].note


def test_twenty_checks_leave_this_process_as_it_was():
    counters = torch._dynamo.utils.counters
    before = dict(counters["frames"]), torch.get_rng_state().tolist()
    x = torch.linspace(-1, 1, 9)
    for power in range(20):

        @tk.pointwise
        def scaled(x, power=power):
            return x * power

        forms = ["gpu"] if power in (0, 19) else ["eager"]
        report = tk.check(scaled, x, reference=lambda x, power=power: x * power, vary=(), forms=forms)
        assert report.ok and not report.record.notes
    assert (dict(counters["frames"]), torch.get_rng_state().tolist()) == before


def test_names_stay_text():
    def op(x):
        raise ValueError("<script>")

    op.name = "<b>$"
    page = tk.check(op, torch.ones(1), reference=torch.sin, vary=(), **EAGER)._repr_html_()
    assert "<script>" not in page and "<b>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize(
    ("args", "options", "says"),
    [
        ((torch.sin,), {}, "needs an example"),
        (("sin", torch.ones(2)), {}, "must be callable"),
        ((torch.sin, torch.ones(2, device="meta")), {}, "ordinary tensors"),
        ((torch.sin, torch.ones(1).expand(1 << 30)), {}, "the limit is 33,554,432"),
        ((torch.sin, torch.ones(2)), {"tolerance": 1e-3}, r"Give \(rtol, atol\)"),
        ((torch.sin, torch.ones(2)), {"vary": ["size"]}, "vary= has no 'size'"),
        ((torch.sin, torch.ones(2)), {"reference": torch.add}, "its reference fails on the example"),
        ((torch.sin, torch.ones(2)), {"options": {"fast": True}}, "list_options"),
        ((torch.sin, torch.ones(2)), {"kwargs": [1]}, "as a dict"),
        ((torch.rand_like, torch.ones(2)), {}, "draws random numbers"),
    ],
)
def test_bad_input_is_refused(args, options, says):
    with pytest.raises(tk.ToolkitError, match=says):
        tk.check(*args, **options)


@pytest.mark.gpu
def test_on_a_gpu_the_hardwares_own_error_shows():
    x = torch.linspace(-4, 4, 600, device="cuda").view(6, 100)
    report = tk.check(tanh_approx, x, vary=["dtypes", "layouts", "dynamic", "fused", "gradients"]).assert_ok()
    assert not report.record.emulated and report.record.card == torch.cuda.get_device_name()
    assert 8 < report.cases[0].verdicts["gpu"].max_ulp < 2**13 and report.fused


@pytest.mark.gpu
def test_a_kernel_that_ends_cuda_is_a_failed_row():
    def element(load, sizes, index):
        asm = "trap; mov.b32 $0, $1;" if sizes == [1] else "shfl.sync.bfly.b32 $0, $1, 0, 31, -1;"
        return lowerings.ops.inline_asm_elementwise(load(index), asm=asm)

    report = tk.check(lowerings.lowered("traps", torch.clone, element), torch.randn(9), vary=["sizes"], **GPU)
    assert failed(report) == ["size 1"] and "failed on the GPU" in report.failures[0].note
    assert torch.ones(2, device="cuda").sum().item() == 2
