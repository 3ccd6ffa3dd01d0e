"""The same reports from a real GPU."""

import pytest
import torch

import toolkit as tk
from tests.accuracy.support import assert_clean, peak, run_alone, ties
from tests.accuracy.test_clean import Block
from tests.accuracy.test_culprits import needs_the_fault
from toolkit.benchmarks.zoo import ZOO

pytestmark = pytest.mark.gpu


@needs_the_fault
@pytest.mark.parametrize(("make", "line"), [(peak, "scores.argmax()"), (ties, "scores == top")])
def test_real_faults(make, line, tmp_path):
    report = tk.accuracy(*make("cuda"))
    assert not report.record.emulated and line in report.culprit.place.text
    assert run_alone(report.reproducer(tmp_path / "bug.py")).returncode == 1


def test_a_wrong_lowering():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)).cuda()
    with tk.register(torch.ops.aten.tanh, lambda x: x):
        assert tk.accuracy(model, torch.randn(4, 8, device="cuda"), backward=True).culprit.module == "1"


@pytest.mark.parametrize("target", [None, "a100"])
def test_random_ops_get_the_same_numbers_and_the_generator_is_put_back(target):
    model, ids = Block().cuda(), torch.randint(50, (2, 12), device="cuda")
    state = torch.cuda.get_rng_state()
    assert_clean(tk.accuracy(model, ids, backward=True, target=target))
    assert torch.cuda.get_rng_state().equal(state) and model.qkv.weight.grad is None


@pytest.mark.parametrize("name", ZOO)
def test_no_false_alarm_in_the_zoo(name):
    pytest.importorskip("transformers"), pytest.importorskip("timm")
    model, args, backward = ZOO[name]("cuda", small=True)
    assert_clean(tk.accuracy(model, *args, backward=backward))


def test_memory_stays_within_three_times_the_steps():
    pytest.importorskip("transformers")
    model, args, _ = ZOO["gpt2"]("cuda")
    step = torch.compile(model)
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        step(*args).backward()
    peak_bytes = torch.cuda.max_memory_allocated()
    model.zero_grad()
    assert_clean(tk.accuracy(model, *args, backward=True))
    assert torch.cuda.max_memory_allocated() < 3 * peak_bytes
