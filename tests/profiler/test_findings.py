"""Each finding of a profile: where it must be there, and where it must not."""

import itertools
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolkit as tk
from toolkit import passes
from toolkit.profiler import findings

LENGTH = 2048
attend = F.scaled_dot_product_attention


def empty(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=grad and dtype.is_floating_point)


def images(*shape):
    return empty(shape[0], *shape[2:], shape[1], grad=False).permute(0, 3, 1, 2).requires_grad_()


def codes(p):
    return [finding.code for finding in p.findings]


class Attentions(nn.Module):
    def forward(self, queries, padding, bias):
        position = torch.arange(LENGTH, device=padding.device)
        causal = (position[:, None] >= position).expand(8, 1, LENGTH, LENGTH)
        a, b, c, d, e, f = queries
        clean = attend(a, a, a, is_causal=True)
        constant = attend(b, b, b, causal)
        padded = attend(c, c, c, causal & padding[:, None, None])
        strided = attend(d, d, d, bias.mT)
        written_out = (30 * torch.tanh(e @ e.mT / 30)).softmax(-1) @ e
        wide = attend(f, f, f)
        return clean, constant, padded, strided, written_out, wide


@cache
def attention():
    queries = [empty(8, 12 + n, LENGTH, 64, dtype=torch.float32 if n == 5 else torch.bfloat16) for n in range(6)]
    padding, bias = empty(8, LENGTH, dtype=torch.bool), empty(1, 1, LENGTH, LENGTH, grad=False)
    p = tk.profile(Attentions(), queries, padding, bias, target="h100", backward=True)
    return {(f.place.text.split()[0], f.code): f for f in p.findings if "attention" in f.code or "mask" in f.code}


@pytest.mark.contract
def test_each_kind_of_attention_gets_its_own_finding_and_a_clean_one_gets_none():
    assert attention().keys() == {
        ("constant", "constant-mask"),
        ("padded", "attention-mask"),
        ("strided", "attention-backend"),
        ("written_out", "attention-written-out"),
        ("wide", "attention-backend"),
    }


def test_the_pass_that_a_finding_names_cures_it():
    def masked(q):
        return attend(q, q, q, torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).tril())

    q = empty(8, 12, LENGTH, 64, grad=False)
    before = tk.profile(masked, q, target="h100")
    after = tk.profile(passes.apply(masked, re.findall(r"\['(\w+)'\]", before.findings[0].advice)), q, target="h100")
    assert before.findings[0].code == "constant-mask" and "constant-mask" not in codes(after)
    assert before.gpu_ms - after.gpu_ms == pytest.approx(before.findings[0].at_stake_ms, rel=0.1)


def test_every_pass_that_advice_names_is_built_in():
    source = "".join(file.read_text() for file in Path(findings.__file__).parent.glob("*.py"))
    assert set() < set(re.findall(r"passes.apply\(fn, \['(\w+)'\]", source)) <= set(passes.BUILT_IN)


def test_a_slow_backend_comes_with_its_reason():
    strided = attention()["strided", "attention-backend"]
    assert "last stride is 2048" in strided.cause and strided.at_stake_ms > 0
    assert strided.at_stake_gb >= 8 * 15 * LENGTH**2 * 4 / 1e9 / 2
    assert "torch.float32" in attention()["wide", "attention-backend"].cause


