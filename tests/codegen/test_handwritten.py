"""`@triton.jit` kernels: alone, in an op, in an autograd.Function, and as a script."""

import runpy

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import toolkit as tk
from tests.codegen import handwritten
from tests.codegen.support import line_with, meta, on_h100


@pytest.mark.contract
def test_alone_with_tritons_own_specialisation():
    (k,) = on_h100(handwritten.scale, meta(4097)[1:], meta(4096), 4096, grid=(4,), BLOCK=1024, num_warps=2).kernels
    rows = k.signature.set_index("name")
    assert list(rows.divisible_by_16) == [False, True, True, False] and list(rows.mutated) == [
        False,
        True,
        False,
        False,
    ]
    assert (k.kind, k.grid, k.config["num_warps"], k.bytes_moved) == ("hand_written", (4, 1, 1), 2, 32768)
    assert "offset 1" in k.findings[0].message and "ld.global.v4" not in k.ptx and "st.global.v4" in k.ptx
    assert "arith.mulf" in repr(k.listing("ttir", line_with(k, "return value * 2")))


def test_an_autotuned_kernel_lists_its_configs():
    grid = lambda config: (4096 // config["BLOCK"],)
    (k,) = on_h100(handwritten.tuned_scale, meta(4096), meta(4096), 1, grid=grid).kernels
    assert [config["BLOCK"] for config in k.configs] == [256, 1024] and (k.config_basis, k.grid) == (
        "guessed",
        (16, 1, 1),
    )
    assert k.signature.set_index("name").equal_to_1["n"] and not handwritten.tuned_scale.cache
    assert ".reqntid 256" in k.compile(k.configs[1]).ptx


@pytest.mark.contract
def test_in_a_triton_op_and_in_both_passes_of_a_function():
    def model(x, y):
        return handwritten.Scale.apply(x.sin()), handwritten.scale_op(y)

    c = on_h100(model, meta(4096, grad=True), meta(2048), backward=True)
    own = [(k.graph, k.function, k.grid[0]) for k in c.kernels if k.kind == "hand_written"]
    assert own == [
        ("forward 0", "scale", 8),
        ("forward 0", "scale", 4),
        ("backward 0", "scale_gradient", 8),
    ] or own == [
        ("forward 0", "scale", 8),
        ("backward 0", "scale_gradient", 8),
    ]
    assert c.kernel("scale_gradient").registers > 0


def test_in_a_function_that_dynamo_cannot_trace():
    class Eager(handwritten.Scale):
        forward = staticmethod(torch.compiler.disable(handwritten.Scale.forward))

    c = on_h100(lambda x: Eager.apply(x.sin()).cos(), torch.ones(4096, requires_grad=True), backward=True)
    assert [(k.name, k.graph) for k in c.kernels[-2:]] == [("scale", None), ("scale_gradient", None)]
    assert "hand-written kernel cannot run" in c.guesses[0]


@pytest.mark.contract
def test_tma_descriptors():
    def copy(x):
        y = torch.empty_like(x)
        handwritten.copy_tile[(1,)](*(TensorDescriptor.from_tensor(t, [64, 64]) for t in (x, y)))
        return y

    (k,) = on_h100(copy, torch.ones(64, 64)).kernels
    assert set(k.signature.type) == {"tensordesc<fp32[64, 64]>"} and set(k.signature.role) == {"descriptor"}
    assert "cp.async.bulk.tensor" in k.ptx and k.bytes_moved == 2 * 64 * 64 * 4


def test_a_script_stands_alone_and_computes_the_same(tmp_path):
    k = on_h100(lambda x, y: (x + y.t()).softmax(-1), meta(32, 48), meta(48, 32)).kernels[0]
    assert "toolkit" not in k.script(tmp_path / "kernel.py")
    script = runpy.run_path(str(tmp_path / "kernel.py"))
    given = script["arguments"]("cpu")
    tk.emulate(script[k.name], **given, grid=script["GRID"], **script["CONFIG"])
    x, y, *_, result = (value for value in given.values() if torch.is_tensor(value))
    torch.testing.assert_close(result.view(32, 48), (x.view(32, 48) + y.view(48, 32).t()).softmax(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"BLOCK": 4}, "needs grid="), ({"grid": (1,)}, "BLOCK"), ({"grid": 4, "BLOCK": 4}, "one to three sizes")],
)
def test_a_launch_that_does_not_fit(options, message):
    with pytest.raises(tk.ToolkitError, match=message):
        on_h100(handwritten.scale, meta(4), meta(4), 4, **options)


def weighted_total(kernel):
    def model(x):
        y = x.new_empty(128)
        kernel[(1,)](x, y, x.numel(), 0.5, BLOCK=128)
        return y

    return model


def test_a_python_float_that_arrives_as_fp64_is_named():
    model, x = weighted_total(handwritten.accumulate), torch.ones(512)
    assert on_h100(handwritten.accumulate, x, x[:128], 512, 0.5, BLOCK=128, grid=(1,)).kernels[0].ptx
    (k,) = on_h100(model, x).kernels
    if k.signature.set_index("name").type["weight"] != "fp64":
        pytest.skip("this torch passes a Python float as fp32")
    for failing in (lambda: k.ptx, lambda: tk.emulate(model, x)):
        with pytest.raises(tk.ToolkitError, match=r"Python float .* as fp64 \(weight\).*tl.cast\(weight, tl.float32\)"):
            failing()
    assert "Python float" in k.failure
    assert tk.emulate(weighted_total(handwritten.accumulate_in_fp32), x).eq(2).all()


def test_fp64_is_not_blamed_for_another_failure():
    (k,) = on_h100(weighted_total(handwritten.odd_range), meta(512)).kernels
    with pytest.raises(tk.ToolkitError, match="power of 2") as caught:
        k.ptx  # noqa: B018
    assert "Python float" not in str(caught.value)
