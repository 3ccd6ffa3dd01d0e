"""An installed tuning reaches compilations that know nothing of the toolkit, and says how much of it does."""

import contextlib
import io
import warnings
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import toolkit as tk
from tests.autotune.records import as_if_won
from tests.shipping.support import Planned, replacing, transpose_first
from tests.support import on_target
from toolkit import passes
from toolkit.autotune.result import Tuning
from toolkit.benchmarks.strategies import landscapes
from toolkit.emulator.launching import run_generated
from toolkit.errors import ToolkitWarning

A = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
X = torch.linspace(-3, 3, 1000)
aten = torch.ops.aten


def square(a):
    return torch.mm(a, a)


def wave(x):
    return x.sin() * 3


@pytest.fixture(scope="module")
def tuning():
    return as_if_won(wave, X.clone().requires_grad_(), backward=True, XBLOCK=32)


def emulated(work):
    """`work(blocks)` on a fake H100 that runs its kernels. `blocks` gets each launch's XBLOCK."""
    blocks = []

    def launch(kernel, args):
        blocks.append(kernel.configs[0].kwargs["XBLOCK"])
        run_generated(kernel, args)

    return on_target("h100", lambda: work(blocks), on_launch=launch)


def step(fn, x=X):
    x = x.clone().requires_grad_()
    (y := fn(x)).sum().backward()
    return y.detach(), x.grad


@pytest.mark.contract
def test_it_lasts_from_install_to_remove_for_what_was_compiled_before_too(capsys):
    compiled, compile_fx = torch.compile(square), torch._inductor.compile_fx.compile_fx
    assert torch.equal(compiled(A), A @ A)
    first, second = Planned(transpose_first).install(), Planned(transpose_first, name="other").install()
    assert torch.equal(compiled(A), A.t() @ A)
    first.remove(), first.remove()
    with second:
        assert torch.equal(compiled(A), A.t() @ A)
        assert torch.equal(passes.apply(square, [replacing("joint", aten.sin.default, aten.cos.default)])(A), A.t() @ A)
    assert torch.equal(compiled(A), A @ A) and torch._inductor.compile_fx.compile_fx is compile_fx
    assert [line.split(" covers")[0] for line in capsys.readouterr().err.splitlines()] == [
        "toolkit: The tuning of model",
        "toolkit: The tuning of other",
    ]


@pytest.mark.contract
def test_warm_caches_serve_the_winners_and_never_mix_two_plans(tuning, tmp_path, monkeypatch):
    to_cosine = Planned(replacing("joint", aten.sin.default, aten.cos.default))

    def work(blocks):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = True
        counters, found = torch._dynamo.utils.counters["aot_autograd"], []
        to_cosine.tuned = replace(to_cosine.tuned, platform=tuning.record.platform)
        for install in (tuning.install, contextlib.nullcontext, to_cosine.install, tuning.install):
            hits, said = counters["autograd_cache_hit"], io.StringIO()
            with contextlib.redirect_stderr(said), warnings.catch_warnings(action="ignore"), install():
                results = step(torch.compile(wave))
            found.append((counters["autograd_cache_hit"] > hits, blocks == [32, 32], results, said.getvalue()))
            blocks.clear()
        return found

    hits, pinned, results, lines = zip(*emulated(work), strict=True)
    assert hits == (False, False, False, True) and pinned == (True, False, False, True)
    for got in (results[0], results[1], results[3]):
        assert_close(got, [each.float() for each in step(wave, X.double())])
    assert_close(results[2][0], X.cos() * 3)
    assert (
        lines[0] == lines[3] == "toolkit: The tuning of wave covers 100% of its tuned kernel time (2 of 2 kernels).\n"
    )


@pytest.mark.contract
def test_a_built_in_pass_leaves_a_warm_start_warm(tuning, tmp_path, monkeypatch):
    fused, k = Planned(passes.BUILT_IN["fused_attention"]), torch.randn(1, 4, 8)
    fused.tuned = replace(fused.tuned, platform=tuning.record.platform)
    attend = lambda k, scale: (k @ k.mT * scale).softmax(-1) @ k

    def work(blocks):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = True
        counters, found = torch._dynamo.utils.counters["aot_autograd"], []
        for scale in (0.5, 0.5, 0.25):
            with warnings.catch_warnings(action="ignore"), fused.install():
                result = torch.compile(attend, dynamic=False)(k, scale)
            found.append((counters["autograd_cache_hit"], result, attend(k.double(), scale).float()))
        return found

    hits, got, expected = zip(*emulated(work), strict=True)
    assert [each - hits[0] for each in hits] == [0, 1, 1]
    assert_close(got, expected)


def test_what_does_not_apply_warns_or_with_strict_raises(tuning):
    forward, backward = tuning.kernels
    illegal = replace(backward, finalists=(replace(backward.winner, config={**backward.default, "XBLOCK": 3}),))
    half = Tuning(replace(tuning.record, kernels=(replace(forward, launches=3), illegal)))
    compiled = torch.compile(wave, dynamic=False)

    def work(blocks):
        with pytest.warns(ToolkitWarning, match="power of two"), half.install() as installed:
            assert_close(step(compiled), step(wave))
        assert (installed.coverage.share, len(installed.pinned().pinned)) == (0.75, 1)
        with pytest.raises(tk.ToolkitError, match="power of two.*strict=True"):
            step(half.apply(wave, strict=True))
        installed = tuning.install(strict=True)
        with pytest.raises(tk.ToolkitError, match="not in the tuning.*strict=True"):
            compiled(X[:64])
        with pytest.raises(tk.ToolkitError, match="covers 0%"):
            installed.remove()
        with tuning.install(strict=True):  # once it is covered, the job may compile other things
            step(compiled)
            with pytest.warns(ToolkitWarning, match="not in the tuning"):
                assert_close(compiled(X[:64]), wave(X[:64]))
        step(fast := tuning.apply(wave, strict=True))
        return repr(fast.coverage)

    assert "covers 100%" in emulated(work)


def test_a_tuning_of_another_gpu_changes_nothing_and_says_so(capsys):
    elsewhere = Planned(transpose_first)
    elsewhere.tuned = replace(elsewhere.tuned, platform=replace(elsewhere.tuned.platform, card="NVIDIA T4"))
    with pytest.warns(ToolkitWarning, match="made on NVIDIA T4"), elsewhere.install():
        assert torch.equal(torch.compile(square)(A), A @ A)
    assert "covers 0%" in capsys.readouterr().err
    recorded = Tuning(replace(landscapes()["rope"].record, platform=elsewhere.tuned.platform))
    for strictly in (lambda: elsewhere.install(strict=True), lambda: recorded.apply(square, strict=True)):
        with pytest.raises(tk.ToolkitError, match="made on NVIDIA T4"):
            strictly()


def test_tunings_with_other_settings_and_a_cpp_wrapper_are_named():
    with Planned(transpose_first).install(), pytest.warns(ToolkitWarning, match="differ in their passes"):
        Planned().install().remove()
    with pytest.raises(Exception, match="with cpp_wrapper on"), Planned().install(strict=True):
        torch.compile(square, options={"cpp_wrapper": True})(A)