@pytest.mark.parametrize(
    ("fn", "args", "code", "words"),
    [
        (torch.mm, (empty(8192, 768), empty(768, 50257)), "misaligned-matmul", "50,257 values apart"),
        (torch.mm, (empty(4096, 4096, dtype=torch.float32),) * 2, "float32-matmul", "tensor cores"),
        (
            lambda x, w: F.conv2d(x, w, groups=96),
            (images(128, 96, 56, 56), images(96, 1, 7, 7)),
            "slow-convolution",
            "Depthwise",
        ),
        (
            lambda x, w: F.conv2d(x, w, stride=16),
            (images(128, 3, 224, 224), images(768, 3, 16, 16)),
            "slow-convolution",
            "Patch",
        ),
        (
            lambda x, w: F.conv2d(x, w, stride=2),
            (images(128, 3, 224, 224), images(64, 3, 7, 7)),
            "slow-convolution",
            "Few-channel",
        ),
        (lambda x: x.mT.contiguous(), (empty(64, 4096, 4096),), "layout-copy", "another layout"),
        (lambda x: x.sin().cos(), (empty(64, 4096, 4096),), "eager-ops", "outside any graph"),
    ],
)
def test_what_is_slow_on_the_gpu_comes_first(fn, args, code, words):
    p = tk.profile(lambda *args: fn(*args), *args, target="h100", backward=True, compile=False)
    assert p.findings[0].code == code and words in p.findings[0].cause
    assert 0.3 * p.step_ms < p.findings[0].at_stake_ms <= p.step_ms


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (torch.mm, (empty(8192, 768), empty(768, 50304))),
        (F.conv2d, (images(128, 256, 56, 56), images(256, 256, 3, 3))),
    ],
)
def test_a_clean_call_has_only_its_peak(fn, args):
    assert codes(tk.profile(fn, *args, target="h100", backward=True, compile=False)) == ["peak-memory"]


@pytest.mark.contract
def test_tf32_is_on_the_tensor_cores():
    x, before = empty(4096, 4096, dtype=torch.float32), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        p = tk.profile(torch.mm, x, x, target="h100", compile=False)
    finally:
        torch.set_float32_matmul_precision(before)
    assert p.calls[0].work.precision == "tf32" and "float32-matmul" not in codes(p)


def test_large_logits_atomics_and_generated_copies():
    def step(ids, table, other):
        return F.cross_entropy((F.embedding(ids, table) @ table.T).float(), ids), other.mT.contiguous()

    args = empty(1 << 17, dtype=torch.int64), empty(2048, 512), empty(8192, 8192, grad=False)
    found = {f.code: f for f in tk.profile(step, *args, target="h100", backward=True).findings}
    assert found["large-logits"].at_stake_gb >= 0.9 * 2**17 * 2048 * 2 / 1e9 / 2
    assert "embedding" in found["slow-kernel"].cause and found["slow-kernel"].graph == "backward 0"
    assert found["layout-copy"].kernel.startswith("triton_poi")


@pytest.mark.contract
def test_a_recompilation_names_its_guard():
    state, names = {}, itertools.chain("abc", itertools.repeat("c"))

    @torch.compile
    def scaled(x):
        return x * ord(state["name"])

    def step(x):
        state["name"] = next(names)
        return scaled(x)

    found = tk.profile(step, empty(64, grad=False), target="h100", compile=False).findings[0]
    assert found.code == "recompilation" and "scaled was compiled again 2 times" in found.cause
    assert "state['name'] ==" in found.cause and found.at_stake_ms > 0


def test_inspect_orders_its_findings_by_size_and_leaves_out_trifles():
    def scatters(tables, indices, values):
        return [table.index_add(0, index, value) for table, index, value in zip(tables, indices, values, strict=True)]

    rows, widths = (1 << 20, 8, 1 << 22), (512, 16, 1024)
    tables = [empty(16, width, dtype=torch.float32, grad=False) for width in widths]
    values = [empty(n, width, dtype=torch.float32, grad=False) for n, width in zip(rows, widths, strict=True)]
    c = tk.inspect(scatters, tables, [empty(n, dtype=torch.int64) for n in rows], values, target="h100")
    moved = [c.kernel(finding.kernel).bytes_moved for finding in c.findings if finding.code == "atomics"]
    assert len(moved) == 2 and moved[0] > moved[1] > 1e9
    assert sum(finding.code == "atomics" for kernel in c.kernels for finding in kernel.findings) == 3
