"""Each finding names its cause, and a clean kernel has none."""

import pytest
import torch
import torch.nn.functional as F

from tests.codegen import handwritten, raw_ops
from tests.codegen.support import meta, on_h100
from toolkit.benchmarks.workloads import WORKLOADS

BF16 = torch.bfloat16


def only(c, code):
    (found,) = [finding for finding in c.findings if finding.code == code]
    assert "Try: " in found.message
    return found


def workload(name):
    fn, args = WORKLOADS[name]("meta")
    return on_h100(fn, *args)


@pytest.mark.parametrize("name", ["bias_gelu", "rms_norm", "column_sum", "gather_sum"])
def test_a_clean_workload_has_no_findings(name):
    assert workload(name).findings == []


def test_a_matmul_is_no_fallback():
    assert on_h100(lambda x, w: F.relu(x @ w), meta(256, 256), meta(256, 256)).findings == []


@pytest.mark.contract
def test_cross_entropy_has_two_byte_loads():
    c = workload("cross_entropy")
    found, k = only(c, "narrow-access"), c.kernels[0]
    assert all(word in found.message for word in ("in_ptr0 (logits)", "2-byte loads", "50257", "50264"))
    assert "ld.global" in repr(k.listing("ptx", found.line)) and "cross_entropy" in found.place.text
    assert c.table().load_bytes[0] == 2 and k.findings == (found,)


def test_the_advice_on_padding_works():
    c = on_h100(
        lambda x, t: F.cross_entropy(x.float(), t), meta(4096, 50264, dtype=BF16), meta(4096, dtype=torch.int64)
    )
    assert "narrow-access" not in {finding.code for finding in c.kernels[0].findings}


def test_softmax_wide_reads_each_row_twice():
    c = workload("softmax_wide")
    found = only(c, "rereads")
    assert "in_ptr0 (x) is read twice" in found.message and "tl.load(in_ptr0" in c.kernels[0].listing().triton(
        found.line
    )


@pytest.mark.parametrize(
    ("fn", "x", "dynamic", "cause"),
    [
        (lambda x: x * 2, torch.empty((1 << 20) + 1, dtype=BF16)[1:], False, "x is a view at offset 1"),
        (lambda x: x[1:] * 2, meta((1 << 20) + 1, dtype=BF16), False, "it starts at offset 1"),
        (lambda x: x.softmax(-1), meta(1024, 4096, dtype=BF16), True, "(now 4096) elements, which is not known"),
        (lambda x: x[::2] * 2, meta(1 << 20, dtype=BF16), False, "lie 2 apart"),
        (lambda x: x * 2, meta((1 << 20) + 1, dtype=BF16), False, "runs for 1048577 elements"),
    ],
    ids=["view", "slice", "dynamic width", "stride", "odd length"],
)
def test_narrow_access_names_the_argument_and_the_cause(fn, x, dynamic, cause):
    found = only(on_h100(fn, x, dynamic=dynamic), "narrow-access")
    assert found.argument == "in_ptr0" and "(x) is read with 2-byte loads" in found.message and cause in found.message


def test_spills_and_low_occupancy():
    x = meta(1 << 26)
    k = on_h100(handwritten.hoard, x, x, grid=(1 << 13,), BLOCK=8192, num_warps=2).kernels[0]
    assert k.spills == 0 and f"{k.registers} registers a thread" in only(k, "low-occupancy").message
    capped = k.compile(maxnreg=64)
    assert f"spills {capped.spills} registers" in only(capped, "spills").message


def test_small_grid():
    c = on_h100(lambda x: x.sum(1), meta(4, 1 << 20), options={"split_reductions": False})
    assert "4 blocks for 132 SMs" in only(c, "small-grid").message


def test_atomics():
    c = on_h100(lambda x, i, y: x.index_add_(0, i, y), meta(64, 64), meta(4096, dtype=torch.int64), meta(4096, 64))
    found = only(c, "atomics")
    assert "(x)" in found.message and "atomic_add" in c.kernels[0].listing().triton(found.line)
    assert c.kernels[0].atomic_adds == 1


def test_int64_index():
    c = on_h100(lambda x: x + 1, meta(2**31 + 16, dtype=torch.int8))
    assert "xnumel = 2147483664" in only(c, "int64-index").message


def test_fallback_and_graph_break():
    def model(x):
        y = raw_ops.opaque(x + 1)
        print(end="")
        return y * 2

    c = on_h100(model, meta(4096))
    assert "inspected.opaque" in only(c, "fallback").message and "raw_ops.opaque(x + 1)" in only(c, "fallback").message
    assert only(c, "graph-break").place.text == 'print(end="")' and len(c.findings) == 2


def test_not_fused():
    c = on_h100(lambda x: x - x.mean(0), meta(4096, 4096))
    found = only(c, "not-fused")
    assert found.argument == "x" and "67 MB" in found.message and found.kernel == c.kernels[-1].name
    assert any(refusal.reason in found.message for refusal in c.graphs[0].refusals)


def test_a_collective_is_no_fallback():
    from torch.distributed import _functional_collectives as collectives
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        c = on_h100(lambda x: collectives.all_reduce(x.sin(), "sum", torch.distributed.group.WORLD).cos(), meta(64))
    finally:
        torch.distributed.destroy_process_group()
    assert any("all_reduce" in call.name for call in c.extern_calls) and c.findings == []
