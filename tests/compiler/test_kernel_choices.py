"""A tuning's winners and a variant run in every tool, with no GPU."""

import warnings

import pytest
import torch

import toolkit as tk
from tests.autotune.records import as_if_won
from toolkit.autotune import rewrites
from toolkit.autotune.rewrites.kernel import REWRITES
from toolkit.errors import ToolkitWarning

X = torch.linspace(-3, 3, 1000)


def wave(x):
    return x.sin() * 3


def quietly(apply, fn):
    with warnings.catch_warnings(action="ignore", category=ToolkitWarning):  # this machine is not the tuning's
        return apply(fn)


@pytest.fixture(scope="module")
def kernel():
    return tk.inspect(wave, X, target="h100").kernels[0]


@pytest.fixture
def cosine(kernel):
    """A variant that gives other values, so that a test can tell that it ran."""

    @rewrites.rewrite
    def to_cosine(kernel):
        rewrites.need(kernel.replace("tl_math.sin($x)", "tl_math.cos($x)"), "a sine")

    yield rewrites.rebuild(kernel.module, kernel.name, ["to_cosine"])
    del REWRITES["to_cosine"]


@pytest.mark.contract
def test_emulate_and_check_run_a_tunings_rewrite_on_the_gpu_that_it_was_tuned_on(cosine):
    fast = quietly(as_if_won(wave, X, target="h200", variant="to_cosine", XBLOCK=64).apply, wave)
    torch.testing.assert_close(tk.emulate(fast, X), X.double().cos().float() * 3)
    with pytest.raises(tk.ToolkitError, match="'XBLOCK': 64"):
        tk.emulate(fast, X, config=lambda name, candidates: {"TYPO": 1})
    if not torch.cuda.is_available():
        assert not tk.check(fast, X, vary=(), forms=("gpu",)).ok
        tk.check(fast, X, reference=lambda x: x.cos() * 3, vary=(), forms=("gpu",)).assert_ok()


def test_a_variant_runs_beside_a_substitution_and_is_inspected_and_tuned(cosine):
    plain = lambda x: x.tanh() * 3
    for fast in (
        cosine.apply(tk.substitute(plain, {torch.tanh: torch.sin})),
        tk.substitute(cosine.apply(plain, {"XBLOCK": 32}), {torch.tanh: torch.sin}),
    ):
        torch.testing.assert_close(tk.emulate(fast, X), X.double().cos().float() * 3)
    (shown,) = tk.inspect(fast, X, target="h100").kernels
    assert "tl_math.cos" in shown.source and shown.config["XBLOCK"] == 32
    tuning = tk.tune(fast, X, target="h100", trials=1, variants=False, store=False, progress=False)
    assert set(tuning.trials.variant) == {"default", "to_cosine"}


def test_a_variant_for_another_kernel_or_with_an_illegal_config_says_so(cosine):
    with pytest.warns(ToolkitWarning, match="to_cosine is not applied"):
        torch.testing.assert_close(tk.emulate(cosine.apply(wave), X[:500]), wave(X[:500].double()).float())
    with pytest.raises(tk.ToolkitError, match="XBLOCK may be at most"):
        cosine.apply(wave, {"XBLOCK": 1 << 16})


def test_a_rewrite_that_has_changed_since_the_tuning_does_not_launch(cosine):
    fast = quietly(as_if_won(wave, X, variant="to_cosine", key="of the rewrite as it was").apply, wave)
    with pytest.warns(ToolkitWarning, match="to_cosine has changed"):
        torch.testing.assert_close(tk.emulate(fast, X), wave(X.double()).float())


def test_quick_arithmetic_is_left_out_where_eagers_roundings_are_asked_for():
    def names(**options):
        fn, x = (lambda x: x.tanh() + x.exp() + x.sigmoid()), X.bfloat16()
        (kernel,) = tk.inspect(fn, x, target="h100", options=options).kernels
        return {name for variant in rewrites.variants(kernel.module, kernel.name) for name in variant.names}

    quick = {"quick_tanh", "quick_exp", "quick_sigmoid"}
    assert names() >= quick and not names(emulate_precision_casts=True) & quick
