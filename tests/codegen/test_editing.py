"""A generated kernel is edited by hand, held to the original, and run in the model."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import toolkit as tk
from tests.autotune.emulated import EmulatedGpu, with_emulated_gpu
from toolkit.errors import ToolkitWarning
from toolkit.kernels import edits

X = torch.linspace(-3, 3, 2000)
HELPER = "\n\n@triton.jit\ndef wave(x):\n    return libdevice.sin(x)\n"


def model(x):
    return x.sin() * 3


@pytest.fixture(scope="module")
def kernel():
    return tk.inspect(model, X, target="h100").kernels[0]


@pytest.fixture(scope="module")
def source(kernel):
    return kernel.source.replace("tl_math.sin(", "wave(") + HELPER


@pytest.mark.contract
def test_an_edit_is_a_kernel_that_the_model_launches(kernel):
    cosine = kernel.edit(kernel.source.replace("tl_math.sin(", "tl_math.cos("), check=False)
    assert_close(tk.emulate(cosine.apply(model), X), X.double().cos().float() * 3)
    assert "tl_math.cos(" in repr(tk.diff(cosine)) and cosine.ptx != kernel.ptx
    with pytest.warns(ToolkitWarning, match="edit:.* is not applied"):
        assert_close(tk.emulate(cosine.apply(lambda x: model(x) + 1), X), model(X) + 1)


def test_an_edit_comes_from_text_a_file_or_the_whole_module_and_is_known_by_its_code(kernel, source, tmp_path):
    (path := tmp_path / "kernel.py").write_bytes(f"# faster\n{source}".replace("\n", "\r\n").encode("utf-8-sig"))
    edited = kernel.edit(source)
    assert kernel.edit(str(path)).change.name == edited.change.name
    assert edited.edit(kernel.module.replace("3.0", "3.0001"), tolerance=1e-3).original is kernel


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("libdevice.sin(x)", "libdevice.cos(x)", "changes 2,000 of the 2,000 elements of out_ptr0"),
        ("xnumel = 2000", "xnumel = 1999", "changes 1 of the 2,000 elements"),
        ("xnumel = 2000", "xnumel = 2001", "in_ptr0"),
        ("libdevice.sin(x)", "libdevice.sin(y)", "at line {}: return libdevice.sin.y.\n.*y is not defined"),
        ("tl.arange(0, XBLOCK)", "tl.arange(0, 3)", "at line {}: .*\n.*power of 2"),
        ("tl.store(", "tl.store((", "not valid Python .* at line {}"),
        ("out_ptr0, xnumel", "out_ptr0, scale, xnumel", "Keep the parameters"),
        ("def triton_", "@triton.autotune([], [])\ndef triton_", "not Inductor's"),
    ],
)
def test_a_wrong_edit_is_refused_at_its_line(kernel, source, old, new, message):
    line = source[: source.index(old)].count("\n") + 1
    with pytest.raises(tk.ToolkitError, match=message.format(line)):
        kernel.edit(source.replace(old, new))


def test_what_is_no_edit_is_refused(kernel, tmp_path):
    for given, message in (
        (3, "not a int"),
        ("absent.py", "Cannot read"),
        ("\n", "has 0"),
        ("\n" * 10**6 + "#", "most"),
    ):
        with pytest.raises(tk.ToolkitError, match=message):
            kernel.edit(given)
    with pytest.raises(tk.ToolkitError, match="cannot be edited"):
        type(kernel)(kernel.record, kernel.target, live=False).edit(kernel.source)


def test_an_edit_is_tuned_and_a_saved_tuning_only_names_it(kernel, source, tmp_path):
    gpu = EmulatedGpu("bias_gelu", speedup=lambda text: 2 if "def wave" in text else 1)
    edited = kernel.edit(source, check=False)

    def work(tune):
        tuning = tune(edited.apply(model), X, space={"XBLOCK": [256, 512]}, variants=False)
        blank = [replace(k, source="", winning_source="", variant_sources={}) for k in tuning.kernels]
        loaded = tk.load(replace(tuning.record, kernels=tuple(blank)).save(tmp_path / "tuning.json"))
        edits._SOURCES.clear()
        with pytest.warns(ToolkitWarning, match="holds no code"):
            assert_close(loaded.apply(model)(X), model(X))
        edits.Edit.of(source)
        with warnings.catch_warnings(action="error", category=ToolkitWarning):
            assert_close((fast := loaded.apply(model))(X), model(X))
        return tuning.trials.query("variant != 'default'").XBLOCK.tolist(), fast.pinned().pinned[0].variant

    blocks, variant = with_emulated_gpu(gpu, work)
    assert {256, 512} <= set(blocks) and variant == edited.change.name


@pytest.mark.gpu
def test_on_a_gpu_an_edit_is_checked_and_launched():
    x = X.cuda()
    (kernel,) = tk.inspect(model, x).kernels
    cosine = kernel.source.replace("tl_math.sin(", "tl_math.cos(")
    with pytest.raises(tk.ToolkitError, match="changes 2,000"):
        kernel.edit(cosine)
    assert_close(kernel.edit(cosine, check=False).apply(model)(x), x.cos() * 3)
    assert_close(kernel.edit(kernel.source.replace("tl_math.sin(", "libdevice.sin(")).apply(model)(x), model(x))
